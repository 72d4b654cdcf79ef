"""From a caption or plain phrases to a `Layout`.

Each clause rules out some of the complete layouts. None left is a contradiction, and the result is what the rest share,
which is how "rolled sleeves" comes to mean long ones too.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from mmvto_fast.data.layout.captions import ANSWERS, QUESTIONS
from mmvto_fast.data.layout.phrases import UNDERSTOOD, Claim, phrase_claims, words
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, LAYOUT_ANSWERS, Layout, common_answers
from mmvto_fast.formats import brief

MAX_LENGTH = 1000  # three times the longest caption
_QUESTION_NAMES = {words(text): name for name, question in QUESTIONS.items() for text in (name, question)}


@lru_cache(maxsize=4096)  # a manifest repeats a few texts over many rows
def parse_layout(text: str) -> Layout:
    """Read phrases such as "rolled sleeves, shirt tucked in", or the paper's caption form.

    An attribute that is neither mentioned nor implied is unknown. An unknown phrase or a contradiction is a
    `ValueError` that lists what is understood.
    """
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a layout has at most {MAX_LENGTH} characters, got {len(text)}")
    try:
        return _settle(list(_claims(text)))
    except ValueError as error:
        raise ValueError(
            f"the layout {brief(text)} {error}. Understood, between commas: {', '.join(UNDERSTOOD)}; "
            f"or the paper's captions, such as '{QUESTIONS['rolled']}: Yes'"
        ) from None


def _claims(text: str) -> Iterator[Claim]:
    for clause in re.split(r"[;,\n]", text):
        if ":" in clause:
            yield _caption_claim(*clause.split(":", 1))
        else:
            yield from phrase_claims(clause)


def _caption_claim(question: str, answer: str) -> Claim:
    """Either side is in the paper's words or a manifest's."""
    if not (name := _QUESTION_NAMES.get(words(question))):
        raise ValueError(
            f"has the unknown question {brief(question.strip())} (the short forms are {', '.join(QUESTIONS)})"
        )
    for short_form, value in LAYOUT_ANSWERS[name].items():
        if words(answer) in (words(short_form), words(ANSWERS[name][value])):
            return Claim(name, (value,))
    raise ValueError(
        f"has the unknown answer {brief(answer.strip())} ({QUESTIONS[name]} takes {', '.join(ANSWERS[name])})"
    )


def _settle(claims: list[Claim]) -> Layout:
    if not claims:
        raise ValueError("says nothing")
    left_unknown = {question: answers[0] for question, answers in claims if not answers[0]}
    known = [claim for claim in claims if claim.answers[0]]
    possible = list(COMPLETE_LAYOUTS)
    for question, answers in known:
        possible = [layout for layout in possible if getattr(layout, question) in answers]
        if not possible or question in left_unknown:
            raise ValueError(f"contradicts itself on {QUESTIONS[question]!r}")
    for question, answers in known:
        possible = [layout for layout in possible if getattr(layout, question) == answers[0]] or possible
    # "Not applicable" in a caption stands even where an answer follows, so that captions make the round trip.
    return common_answers(possible)._replace(**left_unknown)  # type: ignore[arg-type]
