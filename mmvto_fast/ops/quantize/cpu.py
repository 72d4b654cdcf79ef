"""The `cpu` backend: passes addresses and sizes to `csrc/quantize`, which is compiled for one length of run."""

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


def _problem(values: Tensor, codes: Tensor, grids: Tensor) -> tuple[object, ...]:
    return *values.shape, values.is_contiguous(), DTYPE_CODES[values.dtype], *addresses(values, codes, grids)
