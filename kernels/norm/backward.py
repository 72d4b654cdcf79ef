"""The backward pass of film_group_norm: dx = dz * gain + (x - center) * slope + intercept, with dz = dy * act'(z).

Three launches: the first reads x and dy and sums dz and dz * (x - center); one program for each group turns those into
slope, intercept and every parameter's gradient; the last reads x and dy and writes dx. The first can also write y
again for the next layer's weight gradient, and the last can add the gradient that x got from a residual path.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel
from mmvto_fast.kernels.norm.tiles import (
    CENTER,
    CHANNEL_MEAN,
    GAIN,
    RSTD,
    STAGES,
    activate,
    choose_tiling,
    finalize_kernel,
    load_affine,
    load_parameter,
    load_partials,
    load_row,
    load_tile,
    locate,
    row_pointers,
    store_partials,
    sweep_kernel,
    tile,
)
from mmvto_fast.kernels.per_channel import sample_stride

# Rows of the [3, N, C] corrections.
SLOPE, INTERCEPT, DZ_SUM = (tl.constexpr(row) for row in range(3))


@sweep_kernel
def norm_gradient_sums(
    x: tl.tensor,
    grad_y: tl.tensor,
    coefficients: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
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
    sample, split, channel, first, count = locate(pixels, splits, split_pixels, C, BLOCK_C)
    center, gain, offset = load_affine(coefficients, sample, samples, channel, C)
    dz_sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    dz_centered_sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for start in tl.range(0, count, BLOCK_P, num_stages=STAGES):
        offsets, mask = tile(sample, channel, first, start, count, pixels, C, CHANNELS_LAST, BLOCK_P)
        centered = load_tile(x, offsets, mask) - center
        value, derivative = activate(centered * gain + offset, SILU)
        if y is not None:
            tl.store(y + offsets, value, mask)
        dz = load_tile(grad_y, offsets, mask) * derivative
        dz_sums += dz
        dz_centered_sums += dz * centered
    store_partials(partials, sample, split, splits, channel, tl.sum(dz_sums, 0), tl.sum(dz_centered_sums, 0), C)


@triton.jit
def _store_gradient(gradient: tl.tensor, offsets: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if gradient is not None:
        tl.store(gradient + offsets, value, mask)


@finalize_kernel
def norm_backward_finalize(
    partials: tl.tensor,
    coefficients: tl.tensor,
    corrections: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_scale: tl.tensor,
    grad_shift: tl.tensor,
    grad_pre_bias: tl.tensor,
    scale_stride: tl.tensor,
    samples: tl.tensor,
    pixels: tl.tensor,
    splits: tl.tensor,
    channels: tl.tensor,
    group_size: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """One program for each group of each sample. Each gradient has one row for each sample."""
    sample = (tl.program_id(0) // (channels // group_size)).to(tl.int64)
    group_start = tl.program_id(0) % (channels // group_size) * group_size
    lane = tl.arange(0, BLOCK_C)
    rstd = tl.load(row_pointers(coefficients, RSTD, sample, samples, group_start, channels))

    slope, intercept = 0.0, 0.0
    for start in range(0, group_size, BLOCK_C):
        channel, owned = group_start + start + lane, start + lane < group_size
        dz = tl.zeros((BLOCK_C,), tl.float32)
        dz_normalized = tl.zeros((BLOCK_C,), tl.float32)
        for split in range(0, splits, BLOCK_S):
            sums = load_partials(partials, sample, split + tl.arange(0, BLOCK_S), splits, channel, owned, channels)
            dz += tl.sum(sums[0], 0)
            dz_normalized += tl.sum(sums[1], 0) * rstd
        film = 1.0 + load_parameter(scale, sample * scale_stride, channel, owned, 0.0)
        grad_film = dz_normalized * load_parameter(weight, 0, channel, owned, 1.0)
        grad_film += dz * load_parameter(bias, 0, channel, owned, 0.0)
        _store_gradient(grad_weight, sample * channels + channel, dz_normalized * film, owned)
        _store_gradient(grad_bias, sample * channels + channel, dz * film, owned)
        _store_gradient(grad_scale, sample * channels + channel, grad_film, owned)
        _store_gradient(grad_shift, sample * channels + channel, dz, owned)
        tl.store(row_pointers(corrections, DZ_SUM, sample, samples, channel, channels), dz, owned)
        gain = tl.load(row_pointers(coefficients, GAIN, sample, samples, channel, channels), owned, other=0.0)
        slope -= tl.sum(gain * dz_normalized)
        intercept -= tl.sum(gain * dz)
    elements = tl.cast(pixels, tl.float32) * group_size
    slope = slope / elements * rstd
    intercept = intercept / elements

    tl.debug_barrier()  # another thread may read the DZ_SUM that this one wrote
    for start in range(0, group_size, BLOCK_C):
        channel, owned = group_start + start + lane, start + lane < group_size
        tl.store(row_pointers(corrections, SLOPE, sample, samples, channel, channels), slope, owned)
        tl.store(row_pointers(corrections, INTERCEPT, sample, samples, channel, channels), intercept, owned)
        if grad_pre_bias is not None:  # the sum of dx over the pixels, with no pass over them
            dz_sum = tl.load(row_pointers(corrections, DZ_SUM, sample, samples, channel, channels), owned, other=0.0)
            centered_mean = load_row(coefficients, CHANNEL_MEAN, sample, samples, channel, channels)
            centered_mean -= load_row(coefficients, CENTER, sample, samples, channel, channels)
            dx_sum = dz_sum * load_row(coefficients, GAIN, sample, samples, channel, channels)
            dx_sum += (centered_mean * slope + intercept) * pixels
            tl.store(grad_pre_bias + sample * channels + channel, dx_sum, owned)


@sweep_kernel
def norm_input_gradient(
    x: tl.tensor,
    grad_y: tl.tensor,
    grad_residual: tl.tensor,
    coefficients: tl.tensor,
    corrections: tl.tensor,
    grad_x: tl.tensor,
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
    slope = load_row(corrections, SLOPE, sample, samples, channel, C)[None, :]
    intercept = load_row(corrections, INTERCEPT, sample, samples, channel, C)[None, :]
    tiles = tl.cdiv(count, BLOCK_P)
    for done in tl.range(0, tiles, num_stages=STAGES):  # backwards, to meet the first pass's tail in L2
        start = (tiles - 1 - done) * BLOCK_P
        offsets, mask = tile(sample, channel, first, start, count, pixels, C, CHANNELS_LAST, BLOCK_P)
        centered = load_tile(x, offsets, mask) - center
        _value, derivative = activate(centered * gain + offset, SILU)
        dx = load_tile(grad_y, offsets, mask) * derivative * gain + (centered * slope + intercept)
        if grad_residual is not None:
            dx += load_tile(grad_residual, offsets, mask)
        tl.store(grad_x + offsets, dx, mask)


def backward(
    x: Tensor,
    channels_last: bool,
    groups: int,
    parameters: Sequence[Tensor | None],
    silu: bool,
    coefficients: Tensor,
    grad_y: Tensor,
    grad_residual: Tensor | None,
    sums: Tensor | None,
    grad_x: Tensor | None,
    y: Tensor | None,
    grads: Sequence[Tensor | None],
) -> None:
    """Writes whichever of `grad_x`, `y` and the five [N, C] `grads` are given. `sums` spare the first launch."""
    tiling = choose_tiling(x.shape, channels_last, x.device)
    group_size = tiling.channels // groups
    weight, bias, scale = parameters[:3]
    # Known sums are the partials of a single split.
    partials, splits = (tiling.new_partials(x), tiling.splits) if sums is None else (sums, 1)
    corrections = x.new_empty((3, tiling.samples, tiling.channels), dtype=torch.float32)
    sweep = {"samples": tiling.samples, "SILU": silu, **tiling.sweep_options}
    with on_device_of(x):
        if sums is None:
            run_kernel(norm_gradient_sums, tiling.programs, x, grad_y, coefficients, y, partials, **sweep)
        run_kernel(
            norm_backward_finalize, tiling.samples * groups,
            partials, coefficients, corrections, weight, bias, scale, *grads, sample_stride(scale),
            tiling.samples, tiling.pixels, splits, tiling.channels, group_size, **tiling.finalize_blocks(group_size),
        )  # fmt: skip
        if grad_x is not None:
            run_kernel(
                norm_input_gradient,
                tiling.programs,
                x,
                grad_y,
                grad_residual,
                coefficients,
                corrections,
                grad_x,
                **sweep,
            )
