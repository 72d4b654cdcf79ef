"""The two passes that write a map: the forward pass and the input gradient. They share a main loop.

    coarse[p, a] = Σ window(fine, p)[k] · weight[a, k]      forward; the up-conv's input gradient
    fine[p, b]   = Σ coarse[p − tap, a] · weight[a, tap, b]    input gradient; the up-conv's forward

The second reads the same prepared weight, down its columns. At 3×3 it takes windows of the coarse map and the taps in
reverse; at 2×2 each coarse pixel's result is a whole window, which it spreads over the fine map.

One program owns BLOCK_M consecutive pixels of one sample and BLOCK_N result channels. It makes 2 FLOPs for each weight
and pixel. The source comes from memory once, and from L2 for the other taps. The epilogues work on the result in
registers, and leave a few numbers for each tile and channel, which a small pass merges in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.conv.tiles import GROUP, accumulate, load_windows, tiles_for, whole_windows, window_offsets
from mmvto_fast.kernels.device import on_device_of, run_kernel
from mmvto_fast.kernels.norm.moments import merge_moments
from mmvto_fast.kernels.norm.tiles import activate, load_affine, load_tile, row_pointers

_SIZES = ["samples", "pixels", "height", "width"]  # one compiled kernel serves them all
_STRIP_COLUMNS = tl.constexpr(32)
_FINALIZE_CHANNELS, _FINALIZE_PARTS = 8, 128  # narrow blocks, for many programs


@triton.jit
def _convolve(
    source: tl.tensor,
    weight: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    size: tl.tuple,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SIDE_IN: tl.constexpr,
    SIDE_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """This program's fp32 result in strips, where that lies, its sample, and its tile's number among all samples'."""
    TAPS: tl.constexpr = SIDE_IN * SIDE_IN
    K: tl.constexpr = TAPS * C_IN
    N: tl.constexpr = SIDE_OUT * SIDE_OUT * C_OUT
    BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    program, tiles = tl.program_id(0), (pixels - 1) // BLOCK_M + 1
    tile, block = tl.swizzle2d(program // BLOCKS, program % BLOCKS, samples * tiles, BLOCKS, GROUP)
    n = block * BLOCK_N + tl.arange(0, BLOCK_N)
    place = tile % tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    sample = (tile // tiles).to(tl.int64)
    pixel, row, column, exists = sample * pixels + place, place // size[1], place % size[1], place < pixels

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    lost = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        windows = load_windows(source, (pixel, row, column, exists), size, k, C_IN, SIDE_IN)
        if TRANSPOSED:
            offsets = ((k % C_IN * TAPS + TAPS - 1 - k // C_IN).to(tl.int64) * N)[:, None] + n[None, :]
        else:
            offsets = k[:, None] + (n.to(tl.int64) * K)[None, :]
        weights = tl.load(weight + offsets, (k < K)[:, None] & (n < N)[None, :], other=0.0)
        total, lost = accumulate(windows, weights, total, lost)
    return _strips(total), (pixel, column, exists, size[1], block * BLOCK_N), sample, tile.to(tl.int64)


@triton.jit
def _strips(total: tl.tensor) -> tl.tuple:
    """An epilogue takes a few columns at a time. On a whole tile it would spill, or halve the programs on an SM."""
    if total.shape[1] <= _STRIP_COLUMNS:
        return (total,)
    else:
        left, right = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
        return _strips(left) + _strips(right)


@triton.jit
def _locate_strip(
    at: tl.tuple, index: tl.constexpr, WIDTH: tl.constexpr, C: tl.constexpr, SIDE: tl.constexpr
) -> tl.tuple:
    """Its columns, and its offsets and mask in the result."""
    pixel, column, exists, width, first = at
    n = first + index * WIDTH + tl.arange(0, WIDTH)
    return n, window_offsets(pixel, column, width, n, C, SIDE), exists[:, None] & (n < SIDE * SIDE * C)[None, :]


@triton.jit
def _store_partials(partials: tl.tensor, tile: tl.tensor, n: tl.tensor, values: tl.tuple, N: tl.constexpr) -> None:
    """Into [tiles, len(values), N]."""
    for index in tl.static_range(len(values)):
        tl.store(partials + (tile * len(values) + index) * N + n, values[index], n < N)


@triton.jit(do_not_specialize=_SIZES)
def conv_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SIDE_IN: tl.constexpr,
    SIDE_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The partials are a rough mean, the true mean's distance from it, and the sum of squared deviations.

    Keeping the mean in two parts keeps the digits of data far from 0.
    """
    strips, at, _sample, tile = _convolve(
        x, weight, samples, pixels, (height, width),
        C_IN, C_OUT, SIDE_IN, SIDE_OUT, TRANSPOSED, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    for index in tl.static_range(len(strips)):
        total = strips[index]
        n, offsets, mask = _locate_strip(at, index, total.shape[1], C_OUT, SIDE_OUT)
        if bias is not None:
            total += tl.load(bias + n % C_OUT).to(tl.float32)[None, :]
        if residual is not None:
            total += load_tile(residual, offsets, mask)
        stored = total.to(y.dtype.element_ty)
        tl.store(y + offsets, stored, mask)
        if partials is not None:
            count = tl.minimum(pixels - tile % tl.cdiv(pixels, BLOCK_M) * BLOCK_M, BLOCK_M).to(tl.float32)
            values = tl.where(mask, stored.to(tl.float32), 0.0)
            pivot = tl.sum(values, 0) / count
            deviations = tl.where(mask, values - pivot[None, :], 0.0)
            drift = tl.sum(deviations, 0) / count
            spread = tl.sum(deviations * deviations, 0) - drift * drift * count
            _store_partials(partials, tile, n, (pivot, drift, tl.where(spread < 0, 0.0, spread)), SIDE_OUT**2 * C_OUT)


@triton.jit(do_not_specialize=["samples", "pixels"])
def conv_moments_finalize(
    partials: tl.tensor,
    moments: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """One program merges a few channels of one sample. A part is a tile, or one of an up-conv tile's four taps."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    N: tl.constexpr = TAPS * C
    sample = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    tiles = (pixels - 1) // BLOCK_M + 1
    partials += sample * tiles * 3 * N
    origin = tl.load(partials + channel, channel < C, other=0.0)
    count, mean, spread = tl.zeros_like(origin), tl.zeros_like(origin), tl.zeros_like(origin)
    for start in range(0, tiles * TAPS, BLOCK_S):
        part = (start + tl.arange(0, BLOCK_S)).to(tl.int64)[:, None]
        counts = tl.maximum(tl.minimum(pixels - part // TAPS * BLOCK_M, BLOCK_M), 0).to(tl.float32)
        pointers = partials + part // TAPS * 3 * N + part % TAPS * C + channel[None, :]
        mask = (counts > 0) & (channel < C)[None, :]
        means = tl.load(pointers, mask, other=0.0) - origin[None, :] + tl.load(pointers + N, mask, other=0.0)
        spreads = tl.load(pointers + 2 * N, mask, other=0.0)
        count, mean, spread = merge_moments(count, mean, spread, counts, means, spreads)
    tl.store(row_pointers(moments, 0, sample, samples, channel, C), origin + mean, channel < C)
    tl.store(row_pointers(moments, 1, sample, samples, channel, C), spread / count, channel < C)


@triton.jit(do_not_specialize=_SIZES)
def conv_input_gradient(
    grad_y: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    coefficients: tl.tensor,
    grad: tl.tensor,
    activated: tl.tensor,
    partials: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SIDE_IN: tl.constexpr,
    SIDE_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """After a norm, this does the first pass of the norm's backward: the partials sum dz and dz · (x − center)."""
    strips, at, sample, tile = _convolve(
        grad_y, weight, samples, pixels, (height, width),
        C_IN, C_OUT, SIDE_IN, SIDE_OUT, TRANSPOSED, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    for index in tl.static_range(len(strips)):
        total = strips[index]
        n, offsets, mask = _locate_strip(at, index, total.shape[1], C_OUT, SIDE_OUT)
        if coefficients is not None:
            center, gain, offset = load_affine(coefficients, sample, samples, n % C_OUT, C_OUT)
            centered = load_tile(x, offsets, mask) - center
            value, derivative = activate(centered * gain + offset, True)
            if activated is not None:
                tl.store(activated + offsets, value, mask)
            total *= derivative
            _store_partials(partials, tile, n, (tl.sum(total, 0), tl.sum(total * centered, 0)), SIDE_OUT**2 * C_OUT)
        tl.store(grad + offsets, total, mask)


class _Launch:
    """The operands, grid and arguments of a pass from `source` to `result`. A `transposed` one starts coarse."""

    def __init__(self, dtype: torch.dtype, source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> None:
        side, (samples, height, width, _) = weight.shape[2], (source if transposed else result).shape
        side_in, side_out = (1, 2) if transposed and side == 2 else (side, 1)
        inputs, outputs = source.shape[3], result.shape[3]
        tiles = tiles_for(dtype, source.device, side_out**2 * outputs, inputs, outputs)
        if side_out == 2:  # offered every register, ptxas takes them all for this short loop, and spills
            tiles = tiles._replace(maxnreg=None)
        self.operands = whole_windows(source, side_in).to(dtype), weight.permute(0, 2, 3, 1).contiguous()
        self.samples, self.pixels, self.taps, self.channels = samples, height * width, side_out**2, outputs
        self.tile_pixels, self.tiles = tiles.BLOCK_M, triton.cdiv(self.pixels, tiles.BLOCK_M)
        self.programs = samples * self.tiles * triton.cdiv(self.taps * outputs, tiles.BLOCK_N)
        self.arguments = samples, self.pixels, height, width, inputs, outputs, side_in, side_out, transposed
        self.options = tiles._asdict()

    def new_partials(self, values: int) -> Tensor:
        shape = self.samples, self.tiles, values, self.taps, self.channels
        return self.operands[0].new_empty(shape, dtype=torch.float32)


def forward(
    form: str,
    dtype: torch.dtype,
    x: Tensor,
    _coefficients: None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    moments: Tensor | None,
) -> None:
    launch = _Launch(dtype, x, weight, y, transposed=form == "up")
    partials = None if moments is None else launch.new_partials(3)
    with on_device_of(x):
        run_kernel(
            conv_forward,
            launch.programs,
            *launch.operands,
            bias,
            residual,
            y,
            partials,
            *launch.arguments,
            **launch.options,
        )
        if moments is not None:
            run_kernel(
                conv_moments_finalize, launch.samples * triton.cdiv(launch.channels, _FINALIZE_CHANNELS),
                partials, moments, launch.samples, launch.pixels, launch.channels, launch.taps, launch.tile_pixels,
                _FINALIZE_CHANNELS, _FINALIZE_PARTS,
            )  # fmt: skip


def input_gradient(
    form: str,
    dtype: torch.dtype,
    grad_y: Tensor,
    weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    grad: Tensor,
    sums: Tensor | None,
    activated: Tensor | None,
) -> None:
    launch = _Launch(dtype, grad_y, weight, grad, transposed=form != "up")
    partials = None if sums is None else launch.new_partials(2)
    with on_device_of(grad_y):
        run_kernel(
            conv_input_gradient,
            launch.programs,
            *launch.operands,
            x,
            coefficients,
            grad,
            activated,
            partials,
            *launch.arguments,
            **launch.options,
        )
    if partials is not None:
        torch.sum(partials, (1, 3), out=sums)
