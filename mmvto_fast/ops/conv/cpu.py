"""The `cpu` backend: describes each call for the kernels of `csrc/conv`, as its `arguments.h` spells out."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import cpu_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, addresses

refusal = cpu_refusal
applies_norm = True


def prepare(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels round a weight as they pack it."""
    return weight


def forward(
    form: str,
    dtype: torch.dtype,
    x: Tensor,
    coefficients: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    moments: Tensor | None,
) -> None:
    maps = _map(x, coefficients), _map(y), _map(residual), _map(None)
    weight, bias = _dense(weight), None if bias is None else bias.float()
    _run(C.conv_cpu, DTYPE_CODES[dtype], form == "up", _weight(weight), maps, *addresses(bias, moments))


def input_gradient(
    form: str,
    dtype: torch.dtype,
    grad_y: Tensor,
    weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    grad: Tensor,
    sums: Tensor | None,
    _activated: None,
) -> None:
    maps, weight = (_map(grad_y), _map(grad), _map(None), _map(x, coefficients)), _dense(weight)
    _run(C.conv_cpu, DTYPE_CODES[dtype], form != "up", _weight(weight), maps, *addresses(None, sums))


def weight_gradient(
    form: str,
    dtype: torch.dtype,
    grad_y: Tensor,
    x: Tensor,
    coefficients: Tensor | None,
    grad_weight: Tensor,
    adds: bool,
) -> None:
    # `up` is the transpose of `down`, so its maps change places.
    maps = (_map(grad_y), _map(x)) if form == "up" else (_map(x, coefficients), _map(grad_y))
    _run(C.conv_weight_gradient_cpu, DTYPE_CODES[dtype], _weight(grad_weight), *maps, adds)


def _run(kernel: Callable[..., None], *problem: Any) -> None:
    workspace = []

    def allocate(floats: int) -> int:
        workspace.append(torch.empty(floats, dtype=torch.float32, device="cpu"))  # on a cache line
        return workspace[0].data_ptr()

    kernel(problem, torch.get_num_threads(), allocate)


def _map(x: Tensor | None, coefficients: Tensor | None = None) -> tuple[Any, ...]:
    if x is None:
        return 0, 0, (0, 0, 0, 0), 0
    return x.data_ptr(), DTYPE_CODES[x.dtype], x.shape, 0 if coefficients is None else coefficients.data_ptr()


def _dense(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous(memory_format=torch.channels_last) else weight.contiguous()


def _weight(weight: Tensor) -> tuple[Any, ...]:
    return weight.data_ptr(), DTYPE_CODES[weight.dtype], weight.shape, not weight.is_contiguous()
