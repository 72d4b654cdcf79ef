"""Refuses garments and layouts that a model was never trained on: untrained weights would change the picture."""

from collections.abc import Collection, Sequence

from mmvto_fast.data.layout.questions import LAYOUT_ANSWERS
from mmvto_fast.model.conditions import GARMENT_KINDS
from mmvto_fast.model.trained_on import TrainedOn


def learned_kinds(trained_on: TrainedOn | None) -> list[str]:
    """Without a record, a model is taken to know everything."""
    return [kind for kind in GARMENT_KINDS if trained_on is None or kind in trained_on.kinds]


def check_kinds(trained_on: TrainedOn | None, kinds: Collection[str]) -> None:
    learned = learned_kinds(trained_on)
    if new := [kind for kind in GARMENT_KINDS if kind in kinds and kind not in learned]:
        known = ", ".join(learned) or "none"
        raise ValueError(f"this model was never trained on {' or '.join(new)} garments; it has learned {known}")


def check_layout(trained_on: TrainedOn | None, layout: Sequence[int]) -> None:
    """An unknown answer asks for nothing, and always passes."""
    if trained_on is None:
        return
    for (question, answers), answer, seen in zip(LAYOUT_ANSWERS.items(), layout, trained_on.answers, strict=True):
        if answer and answer not in seen:
            names = list(answers)
            learned = ", ".join(names[known] for known in sorted(seen) if known) or "no answer to that question"
            asked = f"{question}={names[answer]}"
            raise ValueError(f"this model was never trained on the layout answer {asked}; it has learned {learned}")
