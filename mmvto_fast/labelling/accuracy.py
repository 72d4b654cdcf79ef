"""How often a labeller's answers are the known ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import batched
from statistics import fmean, mode

from PIL import Image

from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, Layout, agrees
from mmvto_fast.labelling.labeller import PREDICTION_BATCH, Labeller

ALL = "all"


def accuracy(predicted: Sequence[Layout], labels: Sequence[Layout]) -> dict[str, float | None]:
    """For each attribute over the labels that have it, or None if none has; and under `ALL`, for whole labels."""
    pairs = list(zip(predicted, labels, strict=True))
    hits = {
        question: [guess[column] == label[column] for guess, label in pairs if label[column]]
        for column, question in enumerate(Layout._fields)
    }
    hits[ALL] = [agrees(guess, label) for guess, label in pairs]
    return {question: fmean(each) if each else None for question, each in hits.items()}


def majority_accuracy(training: Sequence[Layout], labels: Sequence[Layout]) -> dict[str, float | None]:
    """Of the best guesses that ignore the photo: the commonest answer in `training`, and its commonest whole layout."""
    each = Layout._make(mode([*filter(None, answers)] or answers) for answers in zip(*training, strict=True))
    counts = Counter(training)
    whole = max(COMPLETE_LAYOUTS, key=lambda layout: sum(n for label, n in counts.items() if agrees(layout, label)))
    return accuracy([each] * len(labels), labels) | {ALL: accuracy([whole] * len(labels), labels)[ALL]}


def held_out_accuracy(labeller: Labeller, photos: Iterable[tuple[Image.Image, Layout]]) -> dict[str, float | None]:
    predicted, labels = [], []
    for batch in batched(photos, PREDICTION_BATCH):
        predicted += labeller.predict([photo for photo, _ in batch])
        labels += [label for _, label in batch]
    return accuracy(predicted, labels)
