"""The `cpu` backend: passes addresses and sizes to `csrc/quantize`, which is compiled for one length of run."""

import math

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import cpu_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, addresses

refusal = cpu_refusal


def encode(values: Tensor, codes: Tensor, grids: Tensor, _run: int) -> None:
    C.encode_cpu(_problem(values, codes, grids), torch.get_num_threads())


def decode(values: Tensor, codes: Tensor, grids: Tensor, _run: int) -> None:
    C.decode_cpu(_problem(values, codes, grids), torch.get_num_threads())


def column_extremes(values: Tensor, peaks: Tensor | None) -> Tensor:
    (samples, rows, columns), threads = values.shape, torch.get_num_threads()
    parts = min(rows, threads // math.gcd(threads, samples))
    extremes = values.new_empty((samples, 2 * parts, columns), dtype=torch.float32)
    C.column_extremes_cpu(_scan(values, peaks, extremes), parts, threads)
    return extremes


def row_grids(values: Tensor, peaks: Tensor | None) -> Tensor:
    grids = values.new_empty((4, len(values)), dtype=torch.float32)
    C.row_grids_cpu(_scan(values, peaks, grids), torch.get_num_threads())
    return grids


def _scan(values: Tensor, peaks: Tensor | None, results: Tensor) -> tuple[int, ...]:
    return *values.shape, DTYPE_CODES[values.dtype], *addresses(values, peaks, results)


def _problem(values: Tensor, codes: Tensor, grids: Tensor) -> tuple[object, ...]:
    return *values.shape, values.is_contiguous(), DTYPE_CODES[values.dtype], *addresses(values, codes, grids)
