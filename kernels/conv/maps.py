"""The two passes that write a map: the forward pass and the input gradient. They share a main loop.

    coarse[p, a] = Σ window(fine, p)[k] · weight[a, k]      forward; the up-conv's input gradient
    fine[p, b]   = Σ coarse[p − tap, a] · weight[a, tap, b]    input gradient; the up-conv's forward

The second reads the same prepared weight, down its columns. At 3×3 it takes windows of the coarse map and the taps in
reverse; at 2×2 each coarse pixel's result is a whole window, which it spreads over the fine map.

One program owns BLOCK_M consecutive pixels of one sample and BLOCK_N result channels. It makes 2 FLOPs for each weight
and pixel. The source comes from memory once, and from L2 for the other taps. The epilogues work on the result in
registers, and leave a few numbers for each tile and channel, which a small pass merges in a fixed order.

In INT8 the main loop reads the codes of `rounding`, and scales its integer sums back before the same epilogues.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.conv.rounding import MOST_CODE, has_pixel_grids, load_grid, map_codes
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
    scaling: tl.tuple,
    samples: tl.tensor,
    pixels: tl.tensor,
    size: tl.tuple,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    SIDE_IN: tl.constexpr,
    SIDE_OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BY_PIXEL: tl.constexpr,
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

    if scaling is None:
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
    else:
        grids, peaks, weight_sums = scaling
        sums = _sum_codes(source, weight, sample, tl.minimum(place, pixels - 1), n % N, size, C_IN, SIDE_IN, BLOCK_K)
        zero = load_grid(grids, 1, sample, place, (samples, pixels), BY_PIXEL).to(tl.int32) - 128
        step = load_grid(grids, 2, sample, place, (samples, pixels), BY_PIXEL)
        total = (sums - zero * tl.load(weight_sums + n % N)[None, :]).to(tl.float32) * step
        total = tl.where(exists[:, None], total * tl.div_rn(tl.load(peaks + n % N), MOST_CODE)[None, :], 0.0)
    return _strips(total), (pixel, column, exists, size[1], block * BLOCK_N), sample, tile.to(tl.int64)


@triton.jit
def _sum_codes(
    codes: tl.tensor,
    weight: tl.tensor,
    sample: tl.tensor,
    place: tl.tensor,
    n: tl.tensor,
    size: tl.tuple,
    C: tl.constexpr,
    SIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The padding is in the map, so each row of a window is a plain run of bytes."""
    RUN: tl.constexpr = SIDE * C
    STEPS: tl.constexpr = (RUN + BLOCK_K - 1) // BLOCK_K
    height, width = size
    pitch, k = (width + SIDE - 1).to(tl.int64), tl.arange(0, BLOCK_K)
    corner = (sample * (height + SIDE - 1) + place // width) * pitch + place % width
    codes += (corner * C)[:, None] + k[None, :]
    weight += (n.to(tl.int64) * (SIDE * RUN))[None, :] + k[:, None]
    sums = tl.zeros((place.shape[0], n.shape[0]), tl.int32)
    for step in range(SIDE * STEPS):
        row, start = step // STEPS, step % STEPS * BLOCK_K
        exists = k < (BLOCK_K if RUN % BLOCK_K == 0 else RUN - start)
        windows = tl.load(codes + (row * pitch * C + start), exists[None, :], other=0)
        weights = tl.load(weight + (row * RUN + start), exists[:, None], other=0)
        sums = tl.dot(windows, weights, sums, out_dtype=tl.int32)
    return sums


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
    scaling: tl.tuple,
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
    BY_PIXEL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The partials are a rough mean, the true mean's distance from it, and the sum of squared deviations.

    Keeping the mean in two parts keeps the digits of data far from 0.
    """
    strips, at, _sample, tile = _convolve(
        x, weight, scaling, samples, pixels, (height, width),
        C_IN, C_OUT, SIDE_IN, SIDE_OUT, TRANSPOSED, BY_PIXEL, BLOCK_M, BLOCK_N, BLOCK_K,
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
    scaling: tl.tuple,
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
    BY_PIXEL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """After a norm, this does the first pass of the norm's backward: the partials sum dz and dz · (x − center)."""
    strips, at, sample, tile = _convolve(
        grad_y, weight, scaling, samples, pixels, (height, width),
        C_IN, C_OUT, SIDE_IN, SIDE_OUT, TRANSPOSED, BY_PIXEL, BLOCK_M, BLOCK_N, BLOCK_K,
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
    """The grid and arguments of a pass to `result`. A `transposed` one starts coarse.

    `operands` are the source, the weight with its inputs innermost, and in INT8 what scales the sums back.
    """

    def __init__(
        self,
        operands: tuple[Any, ...],
        size: Sequence[int],
        side: int,
        result: Tensor,
        transposed: bool,
        by_pixel: bool,
    ) -> None:
        source, (samples, height, width) = operands[0], size
        side_in, side_out = (1, 2) if transposed and side == 2 else (side, 1)
        inputs, outputs = source.shape[3], result.shape[3]
        tiles = tiles_for(source.dtype, source.device, side_out**2 * outputs, inputs, outputs)
        if side_out == 2:  # offered every register, ptxas takes them all for this short loop, and spills
            tiles = tiles._replace(maxnreg=None)
        self.operands, self.result = operands, result
        self.samples, self.pixels, self.taps, self.channels = samples, height * width, side_out**2, outputs
        self.tile_pixels, self.tiles = tiles.BLOCK_M, triton.cdiv(self.pixels, tiles.BLOCK_M)
        self.programs = samples * self.tiles * triton.cdiv(self.taps * outputs, tiles.BLOCK_N)
        self.arguments = samples, self.pixels, height, width, inputs, outputs, side_in, side_out, transposed, by_pixel
        self.options = tiles._asdict()

    def forward(self, bias: Tensor | None, residual: Tensor | None, moments: Tensor | None) -> None:
        partials = None if moments is None else self._new_partials(3)
        self._run(conv_forward, bias, residual, self.result, partials)
        if moments is not None:
            with on_device_of(moments):
                run_kernel(
                    conv_moments_finalize, self.samples * triton.cdiv(self.channels, _FINALIZE_CHANNELS),
                    partials, moments, self.samples, self.pixels, self.channels, self.taps, self.tile_pixels,
                    _FINALIZE_CHANNELS, _FINALIZE_PARTS, num_warps=8,
                )  # fmt: skip

    def input_gradient(
        self, x: Tensor | None, coefficients: Tensor | None, sums: Tensor | None, activated: Tensor | None
    ) -> None:
        partials = None if sums is None else self._new_partials(2)
        self._run(conv_input_gradient, x, coefficients, self.result, activated, partials)
        if partials is not None:
            torch.sum(partials, (1, 3), out=sums)

    def _run(self, kernel: Any, *epilogue: Tensor | None) -> None:
        with on_device_of(self.result):
            run_kernel(kernel, self.programs, *self.operands, *epilogue, *self.arguments, **self.options)

    def _new_partials(self, values: int) -> Tensor:
        return self.result.new_empty((self.samples, self.tiles, values, self.taps, self.channels), dtype=torch.float32)


def _in_floats(dtype: torch.dtype, source: Tensor, weight: Tensor, result: Tensor, transposed: bool) -> _Launch:
    side, size = weight.shape[2], (source if transposed else result).shape[:3]
    source = (source if transposed else whole_windows(source, side)).to(dtype)
    return _Launch((source, weight.permute(0, 2, 3, 1).contiguous(), None), size, side, result, transposed, False)


def _in_int8(
    rounding: Sequence[Tensor], codes: Sequence[Tensor], source: Tensor, coefficients: Any, side: int, result: Tensor
) -> _Launch:
    (input_peaks, output_peaks, grids), (weight, weight_sums) = rounding, codes
    operands = (
        map_codes(source, coefficients, input_peaks, grids, side // 2),
        weight,
        (grids, output_peaks, weight_sums),
    )
    return _Launch(operands, source.shape[:3], side, result, False, has_pixel_grids(source, grids, side // 2))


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
    _in_floats(dtype, x, weight, y, transposed=form == "up").forward(bias, residual, moments)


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
    _in_floats(dtype, grad_y, weight, grad, transposed=form != "up").input_gradient(x, coefficients, sums, activated)


def int8_forward(
    rounding: Sequence[Tensor],
    codes: Sequence[Tensor],
    x: Tensor,
    coefficients: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    moments: Tensor | None,
) -> None:
    _in_int8(rounding, codes, x, coefficients, weight.shape[2], y).forward(bias, residual, moments)


def int8_input_gradient(
    rounding: Sequence[Tensor],
    codes: Sequence[Tensor],
    grad_y: Tensor,
    weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    grad: Tensor,
    sums: Tensor | None,
) -> None:
    _in_int8(rounding, codes, grad_y, None, weight.shape[2], grad).input_gradient(x, coefficients, sums, None)
