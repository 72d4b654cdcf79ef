"""The five layout questions of the paper's section 6.2, with the answers in the paper's order."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple


class Sleeve(IntEnum):
    NOT_APPLICABLE = 0
    SLEEVELESS = 1
    SHORT = 2
    MIDDLE = 3
    LONG = 4


class Rolled(IntEnum):
    NOT_APPLICABLE = 0
    SLEEVE_NOT_LONG = 1
    YES = 2
    NO = 3


class Tucked(IntEnum):
    NOT_APPLICABLE = 0
    NO_TOP = 1
    CANNOT_DETERMINE = 2
    YES = 3
    NO = 4


class Outer(IntEnum):
    NOT_APPLICABLE = 0
    YES = 1
    NO = 2


class Closed(IntEnum):
    NOT_APPLICABLE = 0
    NO_OUTER_TOP = 1
    CANNOT_DETERMINE = 2
    YES = 3
    NO = 4


class Layout(NamedTuple):
    """One row of `Conditions.layout`. `Layout()` says that nothing is known."""

    sleeve: Sleeve = Sleeve.NOT_APPLICABLE
    rolled: Rolled = Rolled.NOT_APPLICABLE
    tucked: Tucked = Tucked.NOT_APPLICABLE
    outer: Outer = Outer.NOT_APPLICABLE
    closed: Closed = Closed.NOT_APPLICABLE


# Every question's answers by the names that a manifest gives them.
LAYOUT_ANSWERS: dict[str, dict[str, Any]] = {
    question: {answer.name.lower(): answer for answer in type(unknown)}
    for question, unknown in Layout()._asdict().items()
}


def is_consistent(layout: Layout) -> bool:
    """Whether the known answers can all be true of one person."""
    sleeve, rolled, _, outer, closed = layout
    sleeves_clash = sleeve and rolled and (sleeve == Sleeve.LONG) == (rolled == Rolled.SLEEVE_NOT_LONG)
    outer_tops_clash = outer and closed and (outer == Outer.YES) == (closed == Closed.NO_OUTER_TOP)
    return not (sleeves_clash or outer_tops_clash)


CONSISTENT_LAYOUTS = tuple(
    filter(is_consistent, map(Layout._make, product(*(answers.values() for answers in LAYOUT_ANSWERS.values()))))
)
COMPLETE_LAYOUTS = tuple(filter(all, CONSISTENT_LAYOUTS))  # those with no unknown answer


def agrees(layout: Layout, known: Layout) -> bool:
    """Whether `layout` has every known answer of `known`."""
    return all(answer == wanted for answer, wanted in zip(layout, known, strict=True) if wanted)


def common_answers(layouts: Sequence[Layout]) -> Layout:
    """The answers that all of `layouts` give, and unknown where they differ."""
    columns = zip(Layout(), *layouts, strict=True)
    return Layout._make(answers[0] if len(set(answers)) == 1 else unknown for unknown, *answers in columns)


def overlaid(base: Layout, wanted: Layout) -> Layout:
    """`wanted`'s known answers over `base`'s. One of `base` that they rule out becomes what follows, or unknown."""
    if not is_consistent(wanted):
        raise ValueError(f"the wanted layout contradicts itself: {wanted}")
    implied = common_answers([layout for layout in COMPLETE_LAYOUTS if agrees(layout, wanted)])
    waist_was_covered = base.closed == Closed.YES and base.tucked == Tucked.CANNOT_DETERMINE
    if waist_was_covered and implied.closed in (Closed.NO, Closed.NO_OUTER_TOP):
        base = base._replace(tucked=Tucked.NOT_APPLICABLE)
    result = wanted
    for question, answer in base._asdict().items():
        if answer and not getattr(wanted, question):
            kept = result._replace(**{question: answer})
            result = kept if is_consistent(kept) else result._replace(**{question: getattr(implied, question)})
    return result
