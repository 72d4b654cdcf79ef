"""The gradients of attention over key spans, from the saved result and log-sum-exp.

    p = exp(scale · q kᵀ − lse)     delta = sum(grad_out · out, D)     ds = p · (grad_out vᵀ − delta)
    grad_q = scale · ds k           grad_k = scale · dsᵀ q             grad_v = pᵀ grad_out

Two kernels, so that every gradient has one owner and no atomics are needed: the same inputs give the same bits. In the
first, a program owns OWNED queries and streams the present keys, as the forward pass does. In the second, a program
owns OWNED keys and streams the queries of every sample that attends to them. Both rebuild p and ds, so they spend
14 · D FLOPs on each pair of a query and a present key, where a kernel that adds grad_q atomically spends 10 · D.
"""

import triton
import triton.language as tl

from mmvto_fast.kernels.attention.spans import LOG2_E, fold_over_keys, load_tile, locate_program, store_tile

_SELECTION_CHUNK = tl.constexpr(128)
ROW_TERMS_MULTIPLE = tl.constexpr(256)  # of any streamed tile


@triton.jit
def _row_terms_of(
    row_terms: tl.tensor, sample: tl.tensor, head: tl.tensor, heads: tl.tensor, queries: tl.tensor
) -> tl.tuple:
    """Where a head's log-sum-exp and delta start, in [B, H, 2, Lq padded to whole tiles]."""
    length = tl.cdiv(queries, ROW_TERMS_MULTIPLE) * ROW_TERMS_MULTIPLE
    lse_pointer = row_terms + 2 * (tl.cast(sample, tl.int64) * heads + head) * length
    return lse_pointer, lse_pointer + length


@triton.jit
def _query_update(
    state: tl.tuple, owned: tl.tuple, logits: tl.tensor, k: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    _, grad_out, lse_log2, delta, scale_log2 = owned
    p = tl.exp2(logits * scale_log2 - lse_log2[:, None])
    ds = p * (tl.dot(grad_out, v.T, input_precision=PRECISION) - delta[:, None])
    return (tl.dot(ds.to(k.dtype), k, state[0], input_precision=PRECISION),)


@triton.jit(do_not_specialize=["heads", "pool_size"])
def attention_query_gradient_kernel(
    grad_q: tl.tuple,
    row_terms: tl.tensor,
    grad_out: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    q: tl.tuple,
    queries: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    keys: tl.tuple,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    cond: tl.tuple,
    selection: tl.tensor,
    slots: tl.tensor,
    pool_size: tl.tensor,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    TAIL: tl.constexpr,
    COND_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """Also leaves `row_terms` for the second kernel: the log-sum-exp in base 2, and delta."""
    first, head, sample = locate_program(queries, heads, OWNED)
    at = (sample, sample * 0, head)
    q_tile = load_tile(q, None, at, first, queries, OWNED, HEAD_SIZE, WIDTH, True)
    grad_out_tile = load_tile(grad_out, None, at, first, queries, OWNED, HEAD_SIZE, WIDTH, True)
    out_tile = load_tile(out, None, at, first, queries, OWNED, HEAD_SIZE, WIDTH, True)

    rows = first + tl.arange(0, OWNED)
    head_start = (sample.to(tl.int64) * heads + head) * queries
    lse_log2 = tl.load(lse + head_start + rows, rows < queries, other=0.0) * LOG2_E
    delta = tl.sum(grad_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    lse_pointer, delta_pointer = _row_terms_of(row_terms, sample, head, heads, queries)
    tl.store(lse_pointer + rows, lse_log2, rows < queries)
    tl.store(delta_pointer + rows, delta, rows < queries)

    owned = (q_tile, grad_out_tile, lse_log2, delta, scale * LOG2_E)
    state, _ = fold_over_keys(
        _query_update, (tl.zeros((OWNED, WIDTH), tl.float32),), owned, sample, head, keys, k_descriptor, v_descriptor,
        cond, selection, slots, pool_size, STREAMED, TAIL, COND_TILE, HEAD_SIZE, PRECISION, PACKED,
    )  # fmt: skip
    store_tile(grad_q, at, first, queries, state[0] * scale, HEAD_SIZE)


@triton.jit(do_not_specialize=["entries"])
def attention_list_readers_kernel(
    bounds: tl.tensor, readers: tl.tensor, selection: tl.tensor, entries: tl.tensor, slots: tl.tensor
) -> None:
    """Invert `slots`: readers[bounds[p, 0] : bounds[p, 1]] are the samples that wear garment p, in order.

    One program owns one garment. There are a few dozen integers.
    """
    span = tl.program_id(0)
    end = 0
    for chunk in range(0, entries, _SELECTION_CHUNK):
        index = chunk + tl.arange(0, _SELECTION_CHUNK)
        end += tl.sum((tl.load(selection + index, index < entries, other=span) < span).to(tl.int32))
    tl.store(bounds + 2 * span, end)
    for chunk in range(0, entries, _SELECTION_CHUNK):
        index = chunk + tl.arange(0, _SELECTION_CHUNK)
        wears_it = (tl.load(selection + index, index < entries, other=-1) == span).to(tl.int32)
        tl.store(readers + end + tl.cumsum(wears_it) - 1, index // slots, wears_it != 0)
        end += tl.sum(wears_it)
    tl.store(bounds + 2 * span + 1, end)


@triton.jit
def _sweep_queries(
    state: tl.tuple,
    owned: tl.tuple,
    q: tl.tuple,
    grad_out: tl.tuple,
    q_descriptor: tl.tensor_descriptor,
    grad_out_descriptor: tl.tensor_descriptor,
    row_terms: tl.tuple,
    at: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    """Works on the transposes of p and ds, so that each matmul feeds the next straight from registers."""
    grad_k, grad_v = state
    k, v, scale_log2 = owned
    lse_pointer, delta_pointer = row_terms
    for first in range(start, end, TILE):
        q_tile = load_tile(q, q_descriptor, at, first, end, TILE, HEAD_SIZE, k.shape[1], RAGGED)
        grad_out_tile = load_tile(grad_out, grad_out_descriptor, at, first, end, TILE, HEAD_SIZE, k.shape[1], RAGGED)
        rows = first + tl.arange(0, TILE)
        lse_log2, delta = tl.load(lse_pointer + rows), tl.load(delta_pointer + rows)
        p = tl.exp2(tl.dot(k, q_tile.T, input_precision=PRECISION) * scale_log2 - lse_log2[None, :])
        grad_v = tl.dot(p.to(v.dtype), grad_out_tile, grad_v, input_precision=PRECISION)
        ds = p * (tl.dot(v, grad_out_tile.T, input_precision=PRECISION) - delta[None, :])
        grad_k = tl.dot(ds.to(k.dtype), q_tile, grad_k, input_precision=PRECISION)
    return grad_k, grad_v


@triton.jit(do_not_specialize=["heads"])
def attention_key_gradient_kernel(
    grad_k: tl.tuple,
    grad_v: tl.tuple,
    keys: tl.tuple,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    q: tl.tuple,
    grad_out: tl.tuple,
    q_descriptor: tl.tensor_descriptor,
    grad_out_descriptor: tl.tensor_descriptor,
    row_terms: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    present: tl.tensor,
    bounds: tl.tensor,
    readers: tl.tensor,
    queries_per_column: tl.tensor,
    OWNED: tl.constexpr,
    STREAMED: tl.constexpr,
    TAIL: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """A span that no sample attends to is not read, and gets zeros.

    With `queries_per_column`, the columns are views of one short span, and each takes its own share of the queries.
    """
    first, head, span = locate_program(keys[2], heads, OWNED)
    if PACKED:
        at = (span, span * 0, head)
        first_reader, end_reader = tl.load(bounds + 2 * span), tl.load(bounds + 2 * span + 1)
    else:
        at = (span // slots, span % slots, head)
        # Not a literal 1: once the loop below is folded away, Triton 3.8's ptxas serialises Hopper's matmuls.
        is_read = queries if present is None else tl.load(present + span)
        first_reader, end_reader = 0, tl.where(is_read != 0, 1, 0) if queries_per_column is None else 1
    # Keys past the end load as 0 and reach only their own rows of the gradients, which are not stored.
    first_read = tl.where(first_reader < end_reader, first, keys[2])
    k_tile = load_tile(keys[0], k_descriptor, at, first_read, keys[2], OWNED, HEAD_SIZE, WIDTH, True)
    v_tile = load_tile(keys[1], v_descriptor, at, first_read, keys[2], OWNED, HEAD_SIZE, WIDTH, True)
    owned = (k_tile, v_tile, scale * LOG2_E)
    state = (tl.zeros((OWNED, WIDTH), tl.float32), tl.zeros((OWNED, WIDTH), tl.float32))

    for reader in range(first_reader, end_reader):
        sample = tl.load(readers + reader) if PACKED else at[0]
        start, end = 0, queries
        if queries_per_column is not None:
            start = at[1] * queries_per_column
            end = tl.minimum(start + queries_per_column, queries)
        source = (sample, sample * 0, head)
        terms = _row_terms_of(row_terms, sample, head, heads, queries)
        # With a ragged end every tile is masked: a second loop for the last one would spill.
        state = _sweep_queries(
            state, owned, q, grad_out, q_descriptor, grad_out_descriptor, terms, source, start, end,
            STREAMED, HEAD_SIZE, PRECISION, TAIL > 0,
        )  # fmt: skip

    store_tile(grad_k, at, first, keys[2], state[0] * scale, HEAD_SIZE)
    store_tile(grad_v, at, first, keys[2], state[1], HEAD_SIZE)
