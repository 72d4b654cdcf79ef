"""How often a labeller's answers are the known ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, mode

from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, Layout, agrees
from mmvto_fast.labelling.labeller import Labeller
from mmvto_fast.labelling.samples import Sample

PREDICTION_BATCH = 32  # decoding reads all the weights for each token, so small batches waste time
ALL = "all"


def accuracy(predicted: Sequence[Layout], labels: Sequence[Layout]) -> dict[str, float | None]:
    """For each attribute over the labels that have it, or None if none has; and under `ALL`, for whole labels."""
    pairs = list(zip(predicted, labels, strict=True))
    scores: dict[str, float | None] = {}
    for column, question in enumerate(Layout._fields):
        hits = [guess[column] == label[column] for guess, label in pairs if label[column]]
        scores[question] = fmean(hits) if hits else None
    return scores | {ALL: fmean(agrees(guess, label) for guess, label in pairs)}


def majority_accuracy(training: Sequence[Layout], labels: Sequence[Layout]) -> dict[str, float | None]:
    """Of the best guesses that ignore the photo: the commonest answer in `training`, and its commonest whole layout."""
    each = Layout._make(mode([*filter(None, answers)] or answers) for answers in zip(*training, strict=True))
    counts = Counter(training)
    whole = max(COMPLETE_LAYOUTS, key=lambda layout: sum(n for label, n in counts.items() if agrees(layout, label)))
    return accuracy([each] * len(labels), labels) | {ALL: accuracy([whole] * len(labels), labels)[ALL]}


def held_out_accuracy(labeller: Labeller, samples: Sequence[Sample]) -> dict[str, float | None]:
    predicted = []
    for start in range(0, len(samples), PREDICTION_BATCH):
        batch = samples[start : start + PREDICTION_BATCH]
        predicted += labeller.predict([sample.photo(labeller.resolution) for sample in batch])
    return accuracy(predicted, [sample.label for sample in samples])
