"""Splits a batch of outfits into the fewest dense attention calls whose keys are views of k.

If that is still more than one call for each garment count, the batch is first copied in the order of those counts.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.attention.spans import check_slots

Piece = tuple[slice, ...]  # k[piece] is a block of whole spans
Outfit = tuple[int, ...]  # a sample's present spans, sorted: columns of k[b], or indices into the pool

# The libraries put the batch on a grid axis that holds no more than this.
_MOST_SAMPLES = 65535


class Run(NamedTuple):
    """Consecutive samples that one dense call serves."""

    samples: slice
    pieces: tuple[Piece, ...]  # joined along the key axis; only more than one needs a copy
    batch: int  # of the dense call: 1 where the samples share their keys, and their queries are joined instead
    absent: int  # spans that each sample lacks
    reads_all: bool = False  # the only run, and its only piece is the whole of k


class Batching(NamedTuple):
    runs: tuple[Run, ...]
    unread: tuple[Piece, ...]  # their gradient is zero
    overlaps: bool  # some span is in more than one piece, so gradients must be summed


class Sorting(NamedTuple):
    """A batch in the order of its samples' garment counts, with their garments back to back in a new pool."""

    samples: list[slice]  # of the batch, in that order
    places: list[slice]  # of the sorted batch, in the first order
    pieces: list[tuple[int | slice, ...]]  # k[piece] is a stack of spans
    slots: list[list[int]]
    overlaps: bool

    def selection(self) -> Tensor:
        return torch.tensor(self.slots, dtype=torch.int64, device="cpu")


def sorting_for(k: Tensor, selection: Tensor | None) -> Sorting | None:
    """None for a batch that takes no more calls than a sample has slots."""
    if selection is None or len(selection) <= selection.shape[1] or k.numel() == 0:
        return None
    calls = sum(bool(run.pieces) for run in batching_for(k, selection).runs)
    return _sorted(tuple(map(tuple, selection.tolist())), k.dim() == 4) if calls > selection.shape[1] else None


@functools.lru_cache(maxsize=256)
def _sorted(rows: tuple[tuple[int, ...], ...], is_packed: bool) -> Sorting:
    outfits = [
        sorted(slot for slot in row if slot >= 0) if is_packed else [g for g, present in enumerate(row) if present]
        for row in rows
    ]
    order, fresh = sorted(range(len(rows)), key=lambda sample: len(outfits[sample])), itertools.count()
    pieces = [(spans,) if is_packed else (b, spans) for b in order for spans in _ranges(outfits[b])]
    slots = [[next(fresh) if g < len(outfits[b]) else -1 for g in range(len(rows[b]))] for b in order]
    overlaps = is_packed and len(set(itertools.chain(*outfits))) < sum(map(len, outfits))
    return Sorting(_ranges(order), _ranges(sorted(range(len(rows)), key=order.__getitem__)), pieces, slots, overlaps)  # type: ignore[arg-type]


def batching_for(k: Tensor, selection: Tensor | None) -> Batching:
    """`selection` is on the CPU; see `spans`. Cached, because every block of a model asks for the same."""
    if selection is None:
        return _batch_all_present(k.shape[0])
    rows = tuple(map(tuple, selection.tolist()))
    return _batch_present(rows) if k.dim() == 5 else _batch_slots(rows, k.shape[0])


@functools.lru_cache(maxsize=256)
def _batch_all_present(batch: int) -> Batching:
    groups = _ranges(range(batch), _MOST_SAMPLES)
    runs = tuple(Run(samples, ((samples,),), _length(samples), 0) for samples in groups)
    return _batching(runs, [], overlaps=False)


@functools.lru_cache(maxsize=256)
def _batch_present(rows: tuple[tuple[bool, ...], ...]) -> Batching:
    runs, unread = [], []
    for row, group in itertools.groupby(range(len(rows)), rows.__getitem__):
        worn, missing = (_ranges(g for g, present in enumerate(row) if present == wanted) for wanted in (True, False))
        for samples in _ranges(group, _MOST_SAMPLES):
            runs.append(Run(samples, tuple((samples, spans) for spans in worn), _length(samples), row.count(False)))
            unread += [(samples, spans) for spans in missing]
    return _batching(runs, unread, overlaps=False)


@functools.lru_cache(maxsize=256)
def _batch_slots(rows: tuple[tuple[int, ...], ...], pool_size: int) -> Batching:
    check_slots(rows, pool_size)
    outfits = [tuple(sorted(slot for slot in row if slot >= 0)) for row in rows]
    runs, reads, start = [], Counter[int](), 0
    while start < len(outfits):
        count, shared = _next_run(outfits, start)
        spans = outfits[start] if shared else tuple(itertools.chain(*outfits[start : start + count]))
        pieces = tuple((block,) for block in _ranges(spans))
        absent = len(rows[start]) - len(outfits[start])
        runs.append(Run(slice(start, start + count), pieces, 1 if shared else count, absent))
        reads.update(spans)
        start += count
    unread = [(block,) for block in _ranges(span for span in range(pool_size) if span not in reads)]
    return _batching(runs, unread, overlaps=any(count > 1 for count in reads.values()))


def _next_run(outfits: Sequence[Outfit], start: int) -> tuple[int, bool]:
    """How many samples from `start` share one outfit (True) or, failing that, lie back to back in the pool (False)."""
    first = outfits[start]
    end = min(len(outfits), start + _MOST_SAMPLES)
    same = next((b for b in range(start, end) if outfits[b] != first), end) - start
    if same > 1 or not first:
        return same, True

    def follows_on(b: int) -> bool:
        lowest = first[0] + (b - start) * len(first)
        return outfits[b] == tuple(range(lowest, lowest + len(first)))

    return max(1, next((b for b in range(start, end) if not follows_on(b)), end) - start), False


def _batching(runs: Sequence[Run], unread: Sequence[Piece], overlaps: bool) -> Batching:
    if len(runs) == 1 and len(runs[0].pieces) == 1 and not unread:
        runs = [runs[0]._replace(reads_all=True)]
    return Batching(tuple(runs), tuple(unread), overlaps)


def _ranges(indices: Iterable[int], longest: int | None = None) -> list[slice]:
    """(0, 1, 1, 2, 5) gives 0:2, 1:3 and 5:6."""
    ranges: list[slice] = []
    for index in indices:
        if ranges and ranges[-1].stop == index and _length(ranges[-1]) != longest:
            ranges[-1] = slice(ranges[-1].start, index + 1)
        else:
            ranges.append(slice(index, index + 1))
    return ranges


def _length(indices: slice) -> int:
    return indices.stop - indices.start
