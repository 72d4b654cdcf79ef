"""Cross-attention straight from the garments' features, which projects their K and V again instead of keeping them."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.attention.api import attention_backward, attention_forward
from mmvto_fast.ops.conv import passes
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.dispatch import first_derivative_only
from mmvto_fast.ops.tokens.api import Heads, heads_backward, split_heads


class AttendToGarments(torch.autograd.Function):
    """`packed_garment_attention(q, rms_norm(k), v, slots, absent="zeros")`, with `k, v = linear(garments)`."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, garments: Tensor, weight: Tensor, slots: Tensor, linear: Conv, tokens: str, attention: str
    ) -> Tensor:
        """`tokens` and `attention` name those families' backends."""
        heads, v = _keys_and_values(q, garments, weight, linear, tokens)
        out, lse = attention_forward(q, heads.k, v, None, None, slots, True, None, attention)
        ctx.save_for_backward(q, garments, weight, slots, out, lse)
        ctx.linear, ctx.tokens, ctx.attention = linear, tokens, attention
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("the fused model")
        (q, garments, weight, slots, out, lse), linear = ctx.saved_tensors, ctx.linear
        _, needs_garments, needs_weight, *_ = ctx.needs_input_grad
        heads, v = _keys_and_values(q, garments, weight, linear, ctx.tokens)
        grad_q, *grads = attention_backward(grad_out, out, lse, q, heads.k, v, None, None, slots, None, ctx.attention)
        grad_garments = grad_weight = None
        if needs_garments or needs_weight:
            grad_kv, _, _ = heads_backward(None, *heads, grads, ctx.tokens)
            del heads, v, grads
            grad_garments = passes.input_gradient(linear, grad_kv.flatten(2), weight) if needs_garments else None
            grad_weight = passes.weight_gradient(linear, grad_kv.flatten(2), garments, weight) if needs_weight else None
        return grad_q, grad_garments, grad_weight, None, None, None, None


def _keys_and_values(q: Tensor, garments: Tensor, weight: Tensor, linear: Conv, backend: str) -> tuple[Heads, Tensor]:
    projection, _, _ = passes.convolve(linear, garments, weight)
    return split_heads(projection.unflatten(2, (2, *q.shape[2:])), None, None, backend)
