"""Launches the attention kernels. `mmvto_fast.ops.attention.spans` states the contract.

Every tensor is on one device, with a last stride of 1 and the other strides whole 16-byte vectors. There is at least
one query. Nothing here reads the selection on the host, so a launch can be captured in a CUDA graph.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmvto_fast.kernels.attention.backward import (
    ROW_TERMS_MULTIPLE,
    attention_key_gradient_kernel,
    attention_list_readers_kernel,
    attention_query_gradient_kernel,
)
from mmvto_fast.kernels.attention.forward import attention_forward_kernel
from mmvto_fast.kernels.attention.tiles import Kernel, Overrides, Tiles, padded, tiles_for
from mmvto_fast.kernels.device import architecture, multiprocessors, on_device_of, run_kernel

# Unless it is told that it may use them all, ptxas sometimes spills in order to fit another block on a multiprocessor.
_MOST_REGISTERS = 255
# A masked tile passes through registers on its way to the tensor cores, and a larger one spills.
_LARGEST_MASKED_TILE = 32
_WEIGHTLESS = 1e30  # as a log-sum-exp it makes p = 0, and as a delta it then makes no NaN


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cond: Tensor | None
    v_cond: Tensor | None
    selection: Tensor | None
    scale: float
    tile_overrides: Overrides | None = None

    @property
    def packed(self) -> bool:
        return self.selection is not None and self.selection.dtype != torch.bool

    @property
    def slots(self) -> int:
        if self.selection is not None:
            return self.selection.shape[1]
        return self.k.shape[1] if self.k.dim() == 5 else 1

    def tiles(self, kernel: Kernel) -> Tiles:
        q = self.q
        return tiles_for(kernel, architecture(q.device), padded(q.shape[-1]), q.element_size(), self.tile_overrides)


def forward(problem: Problem, out: Tensor, lse: Tensor, zeros: bool) -> None:
    """Fill `out` and the contiguous fp32 [B, H, Lq] `lse`."""
    zero_keys_per_span = problem.k.shape[-3] if zeros else 0
    with on_device_of(out):
        _launch_over_queries(attention_forward_kernel, "forward", problem, _addressed(out), lse, zero_keys_per_span)


def backward(problem: Problem, grad_out: Tensor, out: Tensor, lse: Tensor, grads: list[Tensor]) -> None:
    """Fill `grads`: those of q, k and v, then of k_cond and v_cond if there are any."""
    grad_q, grad_k, grad_v, *grads_cond = grads
    batch, queries, heads, _ = out.shape
    length = _tile_count(queries, ROW_TERMS_MULTIPLE.value) * ROW_TERMS_MULTIPLE.value
    row_terms = lse.new_empty((batch, heads, 2, length))
    if queries < length:
        row_terms[..., queries:] = _WEIGHTLESS
    with on_device_of(out):
        if out.is_cuda:  # autograd's thread may have no CUDA context yet, and encoding a descriptor needs one
            torch.cuda.set_device(out.device)
        leading = _addressed(grad_q), row_terms, _addressed(grad_out), _addressed(out), lse
        _launch_over_queries(attention_query_gradient_kernel, "query_gradient", problem, *leading)
        if grad_k.numel():
            _launch_over_keys(problem, problem.tiles("key_gradient"), grad_out, row_terms, grad_k, grad_v)
        if grads_cond and grads_cond[0].numel():
            _cond_gradients(problem, grad_out, row_terms, grads_cond)


def _launch_over_queries(kernel: Any, name: Kernel, problem: Problem, *leading: object) -> None:
    q, k, v, k_cond, v_cond, selection, scale, _ = problem
    batch, queries, heads, _ = q.shape
    tiles = problem.tiles(name)
    cond, cond_tile = None, 0
    if k_cond is not None and v_cond is not None and k_cond.numel():
        cond, cond_tile = _spans(k_cond, v_cond), _masked_tile(k_cond.shape[1], tiles)
    run_kernel(
        kernel,
        _tile_count(queries, tiles.owned) * heads * batch,
        *leading,
        _addressed(q),
        queries,
        heads,
        scale,
        _spans(k, v),
        _descriptor(k, tiles, tiles.streamed),
        _descriptor(v, tiles, tiles.streamed),
        cond,
        selection,
        problem.slots,
        k.shape[0],
        COND_TILE=cond_tile,
        **_constants(problem, tiles, streamed_tokens=k.shape[-3]),
    )


def _launch_over_keys(
    problem: Problem,
    tiles: Tiles,
    grad_out: Tensor,
    row_terms: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    queries_per_column: int | None = None,
) -> None:
    q, k, v, _, _, selection, scale, _ = problem
    _, queries, heads, _ = q.shape
    present, bounds, readers = selection, None, None
    if selection is not None and problem.packed:
        present = None
        bounds, readers = (selection.new_empty(size, dtype=torch.int32) for size in (2 * k.shape[0], selection.numel()))
        run_kernel(
            attention_list_readers_kernel, k.shape[0], bounds, readers, selection, selection.numel(), problem.slots
        )
    run_kernel(
        attention_key_gradient_kernel,
        _tile_count(k.shape[-3], tiles.owned) * heads * k.shape[:-3].numel(),
        _addressed(grad_k),
        _addressed(grad_v),
        _spans(k, v),
        _descriptor(k, tiles, tiles.owned),
        _descriptor(v, tiles, tiles.owned),
        _addressed(q),
        _addressed(grad_out),
        _descriptor(q, tiles, tiles.streamed),
        _descriptor(grad_out, tiles, tiles.streamed),
        row_terms,
        queries,
        heads,
        scale,
        problem.slots,
        present,
        bounds,
        readers,
        queries_per_column,
        **_constants(problem, tiles, streamed_tokens=queries),
    )


def _cond_gradients(problem: Problem, grad_out: Tensor, row_terms: Tensor, grads: list[Tensor]) -> None:
    """A few tokens make one program a head, which would leave most of the GPU idle. So the queries are split too."""
    q, _, _, k_cond, v_cond, *_ = problem
    assert k_cond is not None
    assert v_cond is not None
    batch, tokens, heads, _ = k_cond.shape
    tiles = problem.tiles("key_gradient")
    tiles = tiles._replace(streamed=min(tiles.streamed, _LARGEST_MASKED_TILE))  # a split's bounds take registers too
    query_tiles = _tile_count(q.shape[1], tiles.streamed)
    wanted_splits = max(1, multiprocessors(q.device) // (batch * heads * _tile_count(tokens, tiles.owned)))
    tiles_per_split = _tile_count(query_tiles, wanted_splits)
    k, v = (x.unsqueeze(1).expand(-1, _tile_count(query_tiles, tiles_per_split), -1, -1, -1) for x in (k_cond, v_cond))
    partials = row_terms.new_empty((2, *k.shape))
    split = problem._replace(k=k, v=v)
    _launch_over_keys(split, tiles, grad_out, row_terms, partials[0], partials[1], tiles_per_split * tiles.streamed)
    for grad, total in zip(grads, partials.sum(2), strict=True):
        grad.copy_(total)


def _constants(problem: Problem, tiles: Tiles, streamed_tokens: int) -> dict[str, object]:
    q = problem.q
    true_fp32 = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return {
        "OWNED": tiles.owned,
        "STREAMED": tiles.streamed,
        "TAIL": _masked_tile(streamed_tokens % tiles.streamed, tiles),
        "HEAD_SIZE": q.shape[-1],
        "WIDTH": padded(q.shape[-1]),
        "PRECISION": "ieee" if true_fp32 else "tf32",  # 16-bit matmuls ignore it
        "PACKED": problem.packed,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "maxnreg": _MOST_REGISTERS,
    }


def _masked_tile(tokens: int, tiles: Tiles) -> int:
    """The tile for tokens that do not fill whole ones, or 0 if there are none."""
    return min(padded(tokens), tiles.streamed, _LARGEST_MASKED_TILE) if tokens else 0


def _addressed(x: Tensor) -> tuple[Any, ...]:
    """The tuple that `attention_spans` describes."""
    strides = x.stride()
    return x, strides[0], strides[1] if len(strides) == 5 else 0, strides[-3], strides[-2]


def _spans(k: Tensor, v: Tensor) -> tuple[Any, ...]:
    return _addressed(k), _addressed(v), k.shape[-3]


def _descriptor(x: Tensor, tiles: Tiles, tile: int) -> TensorDescriptor | None:
    """For `tile` tokens at a time of [row, column, head, token, D]. None sends the loads through pointers."""
    tokens, heads, head_size = x.shape[-3:]
    if not tiles.descriptors or tokens < tile or x.numel() == 0:
        return None
    _, row_stride, column_stride, token_stride, head_stride = _addressed(x)
    shape = [x.shape[0], x.shape[1] if x.dim() == 5 else 1, heads, tokens, head_size]
    strides = [row_stride, column_stride, head_stride, token_stride, 1]
    strides = [stride if size > 1 else head_size for size, stride in zip(shape, strides, strict=True)]
    if 0 in strides:  # an expanded tensor, which the TMA is not documented to take
        return None
    return TensorDescriptor(x, shape, strides, [1, 1, 1, tile, padded(head_size)])


def _tile_count(size: int, tile: int) -> int:
    return -(-size // tile)
