"""The clothing-agnostic image: a grey box over the person, with what a try-on leaves alone pasted back.

A box, because a blank that follows the garment's outline tells the model the garment's shape.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from PIL import Image

from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.masks import dilated
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, GREY, Joint, Mask, Part, PersonPhoto
from mmvto_fast.data.preprocess.replacement import replaced_kinds, replaced_pixels

# Bare skin goes with the garments that could cover it: its edge is their neckline, cuff or hem.
SKIN_UNDER = {"upper": {Part.NECK, Part.ARMS}, "lower": {Part.LEGS}, "full": {Part.NECK, Part.ARMS, Part.LEGS}}
# As shares of the height of the person's box:
BOX_MARGIN = 0.015  # covers cloth that the parser took for background
PARSE_ERROR = 0.005  # pixels this near a replaced garment may have its colour, whatever their label
# As a share of the forearm or of the shoulders' width, whichever is longer, since either can be foreshortened:
HAND_LENGTH = 0.75


def agnostic_image(person: PersonPhoto, given: Collection[str]) -> Image.Image:
    """Hide what garments of the `given` kinds replace. The result has the photo's size."""
    replaced = replaced_kinds(person, given)
    box = Box.around(person.parts)
    margin, parse_error = math.ceil(BOX_MARGIN * box.size[1]), round(PARSE_ERROR * box.size[1])
    garments = {GARMENT_PARTS[kind] for kind in replaced}
    hidden = garments.union([Part.BACKGROUND], *(SKIN_UNDER[kind] for kind in replaced))
    kept = person.mask(set(Part) - hidden) | _hands(person)
    kept &= ~dilated(replaced_pixels(person, replaced), parse_error)

    blank = box.grown(margin, margin).clipped(person.picture.size)
    agnostic = person.picture.copy()
    agnostic.paste(GREY, blank, Image.fromarray(~kept[blank.slices]))
    return agnostic


def _hands(person: PersonPhoto) -> Mask:
    """Arm pixels in the half disc beyond each wrist. Without its wrist and elbow, a hand is not kept."""
    points = person.keypoints
    shoulder_width = math.dist(points[Joint.RIGHT_SHOULDER], points[Joint.LEFT_SHOULDER])
    hands = np.zeros(person.parts.shape, np.bool_)
    for elbow, wrist in points[[[Joint.RIGHT_ELBOW, Joint.RIGHT_WRIST], [Joint.LEFT_ELBOW, Joint.LEFT_WRIST]]]:
        forearm = wrist - elbow
        if np.isnan(forearm).any():
            continue
        reach = math.ceil(HAND_LENGTH * np.fmax(math.hypot(*forearm), shoulder_width))
        x, y = map(round, wrist)
        near = Box(x, y, x, y).grown(reach, reach).clipped(person.picture.size)
        if min(near.size) > 0:
            dy, dx = np.ogrid[near.top - y : near.bottom - y, near.left - x : near.right - x]
            hands[near.slices] |= (dx**2 < reach**2 - dy**2) & (dx * forearm[0] > -dy * forearm[1])
    return hands & person.mask([Part.ARMS])
