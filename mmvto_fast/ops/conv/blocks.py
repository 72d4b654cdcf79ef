"""An encoder's stem and a whole ResBlock, each as one autograd Function that rebuilds what is cheap to rebuild."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.conv import passes
from mmvto_fast.ops.conv.passes import Kept, NormThenConv
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.dispatch import first_derivative_only, inputs_of
from mmvto_fast.ops.norm.api import Norm, NormParameters
from mmvto_fast.ops.torch_internals import release_saved_tensors


class Stem(NamedTuple):
    conv: Conv
    draw: Callable[[Tensor, Tensor | None, torch.dtype], Tensor]  # from image and pose to the conv's input

    def run(self, image: Tensor, pose: Tensor | None, weight: Tensor) -> Tensor:
        return passes.convolve(self.conv, self.draw(image, pose, self.conv.dtype), weight)[0]


class StemConv(torch.autograd.Function):
    """The conv of an image beside its pose's heat maps, with no bias. The backward pass draws them again."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, pose: Tensor | None, weight: Tensor, stem: Stem) -> tuple[Tensor, Any]:
        drawn = stem.draw(image, pose, stem.conv.dtype)
        y, moments, prepared = passes.convolve(stem.conv, drawn, weight, wants_moments=True)
        ctx.save_for_backward(image, pose, weight, prepared, drawn if stem.conv.keeps_operands else None)
        ctx.stem = stem
        return y, passes.without_gradient(ctx, moments)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        first_derivative_only("the fused model")
        if grad_y is None:
            return (None,) * 4
        (image, pose, weight, prepared, drawn), (conv, draw) = ctx.saved_tensors, ctx.stem
        needs_image, _, needs_weight, _ = ctx.needs_input_grad
        grad_y, grad_image, grad_weight = passes.as_operand(conv, grad_y), None, None
        if needs_image:
            grad_image = passes.input_gradient(conv, grad_y, weight, prepared)[:, : image.shape[1]]
        if needs_weight:
            drawn = draw(image, pose, conv.dtype) if drawn is None else drawn
            grad_weight = passes.weight_gradient(conv, grad_y, drawn, weight)
        return grad_image, None, grad_weight, None


class Block(NamedTuple):
    norm1: Norm
    conv1: Conv
    norm2: Norm
    conv2: Conv
    shortcut: Conv | None = None
    stem: Stem | None = None  # x is this stem's result: the backward pass runs the stem again instead of keeping x
    keeps_hidden: bool = True  # or else the backward pass runs the first conv again; it never reruns the second

    def halves(
        self, norm1: NormParameters, conv1_weight: Tensor, norm2: NormParameters, conv2_weight: Tensor
    ) -> tuple[NormThenConv, NormThenConv]:
        first = NormThenConv(self.norm1, norm1, self.conv1, conv1_weight)
        return first, NormThenConv(self.norm2, norm2, self.conv2, conv2_weight)


class ResBlock(torch.autograd.Function):
    """hidden = conv1(silu(norm1(x + x_bias)))
    y      = conv2(silu(norm2(hidden + hidden_bias) * (1 + scale) + shift)) + shortcut(x) + y_bias

    A bias before a norm costs no pass, nor does its gradient. The second result is y's moments, or None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        moments: Tensor | None,
        norm1_weight: Tensor | None,
        norm1_bias: Tensor | None,
        x_bias: Tensor | None,
        conv1_weight: Tensor,
        norm2_weight: Tensor | None,
        norm2_bias: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        hidden_bias: Tensor | None,
        conv2_weight: Tensor,
        shortcut_weight: Any,
        y_bias: Tensor | None,
        image: Tensor | None,
        pose: Tensor | None,
        stem_weight: Tensor | None,
        block: Block,
    ) -> tuple[Tensor, Tensor | None]:
        norm1 = NormParameters(norm1_weight, norm1_bias, pre_bias=x_bias)
        norm2 = NormParameters(norm2_weight, norm2_bias, scale, shift, hidden_bias)
        first, second = block.halves(norm1, conv1_weight, norm2, conv2_weight)
        hidden, hidden_moments, kept1 = first.forward(x, moments, wants_moments=True)
        residual = x if block.shortcut is None else passes.convolve(block.shortcut, x, shortcut_weight)[0]
        y, y_moments, kept2 = second.forward(hidden, hidden_moments, y_bias, residual, wants_moments=True)
        kept_hidden, moments, kept1 = (hidden, None, kept1) if block.keeps_hidden else (None, moments, Kept())
        passes.save_for_backward(
            ctx, block.conv1, (x if block.stem is None else None, kept_hidden, kept1.activated, kept2.activated),
            image, pose, stem_weight, moments, kept1.coefficients, kept1.prepared, kept2.coefficients, kept2.prepared,
            conv1_weight, conv2_weight, shortcut_weight, norm1_weight, norm1_bias, x_bias, *norm2,
        )  # fmt: skip
        ctx.block = block
        return y, passes.without_gradient(ctx, y_moments)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, _: Any) -> tuple[Any, ...]:
        first_derivative_only("the fused model")
        if grad_y is None:
            return tuple(_Inputs())
        (
            x, hidden, activated1, activated2,
            image, pose, stem_weight, moments, coefficients1, prepared1, coefficients2, prepared2,
            conv1_weight, conv2_weight, shortcut_weight, norm1_weight, norm1_bias, x_bias, *norm2,
        ) = passes.saved_tensors(ctx)  # fmt: skip
        release_saved_tensors(ctx)
        block, needs = ctx.block, _Inputs(*ctx.needs_input_grad)
        norm1 = NormParameters(norm1_weight, norm1_bias, pre_bias=x_bias)
        first, second = block.halves(norm1, conv1_weight, NormParameters(*norm2), conv2_weight)
        kept1, operand = Kept(coefficients1, activated1, prepared1), passes.as_operand(block.conv2, grad_y)
        if hidden is None:
            x = block.stem.run(image, pose, stem_weight) if x is None else x
            hidden, _, kept1 = first.forward(x, moments)
        grad_hidden, grads2, grad_conv2 = second.backward(
            hidden,
            Kept(coefficients2, activated2, prepared2),
            operand,
            needs_x=True,
            needs=(needs.norm2_weight, needs.norm2_bias, needs.scale, needs.shift, needs.hidden_bias),
            needs_weight=needs.conv2_weight,
        )
        del hidden, activated2
        x = block.stem.run(image, pose, stem_weight) if x is None else x
        grad_residual, grad_shortcut = grad_y, None
        if block.shortcut is not None and needs.x:
            grad_residual = passes.input_gradient(block.shortcut, operand, shortcut_weight)
        if needs.shortcut_weight:
            grad_shortcut = passes.weight_gradient(block.shortcut, operand, x, shortcut_weight)
        grad_x, grads1, grad_conv1 = first.backward(
            x,
            kept1,
            passes.as_operand(block.conv1, grad_hidden),
            needs_x=needs.x,
            needs=(needs.norm1_weight, needs.norm1_bias, False, False, needs.x_bias),
            needs_weight=needs.conv1_weight,
            grad_residual=grad_residual,  # the norm's backward kernel adds it, which saves two passes
        )
        grads = _Inputs(
            x=grad_x,
            norm1_weight=grads1.weight,
            norm1_bias=grads1.bias,
            x_bias=grads1.pre_bias,
            conv1_weight=grad_conv1,
            norm2_weight=grads2.weight,
            norm2_bias=grads2.bias,
            scale=grads2.scale,
            shift=grads2.shift,
            hidden_bias=grads2.pre_bias,
            conv2_weight=grad_conv2,
            shortcut_weight=grad_shortcut,
            y_bias=passes.bias_gradient(block.conv2, grad_y) if needs.y_bias else None,
        )
        return tuple(grads)


_Inputs = inputs_of(ResBlock)
