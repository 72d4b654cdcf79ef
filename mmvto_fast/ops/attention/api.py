"""The attention ops: their checks, their autograd Function and the private ops that launch a backend."""

import math
from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from mmvto_fast.ops.attention import ragged, sdpa
from mmvto_fast.ops.attention.backends import ATTENTION, launcher, pinned
from mmvto_fast.ops.attention.reference import reference_attention
from mmvto_fast.ops.attention.spans import Absent, counts_as_zeros, scale_or_default
from mmvto_fast.ops.attention.strides import empty_gradients, empty_results
from mmvto_fast.ops.dispatch import distinct, first_derivative_only, private_op
from mmvto_fast.ops.tensors import can_read_values, check_tensor, compute_dtype

# "captured" is a garment call whose selection is on the GPU. Reading it would stall the host, and a graph cannot.
Form = Literal["joined", "concat", "garments", "captured"]

_UNFIT_FOR_CAPTURE = {
    name: "it reads `present` or `slots` on the host, so in a traced or captured graph they must be on the CPU"
    for name, backend in ATTENTION.backends.items()
    if not backend.reads_spans
}


def garment_cross_attention(
    q: Tensor,
    k: Tensor | Sequence[Tensor],
    v: Tensor | Sequence[Tensor],
    present: Tensor | None = None,
    *,
    key_mask: Tensor | Sequence[Tensor | None] | None = None,
    return_lse: bool = False,
    absent: Absent = "masked",
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Any:
    """Attend to each sample's garments with one softmax over all their keys. Absent garments cost nothing.

    Args:
        q: [B, Lq, H, D], which is also the result's shape.
        k, v: [B, G, Lk, H_kv, D], or a list with one [B, L_g, H_kv, D] for each garment. H_kv divides H, and a batch
            of 1 is shared by all samples. An absent garment's are never read, and their gradient is zero.
        present: [B, G] bool, best on the CPU. None means that all are present.
        key_mask: bool, True for a key that counts, and best on the CPU: [B, G, Lk], or a list with a [B, L_g] or None
            for each garment. The other keys cost nothing either.
        return_lse: also return each row's log-sum-exp, fp32 [B, H, Lq], through which gradients flow too.
        absent: "masked" leaves absent garments out of the softmax, and a sample with none gives 0. "zeros" acts as if
            their k and v were 0, so they still take a share of it.
        softmax_scale: multiplies the logits; 1 / sqrt(D) by default.
        backend: "auto", "reference", "triton", "cuda", "cpu", "sdpa" or "flash_attn".
    """
    q = _checked_queries(q)
    if not isinstance(k, list | tuple):
        k, v = _checked_keys(q, k, v, ("B", "G", "Lk"))
        if key_mask is None and not return_lse:
            if present is not None:
                _check_selection("present", present, q, k.shape[1], (torch.bool,))
            return _attend(q, *_for_each_sample(q, k, v), None, None, present, absent, softmax_scale, backend)
        if key_mask is not None:
            check_tensor("key_mask", key_mask, ("B", *k.shape[1:3]), (torch.bool,))
            key_mask = cast(Tensor, key_mask).unbind(1)
        k, v = k.unbind(1), v.unbind(1)
    ks, vs, masks = _checked_garments(q, k, v, key_mask)
    if present is not None:
        _check_selection("present", present, q, len(ks), (torch.bool,))
    _check_scale(softmax_scale)
    mask, zero_keys = ragged.joined_mask(q, ks, masks, present, counts_as_zeros(absent))
    backend = select_attention(q, backend, "garments")
    grouped = _grouped(q, ks[0])
    if backend == "reference":
        out, lse = ragged.ragged_formula(grouped, ks, vs, mask, zero_keys, softmax_scale)
    else:
        operands = distinct((grouped, *ks, *vs))
        out, lse = ragged.RaggedAttention.apply(
            mask, zero_keys, softmax_scale, pinned(backend, q), return_lse, *operands
        )
    out, lse = _ungrouped(out, q), lse.unflatten(2, (q.shape[2] // lse.shape[1], q.shape[1])).flatten(1, 2)
    return (out, lse) if return_lse else out


def packed_garment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    absent: Absent = "masked",
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`garment_cross_attention` over a pool that holds present garments only, each once however many samples wear it.

    Args:
        k, v: [P, Lk, H, D]; P may be 0. A garment's gradient is the sum over the slots that name it.
        slots: [B, G] int64 or int32, best on the CPU: an index into the pool, or -1 for an absent garment.
    """
    q = _checked_queries(q)
    k, v = _checked_keys(q, k, v, ("P", "Lk"))
    _check_selection("slots", slots, q, "G", (torch.int64, torch.int32))
    return _attend(q, k, v, None, None, slots, absent, softmax_scale, backend)


def kv_concat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cond: Tensor,
    v_cond: Tensor,
    *,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`attention(q, cat([k, k_cond], 1), cat([v, v_cond], 1))`.

    q is [B, Lq, H, D]; k and v are [B, Lk, H_kv, D]; k_cond and v_cond are [B, M, H_kv, D], and M may be 0. H_kv
    divides H, and either pair may have a batch of 1, which all samples share. `triton` and `cuda` read both parts in
    place. The others need one buffer: `joined_attention` spares them the copy.
    """
    q = _checked_queries(q)
    k, v = _for_each_sample(q, *_checked_keys(q, k, v, ("B", "Lk")))
    k_cond, v_cond = _for_each_sample(q, *_checked_keys(q, k_cond, v_cond, ("B", "M"), "_cond", k.shape[2]))
    return _attend(q, k, v, k_cond, v_cond, None, "masked", softmax_scale, backend)


def joined_attention(
    q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None, backend: str = "auto"
) -> Tensor:
    """Attention of q [B, Lq, H, D] to k, v [B or 1, Lk, H_kv, D], which already hold any conditioning tokens."""
    q = _checked_queries(q)
    k, v = _for_each_sample(q, *_checked_keys(q, k, v, ("B", "Lk")))
    return _attend(q, k, v, None, None, None, "masked", softmax_scale, backend)


def attention_backend(q: Tensor, backend: str = "auto", *, form: Form = "garments") -> str:
    """The backend that would serve these queries, under the autocast state in force. Raises as the op would."""
    return select_attention(_checked_queries(q), backend, form)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cond: Tensor | None,
    v_cond: Tensor | None,
    selection: Tensor | None,
    absent: str,
    softmax_scale: float | None,
    backend: str,
) -> Tensor:
    zeros = counts_as_zeros(absent)
    _check_scale(softmax_scale)
    if k.shape[-2] != q.shape[2]:
        return _ungrouped(_attend(_grouped(q, k), k, v, k_cond, v_cond, selection, absent, softmax_scale, backend), q)
    span = k.shape[-3] + (0 if k_cond is None else k_cond.shape[1])
    spans = selection.shape[1] if selection is not None else k.shape[1] if k.dim() == 5 else 1
    backend = select_attention(q, backend, _form(k, k_cond, selection), sdpa.misfit(q, span, spans, (k, v)))
    if backend == "reference" or not ATTENTION.backends[backend].reads_spans:
        if k_cond is not None and v_cond is not None:
            k, v, k_cond, v_cond = torch.cat([k, k_cond], 1), torch.cat([v, v_cond], 1), None, None
        if backend == "reference":
            return reference_attention(q, k, v, selection, zeros, softmax_scale)
        if selection is not None and selection.is_cuda:
            selection = selection.cpu()  # one sync serves both passes
    return SpanAttention.apply(
        *distinct((q, k, v, k_cond, v_cond)), selection, zeros, softmax_scale, pinned(backend, q)
    )


def _check_scale(softmax_scale: object) -> None:
    # The kernels take a row's maximum before they scale it, which only a positive scale allows.
    if softmax_scale is not None and not (isinstance(softmax_scale, int | float) and 0 < softmax_scale < math.inf):
        raise ValueError(f"softmax_scale must be a positive number or None, got {softmax_scale!r}")


def _grouped(q: Tensor, k: Tensor) -> Tensor:
    """The query heads that share a key head become more queries of one head, so K and V are not repeated."""
    heads = k.shape[-2]
    return (
        q if heads == q.shape[2] else q.unflatten(2, (heads, q.shape[2] // heads)).permute(0, 3, 1, 2, 4).flatten(1, 2)
    )


def _ungrouped(out: Tensor, q: Tensor) -> Tensor:
    group = q.shape[2] // out.shape[2] if out.shape[2] != q.shape[2] else 1
    return out if group == 1 else out.unflatten(1, (group, q.shape[1])).permute(0, 2, 3, 1, 4).flatten(2, 3)


def _for_each_sample(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return (
        (k, v) if k.shape[0] == q.shape[0] else (k.expand(q.shape[0], *k.shape[1:]), v.expand(q.shape[0], *k.shape[1:]))
    )


def _form(k: Tensor, k_cond: Tensor | None, selection: Tensor | None) -> Form:
    if selection is None:
        return "concat" if k_cond is not None else "joined" if k.dim() == 4 else "garments"
    return garment_form(selection)


def garment_form(selection: Tensor) -> Form:
    return "garments" if selection.is_cpu else "captured"


def select_attention(q: Tensor, requested: str, form: Form, sdpa_misfit: str | None = None) -> str:
    unfit = {"sdpa": sdpa_misfit} if sdpa_misfit else {}
    if form == "captured" and (
        torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        unfit = _UNFIT_FOR_CAPTURE
    return ATTENTION.select(requested, q, form, unfit=unfit)


def _checked_queries(q: Tensor) -> Tensor:
    """Cast as autocast would for SDPA."""
    check_tensor("q", q, ("B", "Lq", "H", "D"))
    if q.shape[3] == 0:
        raise ValueError(f"q must have a head size of at least 1, got shape {list(q.shape)}")
    return q if (dtype := compute_dtype(q)) == q.dtype else q.to(dtype)


def _checked_garments(q: Tensor, k: Any, v: Any, key_mask: Any) -> tuple[list[Tensor], list[Tensor], list[Any]]:
    masks = [None] * len(k) if key_mask is None else key_mask
    if not (k and all(isinstance(each, list | tuple) and len(each) == len(k) for each in (v, masks))):
        raise ValueError(
            "k, v and any key_mask must be all stacked or all lists, with an entry for each of 1 or more garments"
        )
    ks: list[Tensor] = []
    vs: list[Tensor] = []
    for index, (keys, values, mask) in enumerate(zip(k, v, masks, strict=True)):
        keys, values = _checked_keys(q, keys, values, ("B", "L"), f"[{index}]", ks[0].shape[2] if ks else "H")
        if mask is not None:
            check_tensor(f"key_mask[{index}]", mask, ("B", keys.shape[1]), (torch.bool,))
            _check_batch(f"key_mask[{index}]", mask, q)
        ks.append(keys)
        vs.append(values)
    return ks, vs, list(masks)


def _check_batch(name: str, x: Tensor, q: Tensor) -> None:
    if x.shape[0] != q.shape[0] and x.shape[0] != 1:
        raise ValueError(f"{name} must have a batch of {q.shape[0]} as q does, or of 1, got shape {list(x.shape)}")


def _checked_keys(
    q: Tensor, k: Any, v: Any, leading: tuple[str, ...], suffix: str = "", heads: int | str = "H"
) -> tuple[Tensor, Tensor]:
    check_tensor("k" + suffix, k, (*leading, heads, q.shape[3]), device=q.device)
    if leading[0] == "B":
        _check_batch("k" + suffix, k, q)
    if k.shape[-2] != q.shape[2] and (k.shape[-2] == 0 or q.shape[2] % k.shape[-2]):
        raise ValueError(
            f"k{suffix} must have a number of heads that divides q's {q.shape[2]}, got shape {list(k.shape)}"
        )
    check_tensor("v" + suffix, v, k.shape, device=q.device)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        k, v = k.to(compute_dtype(k)), v.to(compute_dtype(v))
        check_tensor("k" + suffix, k, dtypes=(q.dtype,))
        check_tensor("v" + suffix, v, dtypes=(q.dtype,))
    return k, v


def _check_selection(
    name: str, selection: Tensor, q: Tensor, garments: int | str, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_tensor(name, selection, (q.shape[0], garments), dtypes)
    if not selection.is_cpu and selection.device != q.device:
        raise ValueError(f"{name} must be on the CPU or on {q.device}, got {selection.device}")


class SpanAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cond: Tensor | None,
        v_cond: Tensor | None,
        selection: Tensor | None,
        zeros: bool,
        scale: float | None,
        backend: str,
    ) -> Tensor:
        out, lse = attention_forward(q, k, v, k_cond, v_cond, selection, zeros, scale, backend)
        ctx.save_for_backward(out, lse, q, k, v, k_cond, v_cond, selection)
        ctx.scale, ctx.backend = scale, backend
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("fused attention")
        out, lse, q, k, v, k_cond, v_cond, selection = ctx.saved_tensors
        grads = attention_backward(grad_out, out, lse, q, k, v, k_cond, v_cond, selection, ctx.scale, ctx.backend)
        return *grads, *[None] * (9 - len(grads))


def _multiplies(call: Any) -> int:
    """In one matmul of the queries with their keys. Absent garments do not count, where the host can see which."""
    q, k, selection = call.q, call.k, call.selection
    if selection is not None and can_read_values(selection):
        spans = int((selection if selection.dtype == torch.bool else selection >= 0).sum())
    else:
        spans = math.prod(k.shape[:-3])  # a pool's garments are then taken to be worn once each
    keys = spans * k.shape[-3] + (0 if call.k_cond is None else math.prod(call.k_cond.shape[:2]))
    return math.prod(q.shape[1:]) * keys


def _empty_gradients(grad_out: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    return empty_gradients(inputs)


@private_op(fake=lambda q, *_: empty_results(q), flops=lambda call: 2 * 2 * _multiplies(call))
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cond: Tensor | None,
    v_cond: Tensor | None,
    selection: Tensor | None,
    zeros: bool,
    scale: float | None,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The result and its log-sum-exp."""
    if q.numel() == 0:
        return empty_results(q)
    return launcher(backend).forward((q, k, v, k_cond, v_cond, selection), zeros, scale_or_default(scale, q))


# Five matmuls: a flash backward pass computes the scores again.
@private_op(fake=_empty_gradients, flops=lambda call: 5 * 2 * _multiplies(call))
def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cond: Tensor | None,
    v_cond: Tensor | None,
    selection: Tensor | None,
    scale: float | None,
    backend: str,
) -> list[Tensor]:
    """The gradients of q, k and v, then of k_cond and v_cond if they are given."""
    if q.numel() == 0:
        return [grad.zero_() for grad in _empty_gradients(grad_out, out, lse, q, k, v, k_cond, v_cond)]
    inputs = q, k, v, k_cond, v_cond, selection
    return launcher(backend).backward(inputs, scale_or_default(scale, q), grad_out, out, lse)
