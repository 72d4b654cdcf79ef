"""Attention over key spans on top of a library's dense flash kernels, with no work for absent garments."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mmvto_fast.ops.attention.runs import Run, Sorting, batching_for, sorting_for
from mmvto_fast.ops.attention.spans import Inputs
from mmvto_fast.ops.attention.strides import empty_as, vector_aligned, with_strides_of
from mmvto_fast.ops.torch_internals import zero_each_

Forward = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]  # q, k, v, scale


class DenseKernel(NamedTuple):
    """A library's two passes, on non-empty [B, L, H, D] tensors and a [B, H, Lq] log-sum-exp. Results may be fp32."""

    forward: Forward
    backward: Callable[..., tuple[Tensor, ...]]  # grad_out, out, lse, q, k, v, scale


ChooseKernel = Callable[[Tensor, Tensor, Tensor], DenseKernel]


def from_heads_first(heads_first: Forward, backward: Callable[..., tuple[Tensor, ...]]) -> DenseKernel:
    def forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = heads_first(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale)
        return out.transpose(1, 2), lse

    return DenseKernel(forward, backward)


class Dense:
    """The backend made of a module that has a `refusal` and a `choose_kernel`. It is given no conditioning tokens."""

    reads_spans = False

    def __init__(self, kernels: Any, enabled: Sequence[str] = ()) -> None:
        self.kernels, self._options = kernels, (enabled,) if enabled else ()

    def refusal(self, q: Tensor) -> str | None:
        return self.kernels.refusal(q)

    def choose(self, q: Tensor, k: Tensor, v: Tensor) -> DenseKernel:
        return self.kernels.choose_kernel(q, k, v, *self._options)

    def forward(self, inputs: Inputs, zeros: bool, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v, _, _, selection = inputs
        if not (order := sorting_for(k, selection)):
            return _forward(self.choose, q, k, v, selection, zeros, scale)
        operands = _picked(q, order.samples), _pooled(k, order), _pooled(v, order), order.selection()
        out, lse = _forward(self.choose, *operands, zeros, scale)
        return with_strides_of(_picked(out, order.places), q), _picked(lse, order.places).contiguous()

    def backward(self, inputs: Inputs, scale: float, grad_out: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        q, k, v, _, _, selection = inputs
        if not (order := sorting_for(k, selection)):
            return _backward(self.choose, grad_out, out, lse, q, k, v, selection, scale)
        operands: Any = (
            *(_picked(x, order.samples) for x in (grad_out, out, lse, q)),
            _pooled(k, order),
            _pooled(v, order),
        )
        grad_q, *grads_kv = _backward(self.choose, *operands, order.selection(), scale)  # type: ignore[call-arg]
        grads = (
            _picked(grad_q, order.places),
            *(_unpooled(grad, x, order) for grad, x in zip(grads_kv, (k, v), strict=True)),
        )
        return [with_strides_of(grad, x) for grad, x in zip(grads, (q, k, v), strict=True)]


def _picked(x: Tensor, samples: Sequence[slice]) -> Tensor:
    """By slices, because an index would have to be copied to the device, which a CUDA graph cannot do."""
    return torch.cat([x[some] for some in samples])


def _pooled(x: Tensor, order: Sorting) -> Tensor:
    return torch.cat([x[piece] for piece in order.pieces])


def _unpooled(grad: Tensor, like: Tensor, order: Sorting) -> Tensor:
    total = torch.zeros_like(like, dtype=torch.float32 if order.overlaps else like.dtype)
    blocks = [total[piece] for piece in order.pieces]
    for block, part in zip(blocks, grad.split_with_sizes([len(block) for block in blocks]), strict=True):
        block.add_(part)
    return total


def _forward(
    choose: ChooseKernel, q: Tensor, k: Tensor, v: Tensor, selection: Tensor | None, zeros: bool, scale: float
) -> tuple[Tensor, Tensor]:
    batching = batching_for(k, selection)
    zero_keys_per_span = k.shape[-3] if zeros else 0
    if len(batching.runs) == 1:
        out, lse = _run_forward(choose, batching.runs[0], q, k, v, zero_keys_per_span, scale)
        return with_strides_of(out, q), lse.contiguous()
    results = [_run_forward(choose, run, q[run.samples], k, v, zero_keys_per_span, scale) for run in batching.runs]
    outs, lses = zip(*results, strict=True)
    return with_strides_of(torch.cat(outs), q), torch.cat(lses).contiguous()


def _backward(
    choose: ChooseKernel,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor | None,
    scale: float,
) -> list[Tensor]:
    if k.numel() == 0:
        return [empty_as(x).zero_() for x in (q, k, v)]
    batching = batching_for(k, selection)
    if batching.runs[0].reads_all:
        grads = _run_backward(choose, batching.runs[0], grad_out, out, lse, q, k, v, scale)
        return [with_strides_of(_shaped(grad, x.shape), x) for grad, x in zip(grads, (q, k, v), strict=True)]

    # A shared garment's gradient is summed in fp32 and rounded once.
    totals = [torch.zeros_like(x, dtype=torch.float32) if batching.overlaps else empty_as(x) for x in (k, v)]
    grads_q = []
    for run in batching.runs:
        queries = _samples(q, run)
        if not run.pieces:
            grads_q.append(torch.zeros_like(queries))
            continue
        saved = _samples(grad_out, run), _samples(out, run), _samples(lse, run)
        grad_q, *grads_kv = _run_backward(choose, run, *saved, queries, k, v, scale)
        grads_q.append(_shaped(grad_q, queries.shape))
        for total, grad in zip(totals, grads_kv, strict=True):
            _scatter(total, grad, run, add=batching.overlaps)
    if batching.unread and not batching.overlaps:
        zero_each_([total[piece] for piece in batching.unread for total in totals])
    return [with_strides_of(grad, x) for grad, x in zip((_joined(grads_q, 0), *totals), (q, k, v), strict=True)]


def _run_forward(
    choose: ChooseKernel, run: Run, q: Tensor, k: Tensor, v: Tensor, zero_keys_per_span: int, scale: float
) -> tuple[Tensor, Tensor]:
    """`q` holds the run's samples only."""
    samples, queries, heads, _ = q.shape
    zero_keys = run.absent * zero_keys_per_span
    if not run.pieces or k.numel() == 0:  # PyTorch's CPU kernel divides by the number of keys
        log_zero_keys = math.log(zero_keys) if zero_keys else -math.inf
        return torch.zeros_like(q), q.new_full((samples, heads, queries), log_zero_keys, dtype=torch.float32)

    inputs = _queries(q, run), _keys(k, run), _keys(v, run)
    out, lse = choose(*inputs).forward(*inputs, scale)
    if zero_keys:
        lse = add_zero_keys(out, lse, zero_keys)
    if run.batch != samples:
        out, lse = out.reshape(q.shape), lse.reshape(heads, samples, queries).transpose(0, 1)
    return out, lse


def add_zero_keys(out: Tensor, lse: Tensor, count: int) -> Tensor:
    """Correct `out` in place, and return the corrected log-sum-exp; see `spans`."""
    log_odds = lse - math.log(count)  # of a present key against a zero key
    out.mul_(log_odds.sigmoid().transpose(1, 2).unsqueeze(3))
    return functional.softplus(log_odds).add_(math.log(count))


def _run_backward(
    choose: ChooseKernel,
    run: Run,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    """The gradients in the dense call's shapes."""
    if run.batch != q.shape[0]:
        lse = lse.transpose(0, 1).reshape(1, q.shape[2], -1)
    inputs = _queries(q, run), _keys(k, run), _keys(v, run)
    saved = _queries(grad_out, run), _queries(out, run), vector_aligned(lse.contiguous())
    return choose(*inputs).backward(*saved, *inputs, scale)


def _samples(x: Tensor, run: Run) -> Tensor:
    return x if run.samples == slice(0, x.shape[0]) else x[run.samples]


def _queries(x: Tensor, run: Run) -> Tensor:
    return vector_aligned(x if run.batch == x.shape[0] else x.flatten(0, 1).unsqueeze(0))


def _keys(x: Tensor, run: Run) -> Tensor:
    if run.reads_all and x.dim() == 4 and x.shape[0] == run.batch:
        return vector_aligned(x)  # each view costs the host microseconds, and at batch 1 the host sets the pace
    shape = run.batch, -1, *x.shape[-2:]
    blocks = [x] if run.reads_all else [x[piece] for piece in run.pieces]
    return vector_aligned(_joined([block.reshape(shape) for block in blocks], 1))


def _scatter(total: Tensor, grad: Tensor, run: Run, add: bool) -> None:
    """The inverse of `_keys`."""
    blocks = [total[piece] for piece in run.pieces]
    lengths = [block.shape[:-2].numel() // run.batch for block in blocks]
    for block, part in zip(blocks, grad.split_with_sizes(lengths, 1), strict=True):
        (block.add_ if add else block.copy_)(part.reshape(block.shape))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _shaped(x: Tensor, shape: torch.Size) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)
