"""The `library` backend: cuDNN and cuBLAS on a GPU and oneDNN on a CPU, through PyTorch. It has no epilogues."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.conv.settings import Conv, conv_flops
from mmvto_fast.ops.dispatch import private_op
from mmvto_fast.ops.norm.api import add_with_moments
from mmvto_fast.ops.tensors import conv_result_shape, map_format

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
    y = library_conv(x, weight, own_bias, conv.form, conv.channels_last)
    if residual is None:
        return y, None
    return add_with_moments(residual.to(torch.promote_types(residual.dtype, y.dtype)), y, bias, conv.norm_backend)


def input_gradient(conv: Conv, grad_y: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, None, None]:
    if conv.form == "linear":
        return grad_y @ weight, None, None
    unread = _new(conv_result_shape(conv.form, grad_y, weight, backward=True), grad_y, conv.channels_last)
    return library_conv_backward(grad_y, unread, weight, False, conv.form, conv.channels_last), None, None


def weight_gradient(
    conv: Conv, grad_y: Tensor, x: Tensor, _coefficients: None, weight: Tensor, held: Tensor | None
) -> Tensor | None:
    """None if it has added it to the gradient that is `held`, which a matmul that writes fp32 can."""
    if conv.form == "linear":
        rows, x = grad_y.flatten(0, -2).T, x.flatten(0, -2)
        widens = weight.dtype == torch.float32 != x.dtype and x.device.type in WIDE_MATMUL_DEVICES
        if not widens or torch.compiler.is_compiling():
            return (rows @ x).to(weight.dtype)
        if x.numel() == 0:
            return torch.zeros_like(weight) if held is None else None
        if held is None:
            return torch.mm(rows, x, out_dtype=torch.float32)
        torch.addmm(held, rows, x, out_dtype=torch.float32, out=held)
        return None
    grad = library_conv_backward(
        grad_y, x, _new(weight.shape, grad_y, conv.channels_last), True, conv.form, conv.channels_last
    )
    if held is not None:
        held.add_(grad)
        return None
    # Even the strides of axes of size 1 must be the weight's, or DDP warns and copies.
    is_alike = not torch.compiler.is_compiling() and grad.dtype == weight.dtype and grad.stride() == weight.stride()
    return grad if is_alike else torch.empty_like(weight).copy_(grad)


# Private ops, because Inductor would compile a conv anew for each batch size, and cannot take one that depends on data.


def _new(shape: Sequence[int], like: Tensor, channels_last: bool) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=map_format(channels_last))


def _as_declared(result: Tensor, channels_last: bool) -> Tensor:
    """With the very strides of `_new`, those of axes of size 1 too."""
    result = result.contiguous(memory_format=map_format(channels_last))
    _, channels, height, width = (max(1, size) for size in result.shape)
    strides = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return result.as_strided(result.shape, (channels * height * width, *strides))


@private_op(
    fake=lambda x, weight, bias, form, channels_last: _new(conv_result_shape(form, x, weight), x, channels_last),
    flops=lambda call: conv_flops(call.x, call.out_val, call.weight, call.form),
)
def library_conv(x: Tensor, weight: Tensor, bias: Tensor | None, form: str, channels_last: bool) -> Tensor:
    return _as_declared(torch.convolution(x, weight, bias, *_geometry(form)), channels_last)


@private_op(
    fake=lambda grad_y, x, weight, of_weight, form, channels_last: _new(
        (weight if of_weight else x).shape, x, channels_last
    ),
    flops=lambda call: conv_flops(call.x, call.grad_y, call.weight, call.form),
)
def library_conv_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, of_weight: bool, form: str, channels_last: bool
) -> Tensor:
    """The gradient of x, or else `of_weight`. That operand is not read, but an expanded one would be copied out."""
    grads = torch.ops.aten.convolution_backward(
        grad_y, x, weight, None, *_geometry(form), [not of_weight, of_weight, False]
    )
    return _as_declared(grads[of_weight], channels_last)


def _geometry(form: str) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
    stride, padding = 2 if form in ("down", "up") else 1, 1 if form == "3x3" else 0
    return [stride] * 2, [padding] * 2, [1, 1], form == "up", [0, 0], 1
