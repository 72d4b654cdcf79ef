"""The ranges that an INT8 matmul needs. `mmvto_fast/ops/quantize/reference.py` says what each launcher returns.

Each kernel reads its input once. A maximum ignores NaN, so that counts as inf: either leaves a result not finite.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import multiprocessors, on_device_of, run_kernel

# Starting points, not yet tuned on a GPU.
_TILE_ELEMENTS, _PROGRAMS_PER_SM = 4096, 4
_COLUMN_BLOCK, _ROW_BLOCK = 128, 1024  # the most columns of a tile, in each kernel
_STEPS, _LEAST_STEP, _LEAST_PEAK = tl.constexpr(254.0), tl.constexpr(1e-30), tl.constexpr(1e-20)


@triton.jit
def _include(x: tl.tensor, least: tl.tensor, greatest: tl.tensor) -> tl.tuple:
    return tl.minimum(least, x), tl.maximum(greatest, tl.where(x == x, x, float("inf")))


@triton.jit(do_not_specialize=["rows", "parts", "part_rows"])
def ranges_of_columns(
    values: tl.tensor,
    peaks: tl.tensor,
    extremes: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    part_rows: tl.tensor,
    C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program owns a block of columns in one part of a sample's rows."""
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    part, column = (
        (tl.program_id(0) // BLOCKS).to(tl.int64),
        tl.program_id(0) % BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C),
    )
    first = part // parts * rows + part % parts * part_rows
    count = tl.minimum(rows - part % parts * part_rows, part_rows).to(tl.int32)
    least = tl.full((BLOCK_R, BLOCK_C), float("inf"), tl.float32)
    greatest = -least
    for start in range(0, count, BLOCK_R):
        row = first + tl.minimum(start + tl.arange(0, BLOCK_R), count - 1)  # the last one again changes no extreme
        x = tl.load(values + row[:, None] * C + column[None, :], (column < C)[None, :], other=0.0).to(tl.float32)
        if peaks is not None:
            x *= tl.div_rn(1.0, tl.load(peaks + row))[:, None]
        least, greatest = _include(x, least, greatest)
    tl.store(extremes + 2 * part * C + column, tl.min(least, 0), column < C)
    tl.store(extremes + (2 * part + 1) * C + column, tl.max(greatest, 0), column < C)


@triton.jit(do_not_specialize=["samples"])
def ranges_of_rows(
    values: tl.tensor,
    peaks: tl.tensor,
    grids: tl.tensor,
    samples: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program owns a few samples, each of one or two rows."""
    sample = tl.program_id(0).to(tl.int64) * BLOCK_S + tl.arange(0, BLOCK_S)
    least, greatest = tl.zeros((BLOCK_S, BLOCK_C), tl.float32), tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for start in range(0, ROWS * C, BLOCK_C):
        element = start + tl.arange(0, BLOCK_C)
        mask = (sample < samples)[:, None] & (element < ROWS * C)[None, :]
        x = tl.load(values + sample[:, None] * (ROWS * C) + element[None, :], mask, other=0.0).to(tl.float32)
        if peaks is not None:
            x *= tl.load(peaks + element % C)[None, :]
        least, greatest = _include(x, least, greatest)
    below, above = -tl.min(least, 1), tl.max(greatest, 1)
    step = tl.maximum(tl.div_rn(above + below, _STEPS), _LEAST_STEP)
    per_step = tl.div_rn(1.0, step)
    results = per_step, tl.ceil(below * per_step), step, tl.maximum(tl.maximum(above, below), _LEAST_PEAK)
    for index in tl.static_range(len(results)):
        tl.store(grids + index * samples.to(tl.int64) + sample, results[index], sample < samples)


def _tile(columns: int, most: int) -> tuple[int, int]:
    block = min(triton.next_power_of_2(columns), most)
    return _TILE_ELEMENTS // block, block


def column_extremes(values: Tensor, peaks: Tensor | None) -> Tensor:
    samples, rows, columns = values.shape
    block_rows, block_columns = _tile(columns, _COLUMN_BLOCK)
    programs = samples * triton.cdiv(columns, block_columns)
    wanted = triton.cdiv(_PROGRAMS_PER_SM * multiprocessors(values.device), programs)
    part_rows = triton.cdiv(rows, wanted * block_rows) * block_rows
    parts = triton.cdiv(rows, part_rows)
    extremes = values.new_empty((samples, 2 * parts, columns), dtype=torch.float32)
    with on_device_of(values):
        run_kernel(
            ranges_of_columns, programs * parts,
            values, peaks, extremes, rows, parts, part_rows, columns, block_rows, block_columns, num_warps=8,
        )  # fmt: skip
    return extremes


def row_grids(values: Tensor, peaks: Tensor | None) -> Tensor:
    samples, rows, columns = values.shape
    block_samples, block_columns = _tile(rows * columns, _ROW_BLOCK)
    grids = values.new_empty((4, samples), dtype=torch.float32)
    with on_device_of(values):
        run_kernel(
            ranges_of_rows, triton.cdiv(samples, block_samples),
            values, peaks, grids, samples, rows, columns, block_samples, block_columns, num_warps=8,
        )  # fmt: skip
    return grids
