"""Attention to garments of any lengths, under a key mask, with a log-sum-exp that has a gradient. On any backend.

Each pass packs the keys that count, for each run of samples that have the same mask, and makes one dense call. So a
masked key costs nothing wherever it lies, and the packed copy is never saved. The host reads the mask.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.attention.backends import launcher
from mmvto_fast.ops.attention.dense import add_zero_keys
from mmvto_fast.ops.attention.spans import scale_or_default
from mmvto_fast.ops.attention.strides import empty_as, empty_results
from mmvto_fast.ops.dispatch import first_derivative_only, private_op
from mmvto_fast.ops.tensors import can_read_values


def joined_mask(
    q: Tensor, ks: Sequence[Tensor], masks: Sequence[Tensor | None], present: Tensor | None, zeros: bool
) -> tuple[Tensor, Tensor]:
    """On the CPU: [B, all keys], True for those that are read, and [B], how many more count as keys and values of 0."""
    given = [x for x in (*masks, present) if x is not None]
    if (
        q.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
        and any(x.is_cuda for x in given)
    ):
        raise ValueError("the host reads `key_mask` and `present` here, so in a captured graph they must be on the CPU")
    parts = [
        (torch.ones(1, k.shape[1], dtype=torch.bool, device="cpu") if mask is None else mask.cpu()).expand(len(q), -1)
        for k, mask in zip(ks, masks, strict=True)
    ]
    counted = mask = torch.cat(parts, 1)
    if present is not None:
        mask = torch.cat([part & worn[:, None] for part, worn in zip(parts, present.cpu().unbind(1), strict=True)], 1)
    return mask, (counted & ~mask).sum(1) * zeros


def ragged_formula(
    q: Tensor, ks: Sequence[Tensor], vs: Sequence[Tensor], mask: Tensor, zero_keys: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    """In plain PyTorch. Takes fp64 too."""
    mask, zero_keys = mask.to(q.device), zero_keys.to(q.device)
    k, v = (
        torch.cat([x.expand(len(q), -1, -1, -1) for x in xs], 1).where(mask[:, :, None, None], 0) for xs in (ks, vs)
    )
    logits = torch.einsum("bqhd,bkhd->bhqk", q * scale_or_default(scale, q), k)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).masked_fill(~mask[:, None, None], -torch.inf)
    # One more key stands for those of 0. A sample with no key at all gets one too, so that its softmax is finite.
    is_empty = ~mask.any(1) & (zero_keys == 0)
    extra = (zero_keys + is_empty).to(logits.dtype).log()[:, None, None, None].expand(*logits.shape[:3], 1)
    logits = torch.cat([logits, extra], 3)
    out = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3)[..., :-1].to(v.dtype), v)
    return out, logits.logsumexp(3).masked_fill(is_empty[:, None, None], -torch.inf)


class RaggedAttention(torch.autograd.Function):
    """`garments` are every garment's k, then every v. The log-sum-exp has a gradient only if it `returns_lse`."""

    @staticmethod
    def forward(
        ctx: Any,
        mask: Tensor,
        zero_keys: Tensor,
        scale: float | None,
        backend: str,
        returns_lse: bool,
        q: Tensor,
        *garments: Tensor,
    ) -> tuple[Tensor, Tensor]:
        out, lse = ragged_attention_forward(q, list(garments), mask, zero_keys, scale, backend)
        ctx.save_for_backward(out, lse, mask, q, *garments)
        ctx.set_materialize_grads(False)
        ctx.scale, ctx.backend, ctx.returns_lse = scale, backend, returns_lse
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        first_derivative_only("fused attention")
        out, lse, mask, q, *garments = ctx.saved_tensors
        grad_lse = grad_lse if ctx.returns_lse else None  # torch.compile would pass zeros
        grads = ragged_attention_backward(grad_out, grad_lse, out, lse, q, garments, mask, ctx.scale, ctx.backend)
        return *[None] * 5, *grads


class _Run(NamedTuple):
    samples: slice
    keys: dict[int, Any]  # by garment, a slice or an index, for those with a key that counts

    def packed(self, garments: Sequence[Tensor], count: int) -> Tensor:
        parts = [self.part(garments[g])[:, keys].expand(count, -1, -1, -1) for g, keys in self.keys.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def part(self, x: Tensor) -> Tensor:
        return x if len(x) == 1 else x[self.samples]

    def add_unpacked(self, totals: Sequence[Tensor], grad: Tensor) -> None:
        start = 0
        for garment, keys in self.keys.items():
            total, length = self.part(totals[garment]), keys.stop - keys.start if isinstance(keys, slice) else len(keys)
            part, start = grad[:, start : start + length].to(total.dtype), start + length
            total[:, keys] += part.sum(0, keepdim=True) if len(total) < len(part) else part


def _runs(mask: Tensor, zero_keys: Tensor | None, ks: Sequence[Tensor]) -> Iterator[_Run]:
    differs = (mask[1:] != mask[:-1]).any(1) | (False if zero_keys is None else zero_keys[1:] != zero_keys[:-1])
    for start, stop in itertools.pairwise([0, *(differs.nonzero()[:, 0] + 1).tolist(), len(mask)]):
        keys: dict[int, Any] = {}
        for garment, row in enumerate(mask[start].split([k.shape[1] for k in ks])):
            if count := len(index := row.nonzero()[:, 0]):
                first, last = int(index[0]), int(index[-1])
                keys[garment] = slice(first, last + 1) if last - first < count else index.to(ks[0].device)
        yield _Run(slice(start, stop), keys)


def _halves(garments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return garments[: len(garments) // 2], garments[len(garments) // 2 :]


def _multiplies(call: Any) -> int:
    return math.prod(call.q.shape[1:]) * (int(call.mask.sum()) if can_read_values(call.mask) else call.mask.numel())


@private_op(fake=lambda q, *_: empty_results(q), flops=lambda call: 2 * 2 * _multiplies(call))
def ragged_attention_forward(
    q: Tensor, garments: list[Tensor], mask: Tensor, zero_keys: Tensor, scale: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    (out, lse), (ks, vs) = empty_results(q), _halves(garments)
    for run in _runs(mask, zero_keys, ks) if q.numel() else ():
        queries, zeros = q[run.samples], int(zero_keys[run.samples.start])
        if not run.keys:
            out[run.samples], lse[run.samples] = 0, math.log(zeros) if zeros else -math.inf
            continue
        inputs = queries, run.packed(ks, len(queries)), run.packed(vs, len(queries)), None, None, None
        result, logs = launcher(backend).forward(inputs, False, scale_or_default(scale, q))
        lse[run.samples] = add_zero_keys(result, logs, zeros) if zeros else logs
        out[run.samples] = result
    return out, lse


@private_op(
    fake=lambda grad_out, grad_lse, out, lse, q, garments, *_: [empty_as(x) for x in (q, *garments)],
    flops=lambda call: 5 * 2 * _multiplies(call),
)
def ragged_attention_backward(
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    garments: list[Tensor],
    mask: Tensor,
    scale: float | None,
    backend: str,
) -> list[Tensor]:
    """A shared garment's gradient is summed in fp32 and rounded once."""
    grad_q, (ks, vs) = empty_as(q).zero_(), _halves(garments)
    totals = [empty_as(x).zero_().to(torch.float32 if len(x) < len(q) else x.dtype) for x in garments]
    for run in _runs(mask, None, ks) if q.numel() else ():
        if not run.keys:
            continue
        queries, logs = q[run.samples], lse[run.samples]
        k, v = run.packed(ks, len(queries)), run.packed(vs, len(queries))
        calls = [] if grad_out is None else [(v, grad_out[run.samples], out[run.samples])]
        if grad_lse is not None:
            # A flash kernel gives the logits the gradient p · (grad_out · v − grad_out · out), and takes none for
            # the log-sum-exp. With v = 1, out = 0 and `grad_lse` as one column of grad_out, that is p · grad_lse.
            column = torch.zeros_like(queries)
            column[..., 0] = grad_lse[run.samples].transpose(1, 2)
            calls.append((v.new_ones(v.shape), column, torch.zeros_like(queries)))
        for values, incoming, result in calls:
            inputs = queries, k, values, None, None, None
            grads = launcher(backend).backward(inputs, scale_or_default(scale, q), incoming, result, logs)
            grad_q[run.samples] += grads[0]
            run.add_unpacked(_halves(totals)[0], grads[1])
            if values is v:
                run.add_unpacked(_halves(totals)[1], grads[2])
    return [grad_q, *(total.to(q.dtype) for total in totals)]
