"""What a rewritten graph calls. AOTAutograd traces these, with the autograd Functions inside them.

`dtype` is that of the matmul which the model ran, under whatever autocast it ran in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.nn.execution import Execution
from mmvto_fast.ops.attention import kv_concat_attention
from mmvto_fast.ops.conv.api import Convolution, NormConv
from mmvto_fast.ops.conv.passes import quantized, select_conv
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.norm.api import NORM, FiLMGroupNorm, Norm
from mmvto_fast.ops.tensors import map_format
from mmvto_fast.ops.tokens.api import TOKENS, AdaLNLinear, GeluLinear, qk_norm
from mmvto_fast.patching.swapped_norm import in_best_format


def as_rows(x: Any, like: Tensor, channel_axis: int) -> Tensor:
    """fp32 [N or 1, C], from a number or from a tensor that is broadcast to `like`."""
    if not isinstance(x, Tensor):
        return like.new_full((1, like.shape[channel_axis]), x, dtype=torch.float32)
    x = x[(None,) * (like.dim() - x.dim())]
    return x.float().reshape(x.shape[0], x.shape[channel_axis]).expand(-1, like.shape[channel_axis])


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def laid_out(x: Tensor, order: Sequence[int]) -> Tensor:
    """With its axes in memory as the model had them, which a later `view` may need. Our own ops read past this."""
    return x.permute(*order).contiguous().permute(*sorted(range(len(order)), key=order.__getitem__))


def conv_for(
    form: str, x: Tensor, weight: Tensor, dtype: torch.dtype, execution: Execution, residual: Any = None
) -> Conv:
    backend = select_conv(execution.backend_for("conv"), x, form, weight.shape[:2], dtype, residual, insists=False)  # type: ignore[arg-type]
    conv = Conv(form, dtype, "library" if backend == "reference" else backend)
    conv = quantized(conv, execution.quantize, execution.backend, x, weight)
    return conv if form == "linear" else in_best_format(conv, weight, x)


def norm_backend(x: Tensor, execution: Execution) -> str:
    return NORM.select(execution.backend_for("norm"), x)


def group_norm(x: Tensor, parameters: Sequence[Any], groups: int, eps: float, silu: bool, **execution: str) -> Tensor:
    return FiLMGroupNorm.apply(x, *parameters, Norm(groups, eps, norm_backend(x, Execution(**execution)), silu))


def norm_conv(
    x: Tensor,
    parameters: Sequence[Any],
    groups: int,
    eps: float,
    layer: Sequence[Any],
    residual: Tensor | None,
    **execution: str,
) -> Tensor:
    (form, weight, bias, dtype), norm = layer, Norm(groups, eps, norm_backend(x, Execution(**execution)))
    conv = conv_for(form, x, weight, dtype, Execution(**execution), residual)._replace(norm_backend=norm.backend)
    x = x.contiguous(memory_format=map_format(conv.channels_last))
    return NormConv.apply(x, None, *parameters, weight, bias, residual, norm, conv)


def convolution(x: Tensor, layer: Sequence[Any], is_rebuilt: bool, **execution: str) -> Tensor:
    """An input that `is_rebuilt` in the backward pass is not kept, in 8 bits or any other."""
    form, weight, bias, dtype = layer
    conv = conv_for(form, x, weight, dtype, Execution(**execution))
    x = x if form == "linear" else x.contiguous(memory_format=map_format(conv.channels_last))
    return Convolution.apply(x, weight, bias, None, conv._replace(quantizer=None) if is_rebuilt else conv)[0]


def adaln_linear(
    x: Tensor, branch: Any, modulation: Sequence[Any], eps: float, layer: Sequence[Any], **execution: str
) -> tuple[Tensor, Tensor]:
    (form, weight, bias, dtype), chosen = layer, Execution(**execution)
    backend, conv = TOKENS.select(chosen.backend_for("tokens"), x), conv_for(form, x, weight, dtype, chosen)
    return AdaLNLinear.apply(x, branch, *modulation, None, weight, bias, conv, backend, eps)


def gelu_linear(x: Tensor, layer: Sequence[Any], **execution: str) -> Tensor:
    (form, weight, bias, dtype), chosen = layer, Execution(**execution)
    conv = conv_for(form, x, weight, dtype, chosen)
    return GeluLinear.apply(x, weight, bias, conv, TOKENS.select(chosen.backend_for("tokens"), x))


def head_norm(x: Tensor, weight: Tensor | None, eps: float, **execution: str) -> Tensor:
    """Each row is normalised alone, so heads and tokens may come in either order."""
    swaps = x.dim_order()[1] == 2
    y = qk_norm(x.transpose(1, 2) if swaps else x, eps=eps, backend=Execution(**execution).backend_for("tokens"))
    y = y.transpose(1, 2) if swaps else y
    return y if weight is None else y * weight


def concat_attention(
    q: Tensor,
    ks: Sequence[Tensor],
    vs: Sequence[Tensor],
    heads_first: bool,
    scale: Any,
    dtype: torch.dtype,
    **execution: str,
) -> Tensor:
    """q is [B, H, L, D]. Unless they are `heads_first` too, the parts are [B, L, H, D] or [B, L, H · D]."""
    size = q.shape[3]
    k, k_cond, v, v_cond = (
        (x.transpose(1, 2) if heads_first else x if x.dim() == 4 else x.unflatten(2, (-1, size))).to(dtype)
        for x in (*ks, *vs)
    )
    backend = Execution(**execution).attention_for(q := q.transpose(1, 2).to(dtype))
    return kv_concat_attention(q, k, v, k_cond, v_cond, softmax_scale=scale, backend=backend).transpose(1, 2)
