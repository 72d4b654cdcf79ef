"""Reads every sample of a source as training would, and collects what is wrong in place of stopping."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from torch.utils.data import IterableDataset, get_worker_info

from mmvto_fast.data.batch import PAIRED_SPLITS, SPLITS, Example, check_resolution
from mmvto_fast.data.errors import DataError, NoSuchSplit
from mmvto_fast.data.procedural.dataset import Procedural
from mmvto_fast.data.sources.listing import Listing
from mmvto_fast.data.sources.loading import load
from mmvto_fast.data.sources.opening import PROCEDURAL, open_listing
from mmvto_fast.data.workers import forked_loader

SHOWN_A_SPLIT = 4
SHOWN_PIXELS = 2**24  # in one column of the sheet; at a very high resolution it has fewer rows


@dataclass
class Tally:
    good: int = 0
    bad: int = 0


@dataclass
class Findings:
    tallies: dict[str, Tally] = field(default_factory=dict)  # samples by split; a bad line is in no split
    faults: dict[tuple[str, ...], None] = field(default_factory=dict)  # (path, cause), each once, in the order found
    examples: list[Example] = field(default_factory=list)  # the first good ones of each split

    def show(self, example: Example) -> None:
        if len(self.examples) < max(1, SHOWN_PIXELS // example.image[..., 0].numel()):
            self.examples.append(example)


def check_source(
    source: str, resolution: tuple[int, int], workers: int = 0, on_sample: Callable[[], object] = lambda: None
) -> Findings:
    """Check all the splits that `source` has. Raises `DataError` only if it is no data source at all."""
    findings = Findings()
    if source == PROCEDURAL:  # it has no files to check
        for index in range(SHOWN_A_SPLIT):
            findings.show(Procedural(resolution)[index])
        return findings
    check_resolution(resolution)
    for split in SPLITS:
        try:
            outcomes = _Outcomes(open_listing(source, split), resolution)
        except NoSuchSplit:
            continue
        for outcome in forked_loader(outcomes, workers, batch_size=None, collate_fn=_unchanged):
            _note(findings, split, outcome)
            on_sample()
    if not findings.tallies and not findings.faults:
        raise DataError(source, "has no list of samples, such as train_pairs.txt")
    return findings


# A sample, what is wrong with its files, or what is wrong with the list itself.
Outcome = Example | list[DataError] | DataError


class _Outcomes(IterableDataset[Outcome]):
    """Workers take the lines in turn, which is the order in which a DataLoader hands their results on."""

    def __init__(self, listing: Listing, resolution: tuple[int, int]) -> None:
        self.listing = listing
        self.resolution = resolution

    def __iter__(self) -> Iterator[Outcome]:
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        paired = self.listing.split in PAIRED_SPLITS
        try:
            for entry in islice(self.listing.scan(), first, None, stride):
                yield entry if isinstance(entry, DataError) else load(entry[1], self.resolution, paired)
        except DataError as unreadable_list:
            yield unreadable_list


def _unchanged(outcome: object) -> object:
    return outcome


def _note(findings: Findings, split: str, outcome: Outcome) -> None:
    if isinstance(outcome, DataError):
        findings.faults[outcome.args] = None
        return
    tally = findings.tallies.setdefault(split, Tally())
    if isinstance(outcome, list):
        tally.bad += 1
        findings.faults.update((fault.args, None) for fault in outcome)
    else:
        tally.good += 1
        if tally.good <= SHOWN_A_SPLIT:
            findings.show(outcome)
