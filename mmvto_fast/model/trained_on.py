"""Which garment kinds and layout answers a model's weights have been trained on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmvto_fast.formats import brief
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

    @staticmethod
    def from_json(stored: object) -> TrainedOn | None:
        """What `as_json` gave. None, for a file without the record, stays None: unknown."""
        match stored:
            case None:
                return None
            case {"kinds": list(kinds), "answers": list(answers)} if (
                all(kind in GARMENT_KINDS for kind in kinds)
                and len(answers) == len(LAYOUT_ANSWER_COUNTS)
                and all(
                    type(seen) is list and all(type(answer) is int and 0 <= answer < count for answer in seen)
                    for seen, count in zip(answers, LAYOUT_ANSWER_COUNTS, strict=True)
                )
            ):
                return TrainedOn(frozenset(kinds), tuple(map(frozenset, answers)))
        raise ValueError(f"trained_on must list garment kinds, and each layout question's answers, got {brief(stored)}")

    def as_json(self) -> dict[str, Any]:
        kinds = [kind for kind in GARMENT_KINDS if kind in self.kinds]
        return {"kinds": kinds, "answers": [sorted(map(int, seen)) for seen in self.answers]}

    def __or__(self, other: TrainedOn) -> TrainedOn:
        answers = tuple(ours | theirs for ours, theirs in zip(self.answers, other.answers, strict=True))
        return TrainedOn(self.kinds | other.kinds, answers)
