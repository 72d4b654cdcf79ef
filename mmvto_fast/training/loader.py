"""Reads the samples that a rank needs, in order, and puts another in the place of one that is corrupt."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import nullcontext
from itertools import repeat
from typing import NamedTuple

import torch
from torch.utils.data import Dataset

from mmvto_fast.data import Batch, DataError, Example, ExampleDataset, collate
from mmvto_fast.data.workers import forked_loader
from mmvto_fast.training.draws import hashed
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.signals import obey_only_parent, starting_workers

SUBSTITUTES = 16  # to try for one sample before giving up on the data


class Request(NamedTuple):
    item: int
    key: int  # picks the substitutes, so that a resumed run picks the same ones


class Loaded(NamedTuple):
    batch: Batch | None
    faults: list[str]  # one for each sample that was replaced; without a batch, why there is none


def micro_batch_positions(batch_size: int, micro_batch: int, ranks: Ranks) -> list[range]:
    """This rank's positions in the global batch. Every rank has as many micro-batches; the last may be smaller."""
    share, remainder = divmod(batch_size, ranks.count)
    if remainder:
        raise ValueError(f"batch_size must be a multiple of the {ranks.count} ranks, got {batch_size}")
    own = range(ranks.index * share, (ranks.index + 1) * share)
    return [own[start : start + micro_batch] for start in range(0, share, micro_batch)]


def load(
    dataset: ExampleDataset, requests: Iterable[list[Request]], workers: int, device: torch.device
) -> Generator[Loaded, None, None]:
    """One batch for each list of requests. From a failure on there is none, so that the ranks can stop together."""
    loader = forked_loader(
        _Tolerant(dataset),
        workers,
        batch_sampler=requests,
        collate_fn=_collate,
        pin_memory=device.type == "cuda",
        worker_init_fn=obey_only_parent,
    )
    try:
        with starting_workers() if workers else nullcontext():
            results = iter(loader)
        for result in results:
            if result.batch is None:
                break
            yield result
        else:
            return
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__  # a worker's comes with its traceback
        result = Loaded(None, [f"the data loader failed: {cause}"])
    yield from repeat(result)


class _Tolerant(Dataset[tuple[Example | None, str | None]]):
    """Gives a sample or its substitute, or None if those are bad too; and what was wrong with the sample."""

    def __init__(self, dataset: ExampleDataset) -> None:
        self._dataset = dataset

    def __getitem__(self, request: Request) -> tuple[Example | None, str | None]:
        first = hashed("substitute", request.key)
        fault = None
        for item in (request.item, *range(first, first + SUBSTITUTES)):
            try:
                return self._dataset[item % len(self._dataset)], fault
            except DataError as error:
                fault = fault or str(error)
        return None, fault


def _collate(samples: Sequence[tuple[Example | None, str | None]]) -> Loaded:
    examples = []
    for example, fault in samples:
        if example is None:
            return Loaded(None, [f"{fault}; the {SUBSTITUTES} samples tried in its place are bad too: run check-data"])
        examples.append(example)
    return Loaded(collate(examples), [fault for _, fault in samples if fault])
