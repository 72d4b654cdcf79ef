"""Each channel's mean and variance over its pixels, optionally of a sum that the same pass writes.

Alone, the pass reads x once. As a ResBlock's last op it reads x and the branch, writes `x + other + bias`, and so
spares the next norm its statistics pass.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel
from mmvto_fast.kernels.norm.tiles import (
    STAGES,
    Tiling,
    choose_tiling,
    finalize_kernel,
    load_parameter,
    load_partials,
    load_tile,
    locate,
    row_pointers,
    store_partials,
    sweep_kernel,
    tile,
)
from mmvto_fast.kernels.per_channel import sample_stride


@triton.jit
def _load_sum(x: tl.tensor, other: tl.tensor, bias: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """x, or `x + other + bias` as it will be once it is stored."""
    values = load_tile(x, offsets, mask)
    if other is not None:
        values += load_tile(other, offsets, mask) + bias[None, :]
        values = values.to(x.dtype.element_ty).to(tl.float32)
    return values


@sweep_kernel
def norm_moments(
    x: tl.tensor,
    other: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    partials: tl.tensor,
    bias_stride: tl.tensor,
    pixel_units: tl.tensor,
    splits: tl.tensor,
    split_pixels: tl.tensor,
    C: tl.constexpr,
    PIXEL_UNIT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One (mean, sum of squared deviations) pair for each channel of the split.

    It sums deviations from the first tile's mean, so data far from 0 cancels nothing. Each thread keeps its own sums,
    and the loop needs no exchange between threads.
    """
    pixels = pixel_units * PIXEL_UNIT
    sample, split, channel, first, count = locate(pixels, splits, split_pixels, C, BLOCK_C)
    bias_row = load_parameter(bias, sample * bias_stride, channel, channel < C, 0.0)

    offsets, mask = tile(sample, channel, first, 0, count, pixels, C, CHANNELS_LAST, BLOCK_P)
    pivot = tl.sum(tl.where(mask, _load_sum(x, other, bias_row, offsets, mask), 0.0), 0) / tl.minimum(count, BLOCK_P)

    deviations = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        offsets, mask = tile(sample, channel, first, start, count, pixels, C, CHANNELS_LAST, BLOCK_P)
        values = _load_sum(x, other, bias_row, offsets, mask)
        if other is not None:
            tl.store(total + offsets, values, mask)
        deviation = tl.where(mask, values - pivot[None, :], 0.0)
        deviations += deviation
        squares += deviation * deviation

    drift = tl.sum(deviations, 0) / count
    spread = tl.sum(squares, 0) - drift * drift * count
    store_partials(partials, sample, split, splits, channel, pivot + drift, tl.where(spread < 0, 0.0, spread), C)


@triton.jit
def merge_moments(
    count: tl.tensor, mean: tl.tensor, spread: tl.tensor, counts: tl.tensor, means: tl.tensor, spreads: tl.tensor
) -> tl.tuple:
    """Chan's update: merge the parts along axis 0 into a running (count, mean, sum of squared deviations).

    Working in distances from the running mean keeps the digits of data far from 0; start it at any part's mean.
    """
    new_count = count + tl.sum(counts, 0)
    distances = tl.where(counts > 0, means - mean, 0.0)
    drift = tl.sum(counts * distances, 0) / new_count
    distances -= drift
    return new_count, mean + drift, spread + count * drift * drift + tl.sum(spreads + counts * distances * distances, 0)


@triton.jit
def merge_splits(
    partials: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    owned: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    split_pixels: tl.tensor,
    C: tl.tensor,
    BLOCK_S: tl.constexpr,
) -> tl.tuple:
    """The mean and variance of the `owned` channels."""
    mean = tl.load(partials + sample * splits * 2 * C + channel, owned, other=0.0)
    count = tl.zeros_like(mean)
    spread = tl.zeros_like(mean)
    for start in range(0, splits, BLOCK_S):
        split = start + tl.arange(0, BLOCK_S)
        means, spreads = load_partials(partials, sample, split, splits, channel, owned, C)
        counts = tl.maximum(tl.minimum(pixels - split.to(tl.int64) * split_pixels, split_pixels), 0).to(tl.float32)
        count, mean, spread = merge_moments(count, mean, spread, counts[:, None], means, spreads)
    return mean, spread / count


@finalize_kernel
def norm_moments_finalize(
    partials: tl.tensor,
    moments: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    split_pixels: tl.tensor,
    channels: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    channel_blocks = tl.cdiv(channels, BLOCK_C)
    sample = (tl.program_id(0) // channel_blocks).to(tl.int64)
    channel = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    mean, variance = merge_splits(
        partials, sample, channel, channel < channels, pixels, splits, split_pixels, channels, BLOCK_S
    )
    tl.store(row_pointers(moments, 0, sample, samples, channel, channels), mean, channel < channels)
    tl.store(row_pointers(moments, 1, sample, samples, channel, channels), variance, channel < channels)


def partial_moments(
    tiling: Tiling, x: Tensor, other: Tensor | None = None, bias: Tensor | None = None, total: Tensor | None = None
) -> Tensor:
    partials = tiling.new_partials(x)
    run_kernel(
        norm_moments, tiling.programs, x, other, bias, total, partials, sample_stride(bias), **tiling.sweep_options
    )
    return partials


def add(x: Tensor, channels_last: bool, other: Tensor, bias: Tensor | None, total: Tensor, moments: Tensor) -> None:
    """Write `x + other + bias` to `total` and its [2, N, C] moments to `moments`."""
    tiling = choose_tiling(x.shape, channels_last, x.device)
    blocks = tiling.finalize_blocks(4)  # narrow blocks, for many programs
    with on_device_of(x):
        partials = partial_moments(tiling, x, other, bias, total)
        run_kernel(
            norm_moments_finalize,
            tiling.samples * triton.cdiv(tiling.channels, blocks["BLOCK_C"]),
            partials,
            moments,
            tiling.samples,
            tiling.pixels,
            tiling.splits,
            tiling.split_pixels,
            tiling.channels,
            **blocks,
        )
