"""The labelled photos that a labeller learns from, and those that it is judged on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from random import Random
from typing import NamedTuple

from PIL import Image

from mmvto_fast.data.errors import DataError
from mmvto_fast.data.layout.questions import Layout, Outer
from mmvto_fast.data.procedural.dataset import Procedural
from mmvto_fast.data.records import LayFlatFiles
from mmvto_fast.data.sources.opening import PROCEDURAL
from mmvto_fast.labelling.photos import Photo, garment_photos
from mmvto_fast.labelling.rows import BadLine, Row, read_rows

DRAWN_TRAINING_PHOTOS = 1500  # as many as the paper had labelled
HELD_OUT_SHARE = 0.1  # of the training photos, where no others are labelled

OnFault = Callable[[DataError], object]


class Sample(NamedTuple):
    photo: Callable[[tuple[int, int]], Image.Image]  # reads or draws it at (height, width)
    label: Layout


class Samples(NamedTuple):
    training: list[Sample]
    held_out: list[Sample]


def labelled_samples(source: str, on_fault: OnFault, most_held_out: int, most_trained_on: int | None = None) -> Samples:
    """The `train` and `test_paired` photos that have a label of someone's own. No photo is in both lists.

    Model-labelled answers count as unknown: accuracy against them would only measure agreement between models.
    """
    if source == PROCEDURAL:
        return Samples(_drawn("train", most_trained_on or DRAWN_TRAINING_PHOTOS), _drawn("test_paired", most_held_out))
    by_split: dict[str, dict[str, Sample]] = {"train": {}, "test_paired": {}}
    for row in read_rows(source):
        try:
            if isinstance(row, BadLine):
                raise row.fault
            for photo, label in _labelled_photos(row) if row.split in by_split else ():
                by_split[row.split].setdefault(photo.files.image, Sample(photo.read, label))
        except DataError as fault:
            on_fault(fault)
    training = [sample for image, sample in by_split["train"].items() if image not in by_split["test_paired"]]
    held_out = list(by_split["test_paired"].values())
    # The same lots for every seed, so that runs are judged on the same photos.
    for samples in (training, held_out):
        Random(0).shuffle(samples)
    if not held_out:
        count = min(most_held_out, max(1, round(HELD_OUT_SHARE * len(training))))
        training, held_out = training[count:], training[:count]
    if not training:
        raise DataError(source, "needs a layout that is not model-labelled on two photos or more, one of them in train")
    return Samples(training[:most_trained_on], held_out[:most_held_out])


def readable(
    samples: Iterable[Sample], resolution: tuple[int, int], on_fault: OnFault
) -> Iterator[tuple[Image.Image, Layout]]:
    for sample in samples:
        try:
            yield sample.photo(resolution), sample.label
        except DataError as fault:
            on_fault(fault)


def _labelled_photos(row: Row) -> Iterator[tuple[Photo, Layout]]:
    """A layout describes the row's person. Its sleeves are also the garment's, unless an outer top may cover that."""
    label = row.layout_of(set(Layout._fields) - row.model_labelled)
    if any(label):
        yield Photo(row.record.person), label
    for photo in garment_photos(row.record)[:1]:
        if isinstance(photo.files, LayFlatFiles) and label.sleeve and label.outer != Outer.YES:
            yield photo, Layout(label.sleeve)


def _drawn(split: str, count: int) -> list[Sample]:
    def draw(index: int, resolution: tuple[int, int]) -> Image.Image:
        return Image.fromarray(Procedural(resolution, split)[index].image.numpy())

    figures = Procedural((1, 1), split)  # a scene is the same at every resolution
    return [Sample(partial(draw, index), figures.scene(index).layout) for index in range(min(count, len(figures)))]
