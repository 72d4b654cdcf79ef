"""The plain phrases that describe a layout.

A phrase is looked up by its words in any order, once fillers are dropped and synonyms merged, so "tuck in the shirt"
and "tucked-in top" are one entry. Every other word counts: a negation is in the table, or the phrase is refused.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from mmvto_fast.data.layout.questions import Closed, Outer, Rolled, Sleeve, Tucked
from mmvto_fast.formats import brief


class Claim(NamedTuple):
    """That a question has one of these answers: the first, unless another claim rules it out."""

    question: str
    answers: tuple[IntEnum, ...]


UNDERSTOOD = (
    "sleeveless",
    "short sleeves",
    "middle sleeves",
    "long sleeves",
    "rolled sleeves",
    "sleeves rolled down",
    "shirt tucked in",
    "shirt tucked out",
    "no top",
    "jacket",
    "no jacket",
    "jacket closed",
    "jacket open",
)

_FILLERS = frozenset({"a", "an", "the", "his", "her", "their", "is", "are", "do", "wear", "wearing", "worn", "please"})
_SYNONYMS = {
    "not": "isnt arent dont",
    "no": "without",
    "sleeve": "sleeves sleeved",
    "middle": "mid medium",
    "roll": "rolled",
    "unroll": "unrolled",
    "shirt": "top tshirt tee blouse sweater",
    "tuck": "tucked",
    "untuck": "untucked",
    "jacket": "coat blazer cardigan outerwear",
    "close": "closed zip zipped button buttoned",
    "open": "opened unzip unzipped unbutton unbuttoned",
}
_MERGED = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_COMPOUNDS = {"outer top": "jacket", "t shirt": "shirt", "top garment": "shirt", "three quarter": "middle"}

# What is spoken of, what is said of it, and the claim. A bar separates alternatives, of which one may be empty.
_TABLE = (
    ("|shirt", "sleeveless|no sleeve", Claim("sleeve", (Sleeve.SLEEVELESS,))),
    ("|shirt", "short sleeve", Claim("sleeve", (Sleeve.SHORT,))),
    ("|shirt", "middle sleeve|middle length sleeve", Claim("sleeve", (Sleeve.MIDDLE,))),
    ("|shirt", "long sleeve", Claim("sleeve", (Sleeve.LONG,))),
    ("|sleeve|long sleeve|shirt sleeve", "roll|roll up", Claim("rolled", (Rolled.YES,))),
    ("|sleeve|long sleeve|shirt sleeve", "roll down|unroll", Claim("rolled", (Rolled.NO,))),
    ("sleeve|long sleeve", "down", Claim("rolled", (Rolled.NO,))),
    ("long sleeve", "not roll|not roll up", Claim("rolled", (Rolled.NO,))),
    ("|sleeve", "not roll|not roll up|no roll|no roll up", Claim("rolled", (Rolled.NO, Rolled.SLEEVE_NOT_LONG))),
    ("|shirt", "tuck|tuck in", Claim("tucked", (Tucked.YES,))),
    ("|shirt", "tuck out|untuck|not tuck|not tuck in", Claim("tucked", (Tucked.NO,))),
    ("shirt", "no|not", Claim("tucked", (Tucked.NO_TOP,))),
    ("jacket", "|on", Claim("outer", (Outer.YES,))),
    ("jacket", "no|not|off", Claim("outer", (Outer.NO,))),
    ("jacket", "close|close up|not open", Claim("closed", (Closed.YES,))),
    ("jacket", "open|open up|not close|not close up", Claim("closed", (Closed.NO,))),
)


def words(text: str) -> str:
    """Lower case, with single spaces for hyphens, brackets, quotes and the like. Other symbols stay."""
    text = re.sub("['\u2019]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(re.sub('[-_.?!()"\u2010-\u2015\u201c\u201d]', " ", text).split())


def _key(phrase: str) -> tuple[str, ...]:
    text = f" {words(phrase)} "
    for compound, word in _COMPOUNDS.items():
        text = text.replace(f" {compound} ", f" {word} ")
    return tuple(sorted(_MERGED.get(word, word) for word in text.split() if word not in _FILLERS))


_CLAIMS = {
    _key(f"{subject} {state}"): claim
    for subjects, states, claim in _TABLE
    for subject, state in product(subjects.split("|"), states.split("|"))
}


def phrase_claims(text: str) -> Iterator[Claim]:
    """What each phrase of a clause such as "jacket open and sleeves rolled" claims."""
    for phrase in re.split(r"[.&+]|\b(?:and|with|but)\b", text, flags=re.IGNORECASE):
        if key := _key(phrase):
            if key not in _CLAIMS:
                raise ValueError(f"has the unknown phrase {brief(phrase.strip())}")
            yield _CLAIMS[key]
