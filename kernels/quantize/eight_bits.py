"""Rounds a tensor to 8 bits and back. `mmvto_fast/ops/quantize/reference.py` describes the format.

One program owns a run of pixels in a block of channels, and holds it in registers while it finds the extremes. So each
kernel reads its input once and writes its result once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel

# Starting points, not yet tuned on a GPU.
BLOCK_C = 32
NUM_WARPS = 8
_LEVELS, _LEAST_STEP = tl.constexpr(255.0), tl.constexpr(1e-30)  # a smaller step's reciprocal might overflow


@triton.jit
def _locate(
    pixels: tl.tensor, C: tl.constexpr, CHANNELS_LAST: tl.constexpr, RUN: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """The offsets and the mask of this program's [RUN, BLOCK_C] tile, then those of its least values in the grids."""
    blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    run, runs = (tl.program_id(0) // blocks).to(tl.int64), tl.cdiv(pixels, RUN)
    sample, first = run // runs, run % runs * RUN
    pixel, channel = tl.arange(0, RUN), tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    if CHANNELS_LAST:
        offsets = (sample * pixels + first) * C + (pixel[:, None] * C + channel[None, :])
    else:
        offsets = ((sample * C + channel) * pixels + first)[None, :] + pixel[:, None]
    exists = first + pixel < pixels
    return offsets, exists[:, None] & (channel < C)[None, :], 2 * run * C + channel, channel < C


@triton.jit
def eight_bits_encode(
    values: tl.tensor,
    codes: tl.tensor,
    grids: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    offsets, mask, grid, has_grid = _locate(pixels, C, CHANNELS_LAST, RUN, BLOCK_C)
    x = tl.load(values + offsets, mask, other=0.0).to(tl.float32)
    least = tl.min(tl.where(mask, x, float("inf")), 0)
    # A maximum ignores NaN, so that counts as inf. Either leaves the step, and all that is decoded, not finite.
    greatest = tl.max(tl.where(mask, tl.where(x == x, x, float("inf")), -float("inf")), 0)
    step = (greatest - least) / _LEVELS
    per_step = tl.where(step > _LEAST_STEP, 1.0 / step, 0.0)
    tl.store(codes + offsets, ((x - least[None, :]) * per_step[None, :] + 0.5).to(tl.uint8), mask)
    tl.store(grids + grid, least, has_grid)
    tl.store(grids + grid + C, step, has_grid)


@triton.jit
def eight_bits_decode(
    values: tl.tensor,
    codes: tl.tensor,
    grids: tl.tensor,
    pixels: tl.tensor,
    C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    offsets, mask, grid, has_grid = _locate(pixels, C, CHANNELS_LAST, RUN, BLOCK_C)
    least, step = tl.load(grids + grid, has_grid, other=0.0), tl.load(grids + grid + C, has_grid, other=0.0)
    code = tl.load(codes + offsets, mask, other=0).to(tl.float32)
    tl.store(values + offsets, least[None, :] + step[None, :] * code, mask)


def encode(values: Tensor, codes: Tensor, grids: Tensor, run: int) -> None:
    _launch(eight_bits_encode, values, codes, grids, run)


def decode(values: Tensor, codes: Tensor, grids: Tensor, run: int) -> None:
    _launch(eight_bits_decode, values, codes, grids, run)


def _launch(kernel: Any, values: Tensor, codes: Tensor, grids: Tensor, run: int) -> None:
    samples, pixels, channels = values.shape
    programs = samples * grids.shape[1] * triton.cdiv(channels, BLOCK_C)
    shape = pixels, channels, values.is_contiguous(), run, BLOCK_C
    with on_device_of(values):
        run_kernel(kernel, programs, values, codes, grids, *shape, num_warps=NUM_WARPS)
