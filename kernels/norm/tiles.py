"""How the norm kernels cut a feature map, and the maths that they share. `csrc/norm/math.h` derives the formulas.

A feature map is [N, P, C] or [N, C, P] in memory; only the strides differ, and Triton vectorises along whichever is 1.
One program owns a block of channels and a range of pixels (a *split*) of one sample. Splitting over pixels keeps every
SM busy at batch 1, where there are only 32 groups. Sums go to fp32 partials, [N, splits, 2, C], which a small kernel
merges in a fixed order: no atomics, so results repeat bit for bit.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import multiprocessors

# Starting points, not yet tuned on a GPU: 16 elements a thread, and enough programs to fill each SM's warp slots.
TILE_ELEMENTS = 2048
NUM_WARPS = 4
STAGES = tl.constexpr(3)
PROGRAMS_PER_SM = 8
MOST_TILES_PER_PROGRAM = 64  # bounds the length of an fp32 sum

# These vary with the batch and the resolution, and must not make Triton compile a kernel again.
sweep_kernel = triton.jit(do_not_specialize=["samples", "pixel_units", "splits", "bias_stride"])
finalize_kernel = triton.jit(
    do_not_specialize=[
        "samples", "pixels", "splits", "split_pixels", "channels", "group_size",
        "scale_stride", "shift_stride", "pre_bias_stride",
    ]
)  # fmt: skip

# Rows of the [5, N, C] coefficients.
CENTER, GAIN, OFFSET, RSTD, CHANNEL_MEAN = (tl.constexpr(row) for row in range(5))


class Tiling(NamedTuple):
    samples: int
    channels: int
    pixels: int
    splits: int
    split_pixels: int
    programs: int
    sweep_options: dict[str, int]  # the arguments that every kernel over the feature map takes

    def finalize_blocks(self, channels: int) -> dict[str, int]:
        """Block sizes for a kernel that merges the partials of `channels` neighbouring channels."""
        block_channels = 8 if channels <= 32 else 64
        return {"BLOCK_C": block_channels, "BLOCK_S": 2048 // block_channels}

    def new_partials(self, like: Tensor) -> Tensor:
        return like.new_empty((self.samples, self.splits, 2, self.channels), dtype=torch.float32)


@functools.lru_cache(maxsize=1024)
def choose_tiling(shape: torch.Size, channels_last: bool, device: torch.device) -> Tiling:
    samples, channels, pixels = shape[0], shape[1], math.prod(shape[2:])
    if channels_last:
        # A block that divides C needs no channel mask, but its rows should be 64 bytes or more.
        divisor = math.gcd(channels, 128)
        block_channels = divisor if divisor >= 32 else min(triton.next_power_of_2(channels), 64)
        block_pixels = TILE_ELEMENTS // block_channels
    else:
        block_pixels = min(max(triton.next_power_of_2(pixels), 16), TILE_ELEMENTS // 4)
        block_channels = TILE_ELEMENTS // block_pixels
    strips = samples * triton.cdiv(channels, block_channels)
    wanted_splits = triton.cdiv(PROGRAMS_PER_SM * multiprocessors(device), strips)
    tiles_per_program = min(triton.cdiv(triton.cdiv(pixels, block_pixels), wanted_splits), MOST_TILES_PER_PROGRAM)
    split_pixels = tiles_per_program * block_pixels
    splits = triton.cdiv(pixels, split_pixels)
    # Triton only notices that an argument divides by 16. Passing the pixel count in units keeps loads wide for any.
    pixel_unit = 1 if channels_last else math.gcd(pixels, 8)
    options = {
        "pixel_units": pixels // pixel_unit,
        "splits": splits,
        "split_pixels": split_pixels,
        "C": channels,
        "PIXEL_UNIT": pixel_unit,
        "CHANNELS_LAST": channels_last,
        "BLOCK_P": block_pixels,
        "BLOCK_C": block_channels,
        "num_warps": NUM_WARPS,
    }
    return Tiling(samples, channels, pixels, splits, split_pixels, strips * splits, options)


@triton.jit
def locate(
    pixels: tl.tensor, splits: tl.tensor, split_pixels: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """This program's sample, split, channels and pixel range."""
    program = tl.program_id(0)
    channel_blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    channel = program % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    split = program // channel_blocks % splits
    sample = (program // channel_blocks // splits).to(tl.int64)
    first = split.to(tl.int64) * split_pixels
    return sample, split, channel, first, tl.minimum(pixels - first, split_pixels).to(tl.int32)


@triton.jit
def tile(
    sample: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tuple:
    """64-bit offsets and the mask of the [BLOCK_P, BLOCK_C] tile at pixel `first + start`, in a split of `count`."""
    pixel = tl.arange(0, BLOCK_P)
    if CHANNELS_LAST:
        offsets = (sample * pixels + first + start) * C + (pixel[:, None] * C + channel[None, :])
    else:
        offsets = ((sample * C + channel) * pixels + first)[None, :] + (start + pixel)[:, None]
    return offsets, (start + pixel < count)[:, None] & (channel < C)[None, :]


@triton.jit
def load_tile(pointer: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer + offsets, mask, other=0.0).to(tl.float32)


@triton.jit
def load_parameter(
    pointer: tl.tensor, sample_offset: tl.tensor, channel: tl.tensor, mask: tl.tensor, if_absent: tl.constexpr
) -> tl.tensor:
    if pointer is None:
        return tl.full(channel.shape, if_absent, tl.float32)
    else:
        return tl.load(pointer + sample_offset + channel, mask, other=0.0).to(tl.float32)


@triton.jit
def row_pointers(
    rows: tl.tensor, row: tl.tensor, sample: tl.tensor, samples: tl.tensor, channel: tl.tensor, C: tl.tensor
) -> tl.tensor:
    """Pointers into an fp32 [rows, N, C] tensor, such as the coefficients."""
    return rows + (tl.cast(samples, tl.int64) * row + sample) * C + channel


@triton.jit
def load_row(
    rows: tl.tensor, row: tl.tensor, sample: tl.tensor, samples: tl.tensor, channel: tl.tensor, C: tl.tensor
) -> tl.tensor:
    return tl.load(row_pointers(rows, row, sample, samples, channel, C), channel < C, other=0.0)


@triton.jit
def load_affine(
    coefficients: tl.tensor, sample: tl.tensor, samples: tl.tensor, channel: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Center, gain and offset, shaped to broadcast over a tile."""
    center = load_row(coefficients, CENTER, sample, samples, channel, C)
    gain = load_row(coefficients, GAIN, sample, samples, channel, C)
    offset = load_row(coefficients, OFFSET, sample, samples, channel, C)
    return center[None, :], gain[None, :], offset[None, :]


@triton.jit
def store_partials(
    partials: tl.tensor,
    sample: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    channel: tl.tensor,
    first_value: tl.tensor,
    second_value: tl.tensor,
    C: tl.constexpr,
) -> None:
    pointers = partials + (sample * splits + split) * 2 * C + channel
    tl.store(pointers, first_value, channel < C)
    tl.store(pointers + C, second_value, channel < C)


@triton.jit
def load_partials(
    partials: tl.tensor,
    sample: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    channel: tl.tensor,
    owned: tl.tensor,
    C: tl.tensor,
) -> tl.tuple:
    """Both values for a vector of splits and a vector of channels."""
    pointers = partials + (sample * splits + split[:, None]) * 2 * C + channel[None, :]
    mask = (split < splits)[:, None] & owned[None, :]
    return tl.load(pointers, mask, other=0.0), tl.load(pointers + C, mask, other=0.0)


@triton.jit
def activate(z: tl.tensor, SILU: tl.constexpr) -> tl.tuple:
    """The activation and its derivative."""
    if SILU:
        gate = tl.sigmoid(z)
        value = z * gate
        return value, value * (1.0 - gate) + gate
    else:
        return z, 1.0
