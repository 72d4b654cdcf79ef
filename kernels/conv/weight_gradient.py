"""The weight gradient: grad[a, k] = Σ over all samples' pixels p of coarse[p, a] · window(fine, p)[k].

The result is small and the sum is long, so the pixels are cut into *splits*. One program owns BLOCK_M window elements
and BLOCK_N coarse channels of one split, and writes an fp32 partial. A second kernel adds the partials in order: no
atomics, so results repeat bit for bit. A weight with enough tiles to fill the GPU has one split, and if its gradient is
in the partials' order, the first kernel writes it. A split's programs run together, so each map leaves memory once.

In INT8 the first kernel reads the patches of `rounding`, and a split is a run of their positions.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.conv.rounding import MOST_CODE, PATCHES, Patches, patch_codes
from mmvto_fast.kernels.conv.tiles import GROUP, Tiles, accumulate, load_windows, tiles_for, whole_windows
from mmvto_fast.kernels.device import architecture, multiprocessors, on_device_of, run_kernel

# Starting points, not yet measured on a GPU.
_PROGRAMS_PER_SM = 2
_FINALIZE_ELEMENTS = 1024
# Tensor cores round their sums towards 0, so a long one drifts. Splits are this short while the scratch allows.
_LONGEST_SPLIT = 2**16
_MOST_INT8_TERMS = tl.constexpr(2**17)  # int32 holds this many products of 127 and 127
MOST_SCRATCH_BYTES = 2**26  # or one fp32 copy of the weight, if that is more


@triton.jit
def _write(gradient: tl.tensor, values: tl.tensor, mask: tl.tensor, ADDS: tl.constexpr) -> None:
    if ADDS:
        values += tl.load(gradient, mask, other=0.0).to(tl.float32)
    tl.store(gradient, values, mask)


@triton.jit
def _locate(M: tl.constexpr, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """This program's split, window elements and coarse channels."""
    DOWN: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    split = (program // (DOWN * ACROSS)).to(tl.int64)
    down, across = tl.swizzle2d(program // ACROSS % DOWN, program % ACROSS, DOWN, ACROSS, GROUP)
    return split, down * BLOCK_M + tl.arange(0, BLOCK_M), across * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit(do_not_specialize=["pixels", "split_pixels", "height", "width"])
def conv_weight_gradient(
    coarse: tl.tensor,
    fine: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    split_pixels: tl.tensor,
    C_COARSE: tl.constexpr,
    C_FINE: tl.constexpr,
    SIDE: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    M: tl.constexpr = SIDE * SIDE * C_FINE
    split, element, channel = _locate(M, C_COARSE, BLOCK_M, BLOCK_N)
    first, lane = split * split_pixels, tl.arange(0, BLOCK_K)
    count = tl.minimum(pixels - first, split_pixels).to(split_pixels.dtype)
    row, column = ((first + lane) // width % height).to(height.dtype), ((first + lane) % width).to(width.dtype)
    row_step, column_step = (BLOCK_K // width % height).to(height.dtype), BLOCK_K % width

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    lost = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, count, BLOCK_K):
        pixel, exists = first + start + lane, start + lane < count
        windows = load_windows(fine, (pixel, row, column, exists), (height, width), element, C_FINE, SIDE)
        mask = exists[:, None] & (channel < C_COARSE)[None, :]
        values = tl.load(coarse + (pixel * C_COARSE)[:, None] + channel[None, :], mask, other=0.0)
        total, lost = accumulate(windows.T, values, total, lost)
        # Counting on costs a few instructions, where dividing again would rival the matmul.
        wraps = column + column_step >= width
        column += tl.where(wraps, column_step - width, column_step)
        row += row_step + wraps.to(tl.int32)
        row = tl.where(row >= height, row - height, row)
    offsets = element[:, None] + ((split * C_COARSE + channel) * M)[None, :]
    _write(partials + offsets, total, (element < M)[:, None] & (channel < C_COARSE)[None, :], ADDS)


@triton.jit(do_not_specialize=["pixels", "split_pixels", "height", "width"])
def conv_weight_gradient_int8(
    coarse: tl.tensor,
    fine: tl.tensor,
    coarse_peaks: tl.tensor,
    fine_peaks: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    partials: tl.tensor,
    pixels: tl.tensor,
    split_pixels: tl.tensor,
    C_COARSE: tl.constexpr,
    C_FINE: tl.constexpr,
    SIDE: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The size is a patch's, and BLOCK_K their number. An integer sum ends with its sample, or short of overflow."""
    M: tl.constexpr = SIDE * SIDE * C_FINE
    split, element, channel = _locate(M, C_COARSE, BLOCK_M, BLOCK_N)
    m, n, patch, pitch = element % M, channel % C_COARSE, tl.arange(0, BLOCK_K), width + SIDE - 1
    fine += ((m // (SIDE * C_FINE) * pitch.to(tl.int64) * C_FINE + m % (SIDE * C_FINE)) * BLOCK_K)[:, None] + patch[
        None, :
    ]
    coarse += (n * BLOCK_K)[None, :] + patch[:, None]
    position = split * (split_pixels // BLOCK_K)
    end = tl.minimum(pixels // BLOCK_K, position + split_pixels // BLOCK_K)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    while position < end:
        sample, first = position // (height * width), (position % (height * width)).to(tl.int32)
        count = tl.minimum(tl.minimum(end - position, height * width - first), _MOST_INT8_TERMS // BLOCK_K).to(tl.int32)
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(count):
            corner = sample * (height + SIDE - 1) * pitch + first + step + (first + step) // width * (SIDE - 1)
            windows = tl.load(fine + corner * (C_FINE * BLOCK_K))
            sums = tl.dot(windows, tl.load(coarse + (position + step) * (C_COARSE * BLOCK_K)), sums, out_dtype=tl.int32)
        fine_steps = tl.div_rn(tl.load(fine_peaks + sample * C_FINE + m % C_FINE), MOST_CODE)
        coarse_steps = tl.div_rn(tl.load(coarse_peaks + sample * C_COARSE + n), MOST_CODE)
        total += sums.to(tl.float32) * fine_steps[:, None] * coarse_steps[None, :]
        position += count
    offsets = element[:, None] + ((split * C_COARSE + channel) * M)[None, :]
    _write(partials + offsets, total, (element < M)[:, None] & (channel < C_COARSE)[None, :], ADDS)


@triton.jit(do_not_specialize=["splits"])
def conv_weight_gradient_finalize(
    partials: tl.tensor,
    gradient: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Sums [splits, ROWS, TAPS, C] into [ROWS, C, TAPS]. With TAPS = 1, the order stays as it is."""
    pair = (tl.program_id(0).to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C))[:, None]
    tap = tl.arange(0, BLOCK_T)[None, :]
    pointers, mask = partials + (pair // C * TAPS + tap) * C + pair % C, (pair < ROWS * C) & (tap < TAPS)
    total = tl.zeros((BLOCK_C, BLOCK_T), tl.float32)
    for _ in range(splits):
        total += tl.load(pointers, mask, other=0.0)
        pointers += ROWS * TAPS * C
    _write(gradient + pair * TAPS + tap, total, mask, ADDS)


def split_length(pixels: int, step: int, tiles: int, weights: int, device: torch.device) -> int:
    """Pixels in a split, in whole steps, for a gradient of `weights` elements in `tiles` tiles."""
    wanted = max(_PROGRAMS_PER_SM * multiprocessors(device) // tiles, triton.cdiv(pixels, _LONGEST_SPLIT))
    splits = max(1, min(wanted, MOST_SCRATCH_BYTES // (4 * weights)))
    return triton.cdiv(pixels, splits * step) * step


def weight_gradient(
    form: str, dtype: torch.dtype, grad_y: Tensor, x: Tensor, _coefficients: None, grad_weight: Tensor, adds: bool
) -> None:
    coarse, fine = (x, grad_y) if form == "up" else (grad_y, x)
    (samples, height, width, channels), side = coarse.shape, grad_weight.shape[2]
    operands = coarse.to(dtype), whole_windows(fine, side).to(dtype), height, width
    tiles = tiles_for(dtype, x.device, channels, channels, fine.shape[3])
    _sum_splits(conv_weight_gradient, operands, samples * height * width, tiles, grad_weight, adds)


def int8_weight_gradient(
    rounding: Sequence[Tensor], grad_y: Tensor, x: Tensor, coefficients: Tensor | None, grad_weight: Tensor, adds: bool
) -> None:
    (input_peaks, output_peaks, _), padding = rounding, grad_weight.shape[2] // 2
    patches = Patches.covering(x.shape[1], x.shape[2], padding)
    coarse = patch_codes(grad_y, None, output_peaks, patches, 0)
    fine = patch_codes(x, coefficients, input_peaks, patches, padding)
    operands = coarse, fine, output_peaks, input_peaks, patches.height, patches.width
    # Its sums are in registers twice. Only Hopper's matmul takes no operand there, and so has room for 128 columns.
    columns = min(len(grad_weight), 128 if architecture(x.device) == 90 else 64)
    tiles = tiles_for(torch.int8, x.device, columns)._replace(BLOCK_K=PATCHES, num_stages=3, maxnreg=255)
    _sum_splits(conv_weight_gradient_int8, operands, coarse.numel() // len(grad_weight), tiles, grad_weight, adds)


def _sum_splits(
    kernel: Any, operands: Sequence[Any], pixels: int, tiles: Tiles, grad_weight: Tensor, adds: bool
) -> None:
    (coarse_channels, fine_channels, side, _), weights = grad_weight.shape, grad_weight.numel()
    programs = triton.cdiv(side**2 * fine_channels, tiles.BLOCK_M) * triton.cdiv(coarse_channels, tiles.BLOCK_N)
    split_pixels = split_length(pixels, tiles.BLOCK_K, programs, weights, grad_weight.device)
    splits = triton.cdiv(pixels, split_pixels)
    in_order = grad_weight.is_contiguous(memory_format=torch.channels_last)
    direct = in_order and splits == 1
    partials = grad_weight if direct else grad_weight.new_empty((splits, weights), dtype=torch.float32)
    with on_device_of(grad_weight):
        run_kernel(
            kernel, splits * programs, *operands, partials, pixels, split_pixels,
            coarse_channels, fine_channels, side, adds and direct, **tiles._asdict(),
        )  # fmt: skip
        if not direct:
            taps = 1 if in_order else side**2
            block_taps = triton.next_power_of_2(taps)
            block_channels = _FINALIZE_ELEMENTS // block_taps
            run_kernel(
                conv_weight_gradient_finalize, triton.cdiv(weights // taps, block_channels),
                partials, grad_weight, splits, weights // taps // fine_channels, taps, fine_channels, adds,
                block_channels, block_taps,
            )  # fmt: skip
