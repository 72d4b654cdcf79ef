"""Stand-ins for the GPU libraries, so that the code which calls them can be judged by its numbers on any machine.

PyTorch's take their arguments, shapes and strides from the installed schemas and meta functions. FlashAttention's have
the signatures of flash-attn 2.8.3, of its `hopper` folder, and of flash-attn-4 4.0.0b43. Each asserts what its library
assumes without checking.
"""

import torch
from torch.utils._pytree import tree_map_only

from mmvto_fast.ops.torch_internals import sdpa


def dense_forward(q, k, v, scale):
    """[B, L, H, D] tensors, as in FlashAttention."""
    for x in (q, k, v):
        assert x.numel() > 0
        assert x.stride(-1) == 1
        assert x.data_ptr() % 16 == 0
    logits = scale * torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float())
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v.float()).to(q.dtype), logits.logsumexp(-1)


def dense_backward(grad_out, q, k, v, out, lse, scale):
    """Trusts `out` and `lse` as every flash kernel does, instead of computing them again."""
    assert lse.dtype == torch.float32
    assert grad_out.stride(-1) == out.stride(-1) == 1
    dtype = q.dtype
    grad_out, q, k, v, out = (x.float().transpose(1, 2) for x in (grad_out, q, k, v, out))
    p = (scale * q @ k.mT - lse.unsqueeze(-1)).exp()
    ds = scale * p * (grad_out @ v.mT - (grad_out * out).sum(-1, keepdim=True))
    return [grad.transpose(1, 2).to(dtype) for grad in (ds @ k, ds.mT @ q, p.mT @ grad_out)]


def _meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


class Aten:
    """Takes the place of `torch_internals.sdpa`."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._call(getattr(sdpa, name).overloadpacket.__name__, args, kwargs)

    def _call(self, name, args, kwargs):
        op = getattr(torch.ops.aten, name).default
        meta_args = tree_map_only(torch.Tensor, _meta, args)
        results = list(op(*meta_args, **kwargs))
        named = dict(zip((argument.name.rstrip("_") for argument in op._schema.arguments), args, strict=False)) | kwargs
        assert not named.get("dropout_p")
        assert not named.get("is_causal")
        assert named.get("attn_bias") is None
        assert named.get("compute_log_sumexp", True)
        q, k, v = (named[key].transpose(1, 2) for key in ("query", "key", "value"))
        if name.endswith("backward"):
            self._check_saved(name.removesuffix("_backward"), named)
            lse = named["logsumexp"].flatten(2)[:, :, : q.shape[1]]
            grad_out, out = (named[key].transpose(1, 2) for key in ("grad_out", "out"))
            values = [x.transpose(1, 2) for x in dense_backward(grad_out, q, k, v, out, lse, named["scale"])]
        else:
            out, lse = dense_forward(q, k, v, named["scale"])
            lse = torch.nn.functional.pad(lse, (0, results[1].shape[2] - q.shape[1]), value=torch.nan)
            values = [out.transpose(1, 2), lse.reshape(results[1].shape)]
        for index, value in enumerate(values):
            results[index] = torch.empty_like(results[index], device=q.device).copy_(value)
        return results

    def _check_saved(self, forward_name, named):
        """The backward pass must get what autograd would give it: the forward pass's own shapes and strides."""
        inputs = [_meta(named[key]) for key in ("query", "key", "value")]
        options = () if "flash" in forward_name else (None, True)
        out, lse, *_ = getattr(torch.ops.aten, forward_name)(*inputs, *options)
        assert named["logsumexp"].shape == lse.shape
        assert named["logsumexp"].is_contiguous()
        assert named.get("max_q", inputs[0].shape[2]) == inputs[0].shape[2]
        assert named.get("max_k", inputs[1].shape[2]) == inputs[1].shape[2]
        if "flash" not in forward_name:  # which makes both contiguous itself
            assert _significant_strides(named["out"]) == _significant_strides(out)
        if "cudnn" in forward_name:
            assert _significant_strides(named["grad_out"]) == _significant_strides(out)


def _fill(targets, grads):
    for target, grad in zip(targets, grads, strict=True):
        assert target.stride(-1) == 1
        target.copy_(grad)


class FlashAttention2:
    @staticmethod
    def _flash_attn_forward(
        q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
        return_softmax,
    ):  # fmt: skip
        assert not any((dropout_p, causal, softcap, alibi_slopes, return_softmax))
        assert window_size_left == window_size_right == -1
        return *dense_forward(q, k, v, softmax_scale), None, None

    @staticmethod
    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
    ):  # fmt: skip
        assert softmax_lse.is_contiguous()
        _fill((dq, dk, dv), dense_backward(dout, q, k, v, out, softmax_lse, softmax_scale))


class FlashAttention3:
    @staticmethod
    def _flash_attn_forward(
        q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k,
        max_seqlen_q, max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary,
        q_descale, k_descale, v_descale, softmax_scale, causal,
    ):  # fmt: skip
        assert causal is False
        return *dense_forward(q, k, v, softmax_scale), None, None

    @staticmethod
    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k,
        dq, dk, dv, softmax_scale, causal, *, deterministic=False,
    ):  # fmt: skip
        assert softmax_lse.is_contiguous()
        _fill((dq, dk, dv), dense_backward(dout, q, k, v, out, softmax_lse, softmax_scale))


class FlashAttention4:
    @staticmethod
    def _flash_attn_fwd(q, k, v, *, softmax_scale=None, return_lse=False):
        out, lse = dense_forward(q, k, v, softmax_scale)
        return out, lse if return_lse else None, None, None, None

    @staticmethod
    def _flash_attn_bwd(q, k, v, out, dout, lse, softmax_scale=None, *, deterministic=False):
        return tuple(dense_backward(dout, q, k, v, out, lse, softmax_scale))


FLASH_ATTENTION = {2: FlashAttention2, 3: FlashAttention3, 4: FlashAttention4}
