"""Which of a person's garments a try-on replaces, allowing for the ways in which parsers mix garments up."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from PIL import Image

from mmvto_fast.data.preprocess.colours import colour_bins, colour_likelihood, same_colours
from mmvto_fast.data.preprocess.masks import dilated
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, STRAY_SHARE, Mask, PersonPhoto

OTHER_HALF = {"upper": "lower", "lower": "upper"}
CHEST, WAIST, HIPS, THIGHS = 0.5, 0.8, 1.0, 1.3  # in torso lengths under the neck
OWN_SHARE = 0.2  # a dress that is worn with a top or a bottom has at least this much where that garment is not
ODDS = 20  # a pixel belongs to a garment if its colour is this much likelier there
ROW_SHARE = 1 / 3  # a row belongs to it if this share of its pixels do; a print is narrower


def replaced_kinds(person: PersonPhoto, given: Collection[str]) -> set[str]:
    """The given kinds, and any other whose label may be on the same garment.

    A dress replaces top and bottom too. Either replaces a dress, unless the person clearly wears both.
    """
    if "full" in given:
        return set(GARMENT_PARTS)
    person, replaced = person.thumbnail(), set(given)
    has_dress, levels = person.mask([GARMENT_PARTS["full"]]).any(), person.torso_levels()
    for kind in given:
        other = OTHER_HALF[kind]
        if person.wears(kind):
            if has_dress and not _wears_dress_too(person, kind):
                replaced.add("full")
            continue
        if has_dress:
            replaced.add("full")
            if person.wears(other) and same_colours(person.garment(other), person.garment("full")):
                replaced.add(other)  # a part of the dress
        own_rows = ~(levels > CHEST) if kind == "upper" else ~(levels < HIPS)  # all, if the pose does not tell
        if not person.wears("full") and _share_in(person, other, own_rows) > STRAY_SHARE:
            replaced.add(other)  # such as a skirt that is labelled as a top
    return replaced


def replaced_pixels(person: PersonPhoto, replaced: Collection[str]) -> Mask:
    """Those kinds of garment, with any part of a top that is labelled as a bottom, or the reverse."""
    pixels = person.mask([GARMENT_PARTS[kind] for kind in replaced])
    for kind, other in OTHER_HALF.items():
        if kind in replaced and other not in replaced and (found := _mislabelled(person.thumbnail(), kind)).any():
            pixels |= person.mask([GARMENT_PARTS[other]]) & np.asarray(
                Image.fromarray(found).resize(person.picture.size)
            )
    return pixels


def _wears_dress_too(person: PersonPhoto, kind: str) -> bool:
    """Under a jacket or over trousers: it has colours of its own, and reaches the other half of the body."""
    levels = person.torso_levels()
    return (
        person.wears("full")
        and _share_in(person, "full", levels > THIGHS if kind == "upper" else levels < WAIST) > OWN_SHARE
        and not same_colours(person.garment(kind), person.garment("full"))
    )


def _share_in(person: PersonPhoto, kind: str, rows: Mask) -> float:
    garment = person.mask([GARMENT_PARTS[kind]])
    return int(garment[rows].sum()) / max(1, int(garment.sum()))


def _mislabelled(person: PersonPhoto, kind: str) -> Mask:
    """Where the other half's label lies on this garment.

    That is on colours of this garment which the other's far end lacks, or on any of its colours where only it belongs.
    """
    own, other = (person.mask([GARMENT_PARTS[each]]) for each in (kind, OTHER_HALF[kind]))
    if not (own.any() and other.any()):
        return np.zeros_like(own)
    share_above = other.sum(1, keepdims=True).cumsum(0) / other.sum()
    far_end = other & (share_above >= 3 / 4 if kind == "upper" else share_above <= 1 / 4)
    odds = (colour_likelihood(person, own, 1) / colour_likelihood(person, far_end, 1))[colour_bins(person.picture)]
    levels = person.torso_levels()[:, None]
    strays = other & (odds > np.where(levels < CHEST if kind == "upper" else levels > THIGHS, 1 / 2, ODDS))
    rows = strays.sum(1, keepdims=True) > ROW_SHARE * other.sum(1, keepdims=True)
    # A garment is in one piece, so rows count only if they join on to its own. Cuffs of its colour do not.
    either = rows | dilated(own.max(1, keepdims=True), 2)
    pieces = np.cumsum(~either, axis=0)
    rows &= np.isin(pieces, pieces[own.any(1)])
    if np.count_nonzero(strays & rows) <= STRAY_SHARE * np.count_nonzero(person.parts):
        return np.zeros_like(own)
    return dilated(strays | rows, 3)
