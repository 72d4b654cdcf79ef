"""Device code that the attention kernels share: where a program is, which spans it reads, and tile loads and stores.

Every tensor is addressed as [row, column, token, head, D]. A span is the tokens at one (row, column). Queries have one
column; a dense batch of garments has a column for each slot; a pool has one garment in each row. A tensor arrives as
the tuple (pointer, row stride, column stride, token stride, head stride), and `at` is (row, column, head).
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate_program(tokens: tl.tensor, heads: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's (first token, head, span).

    Tiles vary fastest, so programs that run together stream the same head and share it in L2.
    """
    tiles = tl.cdiv(tokens, TILE)
    program = tl.program_id(0)
    return program % tiles * TILE, program // tiles % heads, program // tiles // heads


@triton.jit
def find_span(
    selection: tl.tensor,
    sample: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    pool_size: tl.tensor,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """The (row, column) of a sample's slot, whether a span is there, and whether the selection's entry is valid."""
    always = sample >= 0
    if selection is None:
        row, column, present, valid = sample, slot, always, always
    elif PACKED:
        entry = tl.load(selection + sample * slots + slot)
        valid = (entry >= -1) & (entry < pool_size)
        row, column, present = entry.to(tl.int32), slot * 0, valid & (entry >= 0)
    else:
        row, column, present, valid = sample, slot, tl.load(selection + sample * slots + slot) != 0, always
    return row, column, present, valid


@triton.jit
def _tile_pointers(
    tensor: tl.tuple, at: tl.tuple, first: tl.tensor, TILE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pointer, row_stride, column_stride, token_stride, head_stride = tensor
    row, column, head = tl.cast(at[0], tl.int64), tl.cast(at[1], tl.int64), tl.cast(at[2], tl.int64)
    # Strides are whole 16-byte vectors. Triton only notices multiples of 16 elements, so the rounding spells it out.
    vector: tl.constexpr = 128 // pointer.dtype.element_ty.primitive_bitwidth
    span = (row * row_stride + column * column_stride + head * head_stride) // vector * vector
    pitch = tl.cast(token_stride, tl.int64) // vector * vector
    return pointer + span + first * pitch + (tl.arange(0, TILE)[:, None] * pitch + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _tile_mask(
    first: tl.tensor, end: tl.tensor, TILE: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return (first + tl.arange(0, TILE) < end)[:, None] & (tl.arange(0, WIDTH) < HEAD_SIZE)[None, :]


@triton.jit
def load_tile(
    tensor: tl.tuple,
    descriptor: tl.tensor_descriptor,
    at: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """[TILE, WIDTH], padded with 0. Only a RAGGED tile may cross `end`. A descriptor hands the copy to Hopper's TMA."""
    if descriptor is not None:
        tile = descriptor.load([at[0], at[1], at[2], first, 0]).reshape(TILE, WIDTH)
    elif RAGGED:
        mask = _tile_mask(first, end, TILE, HEAD_SIZE, WIDTH)
        tile = tl.load(_tile_pointers(tensor, at, first, TILE, WIDTH), mask, other=0.0)
    elif HEAD_SIZE < WIDTH:
        mask = (tl.arange(0, WIDTH) < HEAD_SIZE)[None, :]
        tile = tl.load(_tile_pointers(tensor, at, first, TILE, WIDTH), mask, other=0.0)
    else:
        tile = tl.load(_tile_pointers(tensor, at, first, TILE, WIDTH))
    return tile


@triton.jit
def store_tile(
    tensor: tl.tuple, at: tl.tuple, first: tl.tensor, end: tl.tensor, tile: tl.tensor, HEAD_SIZE: tl.constexpr
) -> None:
    pointers = _tile_pointers(tensor, at, first, tile.shape[0], tile.shape[1])
    mask = _tile_mask(first, end, tile.shape[0], HEAD_SIZE, tile.shape[1])
    tl.store(pointers, tile.to(pointers.dtype.element_ty), mask)


@triton.jit
def fold_over_keys(
    update: tl.constexpr,
    state: tl.tuple,
    owned: tl.tuple,
    sample: tl.tensor,
    head: tl.tensor,
    keys: tl.tuple,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    cond: tl.tuple,
    selection: tl.tensor,
    slots: tl.tensor,
    pool_size: tl.tensor,
    TILE: tl.constexpr,
    TAIL: tl.constexpr,
    COND_TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tuple:
    """`state = update(state, owned, logits, k, v, PRECISION)` for each tile of keys that the sample attends to.

    `keys` and `cond` are (k, v, length). `owned[0]` is the tile of queries; the logits are unscaled. An absent span
    becomes a loop of no iterations, since a branch inside the loop would stop the compiler from pipelining its loads.
    Whole tiles need no mask; what is left of a span goes through small masked TAIL tiles.

    Returns the state and the number of absent spans, which is NaN if a slot names a garment that is not in the pool.
    """
    absent = 0.0
    for slot in range(slots):
        row, column, present, valid = find_span(selection, sample, slot, slots, pool_size, PACKED)
        absent += tl.where(valid, 1.0 - present.to(tl.float32), float("nan"))
        at = (row, column, head)
        end = tl.where(present, keys[2], 0)
        whole = end // TILE * TILE
        state = _sweep(
            update, state, owned, keys, k_descriptor, v_descriptor, at, 0, whole, TILE, HEAD_SIZE, PRECISION, False
        )
        if TAIL:
            state = _sweep(update, state, owned, keys, None, None, at, whole, end, TAIL, HEAD_SIZE, PRECISION, True)
    if COND_TILE:
        at = (sample, sample * 0, head)
        state = _sweep(update, state, owned, cond, None, None, at, 0, cond[2], COND_TILE, HEAD_SIZE, PRECISION, True)
    return state, absent


@triton.jit
def _sweep(
    update: tl.constexpr,
    state: tl.tuple,
    owned: tl.tuple,
    keys: tl.tuple,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    at: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    TILE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tuple:
    q = owned[0]
    for first in tl.range(start, end, TILE, num_stages=1 if RAGGED else None):
        k_tile = load_tile(keys[0], k_descriptor, at, first, end, TILE, HEAD_SIZE, q.shape[1], RAGGED)
        v_tile = load_tile(keys[1], v_descriptor, at, first, end, TILE, HEAD_SIZE, q.shape[1], RAGGED)
        logits = tl.dot(q, k_tile.T, input_precision=PRECISION)
        if RAGGED:
            logits = tl.where((first + tl.arange(0, TILE) < end)[None, :], logits, -float("inf"))
        state = update(state, owned, logits, k_tile, v_tile, PRECISION)
    return state
