"""The `library` backend: cuDNN and cuBLAS on a GPU and oneDNN on a CPU, through PyTorch. It has no epilogues."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.norm.api import add_with_moments
from mmvto_fast.ops.tensors import map_format

applies_norm, rebuilds_input = False, True
# Where a matmul of 16-bit operands can write fp32, which spares a weight gradient its cast.
WIDE_MATMUL_DEVICES = ("cuda",)


def refusal(like: Tensor) -> None:
    return None


def prepare(conv: Conv, weight: Tensor) -> Tensor:
    return weight.to(conv.dtype, memory_format=map_format(conv.channels_last and conv.form != "linear"))


def forward(
    conv: Conv, x: Tensor, _coefficients: None, weight: Tensor, bias: Tensor | None, residual: Tensor | None, _: bool
) -> tuple[Tensor, Tensor | None]:
    own_bias = None if bias is None or residual is not None else bias.to(conv.dtype)
    if conv.form == "linear":
        return F.linear(x, weight, own_bias), None
    y = torch.convolution(x, weight, own_bias, *_geometry(conv))
    if residual is None:
        return y, None
    return add_with_moments(residual.to(torch.promote_types(residual.dtype, y.dtype)), y, bias, conv.norm_backend)


def input_gradient(conv: Conv, grad_y: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, None, None]:
    if conv.form == "linear":
        return grad_y @ weight, None, None
    samples, _channels, height, width = grad_y.shape
    if conv.form == "up":
        shape = samples, weight.shape[0], height // 2, width // 2
    else:
        stride = 2 if conv.form == "down" else 1
        shape = samples, weight.shape[1], height * stride, width * stride
    grad_x, _, _ = _backward(conv, grad_y, _unread(conv, shape, grad_y), weight, [True, False, False])
    return grad_x, None, None


def weight_gradient(conv: Conv, grad_y: Tensor, x: Tensor, _coefficients: None, weight: Tensor) -> Tensor:
    if x.numel() == 0:  # PyTorch's result then has other strides than it tells the compiler
        return torch.zeros_like(weight)
    if conv.form == "linear":
        rows, x = grad_y.flatten(0, -2).T, x.flatten(0, -2)
        widens = weight.dtype == torch.float32 != x.dtype and x.device.type in WIDE_MATMUL_DEVICES
        if widens and not torch.compiler.is_compiling():
            return torch.mm(rows, x, out_dtype=torch.float32)
        return (rows @ x).to(weight.dtype)
    _, grad, _ = _backward(conv, grad_y, x, _unread(conv, weight.shape, grad_y), [False, True, False])
    # Even the strides of axes of size 1 must be the weight's, or DDP warns and copies.
    is_alike = not torch.compiler.is_compiling() and grad.dtype == weight.dtype and grad.stride() == weight.stride()
    return grad if is_alike else torch.empty_like(weight).copy_(grad)


def _geometry(conv: Conv) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    stride, padding = 2 if conv.form in ("down", "up") else 1, 1 if conv.form == "3x3" else 0
    return [stride] * 2, [padding] * 2, [1, 1], conv.form == "up", [0, 0], 1


def _backward(conv: Conv, grad_y: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    return torch.ops.aten.convolution_backward(grad_y, x, weight, None, *_geometry(conv), wanted)


def _unread(conv: Conv, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Stands in for an operand of which only the shape and format matter. An expanded one would be copied out."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=map_format(conv.channels_last))
