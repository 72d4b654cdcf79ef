"""Writes the INT8 operands of a conv's passes. `mmvto_fast/ops/conv/int8_reference.py` has the formulas.

A map is normalised, activated and rounded in one pass, which reads it once and writes a byte for each value. Tensor
cores want the summed axis of 8-bit operands innermost. The padding is written out, so the matmuls need no masks:

    forward, input gradient    [N, H + 2, W + 2, C], and the weight as [outputs, taps, inputs]
    weight gradient            [N, h + 2, w + 2, C, PATCHES]

The last cuts a sample into patches of h × w pixels, and sums over one pixel of each at a time. So a tap is an aligned
offset, where in a map with its pixels innermost it would be off by a byte.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel
from mmvto_fast.kernels.norm.tiles import activate, load_affine, load_tile

PATCHES = 128
MOST_CODE = tl.constexpr(127.0)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
# Starting points, not yet tuned on a GPU.
_TILE_ELEMENTS, _MAP_CHANNELS, _WEIGHT_BLOCK = 4096, 128, 64


@triton.jit
def _codes(places: tl.tensor, least: tl.tensor, most: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """The nearest integer to `places + zero`, ties to even."""
    return (tl.minimum(tl.maximum(places, least), most) + (_ROUNDER + zero)).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _load_pixels(
    x: tl.tensor, coefficients: tl.tensor, at: tl.tuple, size: tl.tuple, channel: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """[pixels, channels], activated if there are coefficients, and 0 outside the map."""
    sample, row, column = at
    samples, height, width = size
    mask = ((row >= 0) & (row < height) & (column >= 0) & (column < width))[:, None] & (channel < C)[None, :]
    values = load_tile(x, (((sample * height + row) * width + column) * C)[:, None] + channel[None, :], mask)
    if coefficients is not None:
        center, gain, offset = load_affine(coefficients, sample, samples, channel, C)
        values = tl.where(mask, activate((values - center) * gain + offset, True)[0], 0.0)
    return values


@triton.jit
def load_grid(
    grids: tl.tensor, index: tl.constexpr, sample: tl.tensor, place: tl.tensor, counts: tl.tuple, BY_PIXEL: tl.constexpr
) -> tl.tensor:
    """Row `index` of the grids, as a column for these pixels. `counts` are the samples, and the pixels of each."""
    samples, pixels = counts
    if BY_PIXEL:
        return tl.load(grids + (index * samples + sample) * pixels + tl.minimum(place, pixels - 1))[:, None]
    else:
        return tl.load(grids + index * samples + sample)


@triton.jit(do_not_specialize=["samples", "height", "width"])
def conv_round_map(
    x: tl.tensor,
    coefficients: tl.tensor,
    peaks: tl.tensor,
    grids: tl.tensor,
    codes: tl.tensor,
    samples: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    PADDING: tl.constexpr,
    BY_PIXEL: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Tensor cores take signed bytes, so the codes are stored less 128."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    pitch = width + 2 * PADDING
    pixels, tile = (height + 2 * PADDING) * pitch, tl.program_id(0) // BLOCKS
    sample, place = (tile // tl.cdiv(pixels, BLOCK_P)).to(tl.int64), tile % tl.cdiv(pixels, BLOCK_P) * BLOCK_P
    place += tl.arange(0, BLOCK_P)
    channel = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    at = sample, place // pitch - PADDING, place % pitch - PADDING
    values = _load_pixels(x, coefficients, at, (samples, height, width), channel, C)
    per_step = load_grid(grids, 0, sample, place, (samples, pixels), BY_PIXEL)
    zero = load_grid(grids, 1, sample, place, (samples, pixels), BY_PIXEL)
    places = values * (tl.load(peaks + channel, channel < C, other=0.0)[None, :] * per_step)
    offsets = ((sample * pixels + place) * C)[:, None] + channel[None, :]
    mask = (place < pixels)[:, None] & (channel < C)[None, :]
    tl.store(codes + offsets, _codes(places, -zero, 255 - zero, zero - 128), mask)


@triton.jit(do_not_specialize=["samples", "height", "width", "patch_height", "patch_width", "across"])
def conv_round_patches(
    x: tl.tensor,
    coefficients: tl.tensor,
    peaks: tl.tensor,
    codes: tl.tensor,
    samples: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    patch_height: tl.tensor,
    patch_width: tl.tensor,
    across: tl.tensor,
    C: tl.constexpr,
    PADDING: tl.constexpr,
    PATCHES: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program transposes one pixel of every patch, in a block of channels."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    pitch, position = patch_width + 2 * PADDING, tl.program_id(0) // BLOCKS
    positions = (patch_height + 2 * PADDING) * pitch
    sample, patch = (position // positions).to(tl.int64), tl.arange(0, PATCHES)
    channel = tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    row = patch // across * patch_height + position % positions // pitch - PADDING
    column = patch % across * patch_width + position % pitch - PADDING
    values = _load_pixels(x, coefficients, (sample, row, column), (samples, height, width), channel, C)
    factors = tl.div_rn(MOST_CODE, tl.load(peaks + sample * C + channel, channel < C, other=1.0))
    offsets = ((position.to(tl.int64) * C + channel) * PATCHES)[None, :] + patch[:, None]
    tl.store(codes + offsets, _codes(values * factors[None, :], -MOST_CODE, MOST_CODE, 0.0), (channel < C)[None, :])


@triton.jit
def conv_round_weight(
    weight: tl.tensor,
    input_peaks: tl.tensor,
    output_peaks: tl.tensor,
    codes: tl.tensor,
    sums: tl.tensor,
    C_IN: tl.constexpr,
    C_OUT: tl.constexpr,
    TAPS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    FLIPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes all the taps of a tile, which share their cache lines. Integer atomics are deterministic."""
    BLOCKS: tl.constexpr = (C_IN + BLOCK - 1) // BLOCK
    tile = tl.program_id(0)
    output, input = tile // BLOCKS * BLOCK + tl.arange(0, BLOCK), tile % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    mask = (output < C_OUT)[:, None] & (input < C_IN)[None, :]
    offsets = (output.to(tl.int64) * OUTPUT_STRIDE)[:, None] + (input.to(tl.int64) * INPUT_STRIDE)[None, :]
    codes += (output.to(tl.int64) * (TAPS * C_IN))[:, None] + input[None, :]
    per_output = tl.div_rn(1.0, tl.load(output_peaks + output, output < C_OUT, other=1.0))
    per_input = tl.div_rn(1.0, tl.load(input_peaks + input, input < C_IN, other=1.0))
    factors, total = per_output[:, None] * per_input[None, :] * MOST_CODE, tl.zeros((BLOCK, BLOCK), tl.int32)
    for tap in range(TAPS):
        values = load_tile(weight + (TAPS - 1 - tap if FLIPS else tap) * TAP_STRIDE, offsets, mask)
        rounded = _codes(values * factors, -MOST_CODE, MOST_CODE, 0.0)
        tl.store(codes + tap * C_IN, rounded, mask)
        total += rounded
    tl.atomic_add(sums + output, tl.sum(total, 1), output < C_OUT, sem="relaxed")


def weight_codes(weight: Tensor, rounding: Sequence[Tensor], transposed: bool) -> list[Tensor]:
    """The codes, and their sum for each output."""
    weight = (weight.transpose(0, 1) if transposed else weight).flatten(2)
    outputs, inputs, taps = weight.shape
    codes, sums = (
        weight.new_empty((outputs, taps, inputs), dtype=torch.int8),
        weight.new_zeros(outputs, dtype=torch.int32),
    )
    block = _WEIGHT_BLOCK if taps == 1 else _WEIGHT_BLOCK // 2
    programs = triton.cdiv(outputs, block) * triton.cdiv(inputs, block)
    with on_device_of(weight):
        run_kernel(
            conv_round_weight, programs, weight, *rounding[:2], codes, sums,
            inputs, outputs, taps, *weight.stride(), transposed, block, num_warps=8,
        )  # fmt: skip
    return [codes, sums]


def has_pixel_grids(x: Tensor, grids: Tensor, padding: int) -> bool:
    """A lone pixel's grid is its sample's too. Calling it the pixel's spares a linear layer a second kernel."""
    return padding == 0 and grids.shape[1] == x.shape[:3].numel()


def map_codes(x: Tensor, coefficients: Tensor | None, peaks: Tensor, grids: Tensor, padding: int) -> Tensor:
    samples, height, width, channels = x.shape
    codes = x.new_empty((samples, height + 2 * padding, width + 2 * padding, channels), dtype=torch.int8)
    block_channels = min(triton.next_power_of_2(channels), _MAP_CHANNELS)
    block_pixels = _TILE_ELEMENTS // block_channels
    tiles = triton.cdiv(codes.shape[1] * codes.shape[2], block_pixels) * triton.cdiv(channels, block_channels)
    with on_device_of(x):
        run_kernel(
            conv_round_map, samples * tiles, x, coefficients, peaks, grids, codes,
            *x.shape, padding, has_pixel_grids(x, grids, padding), block_pixels, block_channels,
        )  # fmt: skip
    return codes


class Patches(NamedTuple):
    height: int
    width: int
    across: int

    @staticmethod
    def covering(height: int, width: int, padding: int) -> "Patches":
        """The cut that writes the fewest codes."""
        across = [2**power for power in range(PATCHES.bit_length())]
        cuts = [Patches(triton.cdiv(height, PATCHES // count), triton.cdiv(width, count), count) for count in across]
        return min(cuts, key=lambda cut: (cut.height + 2 * padding) * (cut.width + 2 * padding))


def patch_codes(x: Tensor, coefficients: Tensor | None, peaks: Tensor, patches: Patches, padding: int) -> Tensor:
    samples, height, width, channels = x.shape
    size = patches.height + 2 * padding, patches.width + 2 * padding
    codes, block = x.new_empty((samples, *size, channels, PATCHES), dtype=torch.int8), _TILE_ELEMENTS // PATCHES
    with on_device_of(x):
        run_kernel(
            conv_round_patches, samples * size[0] * size[1] * triton.cdiv(channels, block),
            x, coefficients, peaks, codes, samples, height, width, *patches, channels, padding, PATCHES, block,
        )  # fmt: skip
    return codes
