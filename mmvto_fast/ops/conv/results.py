"""Allocates the results of a conv's private ops, and views their operands as a launcher takes them."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import private_op
from mmvto_fast.ops.norm.api import new_statistics
from mmvto_fast.ops.tensors import conv_result_shape, map_format


def forward_results(
    form: str, dtype: torch.dtype, x: Tensor, weight: Tensor, residual: Tensor | None, wants_moments: bool
) -> tuple[Tensor, Tensor]:
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    y = new_map(form, conv_result_shape(form, x, weight), dtype, x.device)
    return y, new_statistics(y, 2) if wants_moments else x.new_empty(0)


def input_gradient_results(form: str, grad_y: Tensor, weight: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradient, and the two sums of a norm of x."""
    shape = conv_result_shape(form, grad_y, weight, backward=True)
    grad = new_map(form, shape, grad_y.dtype if x is None else x.dtype, grad_y.device)
    return grad, grad.new_empty(0) if x is None else x.new_empty((x.shape[0], 2, x.shape[1]), dtype=torch.float32)


def new_weight_gradient(weight: Tensor) -> Tensor:
    """Asking for strides in a traced backward pass would make torch.compile make every gradient contiguous."""
    return empty_weight_gradient(weight) if torch.compiler.is_compiling() else _empty_like(weight)


def _empty_like(weight: Tensor) -> Tensor:
    return torch.empty_like(weight) if is_dense(weight) else weight.new_empty(weight.shape)


@private_op(fake=_empty_like)
def empty_weight_gradient(weight: Tensor) -> Tensor:
    return _empty_like(weight)


def is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def new_map(form: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=map_format(form != "linear"))


def for_launch(form: str, weight: Tensor, *maps: Tensor | None, samples: int = 1) -> list[Any]:
    """The form, the weight and the maps. Tokens become a row of pixels for each of `samples`."""
    if form == "linear":
        rows = [None if x is None else x.contiguous().view(samples, 1, -1, x.shape[-1]) for x in maps]
        return ["1x1", weight[:, :, None, None], *rows]
    return [form, weight, *(None if x is None else x.permute(0, 2, 3, 1).contiguous() for x in maps)]
