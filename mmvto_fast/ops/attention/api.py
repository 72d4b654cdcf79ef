"""The attention ops: their checks, their autograd Function and the private ops that launch a backend."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from mmvto_fast.ops.attention import cpu, cuda, flash_attn, sdpa, triton
from mmvto_fast.ops.attention.dense import Dense
from mmvto_fast.ops.attention.reference import reference_attention
from mmvto_fast.ops.attention.spans import Absent, counts_as_zeros, scale_or_default
from mmvto_fast.ops.attention.strides import empty_gradients, empty_results
from mmvto_fast.ops.dispatch import Family, distinct, first_derivative_only, private_op
from mmvto_fast.ops.tensors import can_read_values, check_tensor, compute_dtype

# "captured" is a garment call whose selection is on the GPU. Reading it would stall the host, and a graph cannot.
Form = Literal["joined", "concat", "garments", "captured"]

# Our GPU kernels `read_spans` in place, and the selection on the device. The host cuts dense calls for the rest.
ATTENTION: Family[Any] = Family(
    "attention",
    {"triton": triton, "cuda": cuda, "cpu": Dense(cpu), "sdpa": Dense(sdpa), "flash_attn": Dense(flash_attn)},
)
_UNFIT_FOR_CAPTURE = {
    name: "it reads `present` or `slots` on the host, so in a traced or captured graph they must be on the CPU"
    for name, backend in ATTENTION.backends.items()
    if not backend.reads_spans
}


def garment_cross_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    present: Tensor | None = None,
    *,
    absent: Absent = "masked",
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attend to each sample's garments with one softmax over all their keys. Absent garments cost nothing.

    Args:
        q: [B, Lq, H, D], which is also the result's shape.
        k, v: [B, G, Lk, H, D]. An absent garment's are never read, and their gradient is zero.
        present: [B, G] bool, best on the CPU. None means that all are present.
        absent: "masked" leaves absent garments out of the softmax, and a sample with none gives 0. "zeros" acts as if
            their k and v were 0, so they still take a share of it.
        softmax_scale: multiplies the logits; 1 / sqrt(D) by default.
        backend: "auto", "reference", "triton", "cuda", "cpu", "sdpa" or "flash_attn".
    """
    q = _checked_queries(q)
    k, v = _checked_keys(q, k, v, (q.shape[0], "G", "Lk"))
    if present is not None:
        _check_selection("present", present, q, k.shape[1], (torch.bool,))
    return _attend(q, k, v, None, None, present, absent, softmax_scale, backend)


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

    q is [B, Lq, H, D]; k and v are [B, Lk, H, D]; k_cond and v_cond are [B, M, H, D], and M may be 0. `triton` and
    `cuda` read both parts in place. The others need one buffer: `joined_attention` spares them the copy.
    """
    q = _checked_queries(q)
    k, v = _checked_keys(q, k, v, (q.shape[0], "Lk"))
    k_cond, v_cond = _checked_keys(q, k_cond, v_cond, (q.shape[0], "M"), suffix="_cond")
    return _attend(q, k, v, k_cond, v_cond, None, "masked", softmax_scale, backend)


def joined_attention(
    q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None = None, backend: str = "auto"
) -> Tensor:
    """Attention of q [B, Lq, H, D] to k, v [B, Lk, H, D], which already hold any conditioning tokens."""
    q = _checked_queries(q)
    k, v = _checked_keys(q, k, v, (q.shape[0], "Lk"))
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
    # The kernels take a row's maximum before they scale it, which only a positive scale allows.
    if softmax_scale is not None and not (isinstance(softmax_scale, int | float) and 0 < softmax_scale < math.inf):
        raise ValueError(f"softmax_scale must be a positive number or None, got {softmax_scale!r}")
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


def pinned(backend: str, q: Tensor) -> str:
    """As the private ops take it: `sdpa` is followed by its kernels, since `sdpa_kernel` seldom covers both passes."""
    return " ".join([backend, *sdpa.enabled_kernels(q)]) if backend == "sdpa" else backend


def _launcher(pinned_backend: str) -> Any:
    name, *kernels = pinned_backend.split()
    return Dense(sdpa, kernels) if kernels else ATTENTION.backends[name]


def _checked_queries(q: Tensor) -> Tensor:
    """Cast as autocast would for SDPA."""
    check_tensor("q", q, ("B", "Lq", "H", "D"))
    if q.shape[3] == 0:
        raise ValueError(f"q must have a head size of at least 1, got shape {list(q.shape)}")
    return q if (dtype := compute_dtype(q)) == q.dtype else q.to(dtype)


def _checked_keys(
    q: Tensor, k: Tensor, v: Tensor, leading: tuple[int | str, ...], suffix: str = ""
) -> tuple[Tensor, Tensor]:
    (_, _, heads, head_size), device = q.shape, q.device
    check_tensor("k" + suffix, k, (*leading, heads, head_size), device=device)
    check_tensor("v" + suffix, v, k.shape, device=device)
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
    return _launcher(backend).forward((q, k, v, k_cond, v_cond, selection), zeros, scale_or_default(scale, q))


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
    return _launcher(backend).backward(inputs, scale_or_default(scale, q), grad_out, out, lse)
