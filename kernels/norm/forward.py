"""The forward pass of film_group_norm: y = activation((x - center) * gain + offset).

Three launches: the moments pass reads x; one program for each group folds statistics, affine and FiLM into the three
coefficients; the last pass reads x and writes y. With known moments the first is skipped.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel
from mmvto_fast.kernels.norm.moments import merge_moments, merge_splits, partial_moments
from mmvto_fast.kernels.norm.tiles import (
    CENTER,
    CHANNEL_MEAN,
    GAIN,
    OFFSET,
    RSTD,
    STAGES,
    activate,
    choose_tiling,
    finalize_kernel,
    load_affine,
    load_parameter,
    load_row,
    load_tile,
    locate,
    row_pointers,
    sweep_kernel,
    tile,
)
from mmvto_fast.kernels.per_channel import sample_stride


@finalize_kernel
def norm_forward_finalize(
    partials: tl.tensor,
    moments: tl.tensor,
    coefficients: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    pre_bias: tl.tensor,
    scale_stride: tl.tensor,
    shift_stride: tl.tensor,
    pre_bias_stride: tl.tensor,
    eps: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    split_pixels: tl.tensor,
    channels: tl.tensor,
    group_size: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """One program for each group of each sample. It reads `moments` if given, and merges `partials` if not."""
    sample = (tl.program_id(0) // (channels // group_size)).to(tl.int64)
    group_start = tl.program_id(0) % (channels // group_size) * group_size
    lane = tl.arange(0, BLOCK_C)

    count, group_mean, spread = 0.0, 0.0, 0.0
    for start in range(0, group_size, BLOCK_C):
        channel, owned = group_start + start + lane, start + lane < group_size
        if moments is None:
            mean, variance = merge_splits(
                partials, sample, channel, owned, pixels, splits, split_pixels, channels, BLOCK_S
            )
        else:
            mean = load_row(moments, 0, sample, samples, channel, channels)
            variance = load_row(moments, 1, sample, samples, channel, channels)
        tl.store(row_pointers(coefficients, CHANNEL_MEAN, sample, samples, channel, channels), mean, owned)
        mean += load_parameter(pre_bias, sample * pre_bias_stride, channel, owned, 0.0)
        if start == 0:
            group_mean = tl.sum(tl.where(lane == 0, mean, 0.0))
        variance = tl.where(owned, variance, 0.0)
        count, group_mean, spread = merge_moments(count, group_mean, spread, owned.to(tl.float32), mean, variance)
    rstd = 1.0 / tl.sqrt_rn(spread / count + tl.cast(eps, tl.float32))

    for start in range(0, group_size, BLOCK_C):
        channel, owned = group_start + start + lane, start + lane < group_size
        film = 1.0 + load_parameter(scale, sample * scale_stride, channel, owned, 0.0)
        center = group_mean - load_parameter(pre_bias, sample * pre_bias_stride, channel, owned, 0.0)
        gain = rstd * load_parameter(weight, 0, channel, owned, 1.0) * film
        offset = load_parameter(bias, 0, channel, owned, 0.0) * film
        offset += load_parameter(shift, sample * shift_stride, channel, owned, 0.0)
        tl.store(row_pointers(coefficients, CENTER, sample, samples, channel, channels), center, owned)
        tl.store(row_pointers(coefficients, GAIN, sample, samples, channel, channels), gain, owned)
        tl.store(row_pointers(coefficients, OFFSET, sample, samples, channel, channels), offset, owned)
        tl.store(row_pointers(coefficients, RSTD, sample, samples, channel, channels), rstd, owned)


@sweep_kernel
def norm_normalize(
    x: tl.tensor,
    coefficients: tl.tensor,
    y: tl.tensor,
    samples: tl.tensor,
    pixel_units: tl.tensor,
    splits: tl.tensor,
    split_pixels: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    PIXEL_UNIT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    pixels = pixel_units * PIXEL_UNIT
    sample, _split, channel, first, count = locate(pixels, splits, split_pixels, C, BLOCK_C)
    center, gain, offset = load_affine(coefficients, sample, samples, channel, C)
    tiles = tl.cdiv(count, BLOCK_P)
    # Backwards: what the moments pass read last is the likeliest to be in L2 still.
    for done in tl.range(0, tiles, num_stages=STAGES):
        start = (tiles - 1 - done) * BLOCK_P
        offsets, mask = tile(sample, channel, first, start, count, pixels, C, CHANNELS_LAST, BLOCK_P)
        value, _derivative = activate((load_tile(x, offsets, mask) - center) * gain + offset, SILU)
        tl.store(y + offsets, value, mask)


def forward(
    x: Tensor,
    channels_last: bool,
    groups: int,
    parameters: Sequence[Tensor | None],
    silu: bool,
    eps: float,
    moments: Tensor | None,
    y: Tensor | None,
    coefficients: Tensor,
) -> None:
    """`parameters` are weight, bias, scale, shift and pre_bias. Writes the [5, N, C] `coefficients`, and any `y`."""
    tiling = choose_tiling(x.shape, channels_last, x.device)
    group_size = tiling.channels // groups
    with on_device_of(x):
        partials = partial_moments(tiling, x) if moments is None else None
        run_kernel(
            norm_forward_finalize, tiling.samples * groups,
            partials, moments, coefficients, *parameters, *map(sample_stride, parameters[2:]),
            eps, tiling.samples, tiling.pixels, tiling.splits, tiling.split_pixels,
            tiling.channels, group_size, **tiling.finalize_blocks(group_size),
        )  # fmt: skip
        if y is not None:
            run_kernel(
                norm_normalize, tiling.programs, x, coefficients, y, tiling.samples, SILU=silu, **tiling.sweep_options
            )
