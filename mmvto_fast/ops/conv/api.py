"""A conv or linear layer, and a norm with the conv after it. Neither keeps autocast's copy of the weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.conv import passes
from mmvto_fast.ops.conv.passes import Kept, NormThenConv, select_conv
from mmvto_fast.ops.conv.reference import conv_formula
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.dispatch import distinct, first_derivative_only, inputs_of
from mmvto_fast.ops.norm.api import NORM, Norm, NormParameters, checked_parameters, film_group_norm
from mmvto_fast.ops.quantize.api import check_quantize
from mmvto_fast.ops.tensors import check_tensor, compute_dtype, dtype_name, is_channels_last, map_format


def norm_conv(
    x: Tensor,
    num_groups: int,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    quantize: str = "none",
    backend: str = "auto",
) -> Tensor:
    """`conv2d(film_group_norm(x, num_groups, weight, bias, scale, shift), conv_weight, conv_bias, padding="same")`,
    plus `residual`. Of the maps, only x is saved for backward.

    It follows autocast as `conv2d` does, and its result is channels-last if x or `conv_weight` is.

    Args:
        x: [N, C, H, W] in fp32, bf16 or fp16; fastest channels-last.
        conv_weight, conv_bias: [C_out, C, 3, 3] or [C_out, C, 1, 1], and [C_out].
        weight, bias, scale, shift: the norm's, as `film_group_norm` takes them.
        residual: [N, C_out, H, W]. The result has the wider of its dtype and the conv's.
        quantize: "saved" keeps x in 8 bits, which leaves the result as it is and moves the gradients a little. "all"
            also multiplies in INT8, if both channel counts are multiples of 16.
        backend: "auto", "reference", "library", "triton", "cuda" or "cpu". "library" leaves the norm on "auto".
    """
    check_quantize(quantize)
    check_tensor("x", x, ("N", "C", "H", "W"))
    samples, channels, height, width = x.shape
    check_tensor("conv_weight", conv_weight, ("C_out", channels, "k", "k"), device=x.device)
    if tuple(conv_weight.shape[2:]) not in ((3, 3), (1, 1)) or conv_weight.numel() == 0:
        raise ValueError(f"conv_weight must be a 3×3 or 1×1 kernel with channels, got shape {list(conv_weight.shape)}")
    if conv_bias is not None:
        check_tensor("conv_bias", conv_bias, conv_weight.shape[:1], device=x.device)
    if residual is not None:
        check_tensor("residual", residual, (samples, conv_weight.shape[0], height, width), device=x.device)
    form, dtype = "3x3" if conv_weight.shape[2] == 3 else "1x1", compute_dtype(conv_weight)
    if compute_dtype(x) != dtype:
        raise TypeError(f"outside autocast, x must be {dtype_name(dtype)} as conv_weight is, got {dtype_name(x.dtype)}")
    parameters = checked_parameters(x, channels, num_groups, eps, NormParameters(weight, bias, scale, shift))
    conv_backend = select_conv(backend, x, form, (conv_weight.shape[0], channels), dtype, residual)
    norm_backend = NORM.select(backend if backend in NORM.names else "auto", x)
    channels_last = is_channels_last(x) or is_channels_last(conv_weight)
    if "reference" in (conv_backend, norm_backend):
        activated = film_group_norm(x, num_groups, weight, bias, scale, shift, eps=eps, backend=norm_backend)
        y = conv_formula(form, activated, conv_weight, None if conv_bias is None else conv_bias.to(dtype), residual)
    else:
        conv = Conv(form, dtype, conv_backend, norm_backend, channels_last=channels_last or conv_backend != "library")
        conv = passes.quantized(conv, quantize, backend, x, conv_weight)
        x = x.contiguous(memory_format=map_format(conv.channels_last))
        operands = distinct((x, None, *parameters, conv_weight, conv_bias, residual))
        y = NormConv.apply(*operands, Norm(num_groups, eps, norm_backend), conv)
    return y.contiguous(memory_format=map_format(channels_last))


class NormConv(torch.autograd.Function):
    """x's `moments` may be known. They carry no gradient: the norm differentiates as if it had computed them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        moments: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        pre_bias: Tensor | None,
        conv_weight: Tensor,
        conv_bias: Tensor | None,
        residual: Tensor | None,
        norm: Norm,
        conv: Conv,
    ) -> Tensor:
        parameters = NormParameters(weight, bias, scale, shift, pre_bias)
        y, _, kept = NormThenConv(norm, parameters, conv, conv_weight).forward(x, moments, conv_bias, residual)
        passes.save_for_backward(
            ctx, conv, (x, kept.activated), kept.coefficients, kept.prepared, conv_weight, *parameters
        )
        ctx.norm, ctx.conv = norm, conv
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Any, ...]:
        first_derivative_only("norm_conv")
        x, activated, coefficients, prepared, conv_weight, *parameters = passes.saved_tensors(ctx)
        needs, operand = _NormConvInputs(*ctx.needs_input_grad), passes.as_operand(ctx.conv, grad_y)
        grad_x, grads, grad_conv_weight = NormThenConv(
            ctx.norm, NormParameters(*parameters), ctx.conv, conv_weight
        ).backward(
            x,
            Kept(coefficients, activated, prepared),
            operand,
            needs_x=needs.x,
            needs=(needs.weight, needs.bias, needs.scale, needs.shift, needs.pre_bias),
            needs_weight=needs.conv_weight,
        )
        grad_conv_bias = passes.bias_gradient(ctx.conv, operand) if needs.conv_bias else None
        return grad_x, None, *grads, grad_conv_weight, grad_conv_bias, grad_y if needs.residual else None, None, None


_NormConvInputs = inputs_of(NormConv)


class Convolution(torch.autograd.Function):
    """`conv(x) + bias + residual`. For a map it also gives the result's moments where they cost no pass, or None."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, conv: Conv
    ) -> tuple[Tensor, Tensor | None]:
        x = x.to(conv.dtype) if conv.keeps_operands else x
        y, moments, prepared = passes.convolve(conv, x, weight, bias, residual, wants_moments=conv.form != "linear")
        # A plain linear layer reads what attention keeps anyway, or what several layers share.
        passes.save_for_backward(ctx, None if conv.form == "linear" else conv, (x,), weight, prepared)
        ctx.conv = conv
        return y, passes.without_gradient(ctx, moments)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        first_derivative_only("the fused model")
        if grad_y is None:
            return (None,) * 5
        (x, weight, prepared), conv = passes.saved_tensors(ctx), ctx.conv
        needs_x, needs_weight, needs_bias, needs_residual, _ = ctx.needs_input_grad
        operand = passes.as_operand(conv, grad_y)
        grad_x = passes.input_gradient(conv, operand, weight, prepared) if needs_x else None
        if conv.form == "down" and grad_x is not None and grad_x.shape != x.shape:  # an odd row or column was not read
            grad_x = F.pad(grad_x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))
        grad_weight = passes.weight_gradient(conv, operand, x, weight) if needs_weight else None
        grad_bias = passes.bias_gradient(conv, operand) if needs_bias else None
        return grad_x, grad_weight, grad_bias, grad_y if needs_residual else None, None
