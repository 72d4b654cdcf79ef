"""An attention processor for diffusers' `Attention`. diffusers is not imported."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.attention import garment_cross_attention, joined_attention, kv_concat_attention

_MASKED_BIAS = -1000  # diffusers masks with −10,000, and exp(−1,000) is already 0


class ReferenceAttnProcessor:
    """Joins a garment's tokens to the keys and values of self-attention, as IDM-VTON does.

    That model concatenates them to the layer's input and drops their outputs. Here they ask no queries, and a batch of
    1 is shared. Pass them as `cross_attention_kwargs={"reference_tokens": ...}`: a [B or 1, M, C] tensor, or a mapping
    in which each processor looks up its `name`. Cross-attention, and a layer with no entry, run as usual.

    An `attention_mask` covers the layer's own keys, or those and then the reference's. One that only drops keys runs on
    our op, which skips them; any other bias runs on PyTorch's SDPA.
    """

    def __init__(self, name: str | None = None, *, backend: str = "auto") -> None:
        self.name, self.backend = name, backend

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        temb: Tensor | None = None,
        reference_tokens: Tensor | Mapping[Any, Tensor] | None = None,
    ) -> Tensor:
        if getattr(attn, "added_kv_proj_dim", None) is not None:
            raise ValueError("ReferenceAttnProcessor does not support joint attention, which has added_kv_proj_dim")
        x = hidden_states if attn.spatial_norm is None else attn.spatial_norm(hidden_states, temb)
        x = x.flatten(2).transpose(1, 2) if x.dim() == 4 else x
        x = x if attn.group_norm is None else attn.group_norm(x.transpose(1, 2)).transpose(1, 2)
        if encoder_hidden_states is None:
            reference = reference_tokens.get(self.name) if isinstance(reference_tokens, Mapping) else reference_tokens
            sources = [x] if reference is None else [x, reference]
        else:
            sources = [
                attn.norm_encoder_hidden_states(encoder_hidden_states) if attn.norm_cross else encoder_hidden_states
            ]

        q = attn.to_q(x).unflatten(2, (attn.heads, -1))
        ks, vs = (
            [layer(source).unflatten(2, (-1, q.shape[3])) for source in sources] for layer in (attn.to_k, attn.to_v)
        )
        q, ks = _normalized(attn.norm_q, q), [_normalized(attn.norm_k, k) for k in ks]
        y = attn.to_out[1](attn.to_out[0](self._attend(q, ks, vs, attention_mask, attn.scale).flatten(2)))
        y = y.transpose(1, 2).reshape(hidden_states.shape) if hidden_states.dim() == 4 else y
        return (y + hidden_states if attn.residual_connection else y) / attn.rescale_output_factor

    def _attend(self, q: Tensor, ks: list[Tensor], vs: list[Tensor], mask: Tensor | None, scale: float) -> Tensor:
        options: Any = {"softmax_scale": scale, "backend": self.backend}
        if mask is None and len(ks) == 1:
            return joined_attention(q, ks[0], vs[0], **options)
        if mask is None:
            return kv_concat_attention(q, ks[0], vs[0], ks[1], vs[1], **options)
        lengths = [k.shape[1] for k in ks]
        if mask.shape[-1] != lengths[0] and mask.shape[-1] != sum(lengths):
            raise ValueError(
                f"attention_mask must cover {lengths[0]} or {sum(lengths)} keys, got shape {list(mask.shape)}"
            )
        mask = F.pad(mask, (0, sum(lengths) - mask.shape[-1]), value=mask.dtype == torch.bool)
        if (kept := _kept_keys(mask)) is not None:
            return garment_cross_attention(q, ks, vs, key_mask=kept.split(lengths, 1), **options)
        k, v = (torch.cat([x.expand(len(q), -1, -1, -1) for x in xs], 1).transpose(1, 2) for xs in (ks, vs))
        mask = mask.reshape(len(mask), *[1] * (4 - mask.dim()), *mask.shape[1:])
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, scale=scale, enable_gqa=True).transpose(
            1, 2
        )


def _normalized(norm: Any, heads: Tensor) -> Tensor:
    """diffusers' norms take the heads before the tokens."""
    return heads if norm is None else norm(heads.transpose(1, 2)).transpose(1, 2)


def _kept_keys(mask: Tensor) -> Tensor | None:
    """[B, keys] bool, if that is all that the mask says."""
    if mask.numel() != len(mask) * mask.shape[-1] or mask.requires_grad:
        return None
    mask = mask.reshape(len(mask), -1)
    if mask.dtype == torch.bool:
        return mask
    if torch.compiler.is_compiling():
        return None
    kept = (mask := mask.cpu()) == 0
    return kept if (kept | (mask <= _MASKED_BIAS)).all() and kept.any(1).all() else None
