"""Flash attention over key spans: out = softmax(scale · q kᵀ) v, and each row's log-sum-exp.

One program owns OWNED queries of one head of one sample. It streams that sample's present spans past them, keeping for
each row the largest logit so far, the sum of exp(logit − largest), and the same sum weighted by v. No score is ever
stored, and absent spans are never read: with `zero_keys_per_span`, their keys join the sum at the end, as logits of 0.

4 · D FLOPs for each pair of a query and a present key. Reads q once and writes out once; k and v come from L2 after
the first program of a head has read them. Logits are kept in base 2, so that an exponential is one instruction.
"""

import triton
import triton.language as tl

from mmvto_fast.kernels.attention.spans import LOG2_E, fold_over_keys, load_tile, locate_program, store_tile


@triton.jit
def _softmax_update(
    state: tl.tuple, owned: tl.tuple, logits: tl.tensor, k: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    weighted, total, largest = state
    scale_log2 = owned[1]
    # Scaling after the maximum leaves one fused multiply-add for each logit.
    new_largest = tl.maximum(largest, tl.max(logits, 1) * scale_log2)
    weights = tl.exp2(logits * scale_log2 - new_largest[:, None])
    decay = tl.exp2(largest - new_largest)
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision=PRECISION)
    return weighted, total * decay + tl.sum(weights, 1), new_largest


@triton.jit
def _finish(state: tl.tuple, zero_keys: tl.tensor) -> tl.tuple:
    """Fold in `zero_keys` logits of 0 with values of 0, and normalise. A row with no keys gives 0 and −inf."""
    weighted, total, largest = state
    shift = tl.where(zero_keys > 0, tl.maximum(largest, 0.0), tl.where(total == 0, 0.0, largest))
    decay = tl.exp2(largest - shift)
    # The shift is negative only without zero keys, where an overflow would make 0 · inf.
    total = total * decay + zero_keys * tl.exp2(-tl.maximum(shift, 0.0))
    share = tl.where(total == 0, 0.0, decay / total)
    return weighted * share[:, None], (shift + tl.log2(total)) / LOG2_E


@triton.jit(do_not_specialize=["heads", "pool_size", "zero_keys_per_span"])
def attention_forward_kernel(
    out: tl.tuple,
    lse: tl.tensor,
    zero_keys_per_span: tl.tensor,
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
    first, head, sample = locate_program(queries, heads, OWNED)
    at = (sample, sample * 0, head)
    owned = (load_tile(q, None, at, first, queries, OWNED, HEAD_SIZE, WIDTH, True), scale * LOG2_E)
    state = (
        tl.zeros((OWNED, WIDTH), tl.float32),
        tl.zeros((OWNED,), tl.float32),
        tl.full((OWNED,), -float("inf"), tl.float32),
    )
    state, absent = fold_over_keys(
        _softmax_update, state, owned, sample, head, keys, k_descriptor, v_descriptor, cond, selection, slots,
        pool_size, STREAMED, TAIL, COND_TILE, HEAD_SIZE, PRECISION, PACKED,
    )  # fmt: skip
    result, log_sum_exp = _finish(state, absent * zero_keys_per_span)

    store_tile(out, at, first, queries, result, HEAD_SIZE)
    rows = first + tl.arange(0, OWNED)
    tl.store(lse + (sample.to(tl.int64) * heads + head) * queries + rows, log_sum_exp, rows < queries)
