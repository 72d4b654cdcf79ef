"""Which garment kinds and layout answers a model's weights have been trained on."""

from __future__ import annotations

from dataclasses import dataclass

from mmvto_fast.model.conditions import GARMENT_KINDS, LAYOUT_ANSWER_COUNTS, Conditions


@dataclass(frozen=True)
class TrainedOn:
    kinds: frozenset[str] = frozenset()
    answers: tuple[frozenset[int], ...] = (frozenset(),) * len(LAYOUT_ANSWER_COUNTS)  # for each layout question

    @staticmethod
    def of(conditions: Conditions) -> TrainedOn:
        """What one batch holds. Its `present` and `layout` are best on the CPU."""
        worn = conditions.present.any(0).tolist()
        kinds = frozenset(kind for kind, is_worn in zip(GARMENT_KINDS, worn, strict=True) if is_worn)
        return TrainedOn(kinds, tuple(map(frozenset, conditions.layout.T.tolist())))

    def __or__(self, other: TrainedOn) -> TrainedOn:
        answers = tuple(ours | theirs for ours, theirs in zip(self.answers, other.answers, strict=True))
        return TrainedOn(self.kinds | other.kinds, answers)
