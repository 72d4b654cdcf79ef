"""Finds the garments in a try-on on a drawn figure, which a segmenter that knows photos cannot read.

Both photos behind the result are annotated. The garments' owner tells which colours each garment has; the wearer tells
which colours are skin and backdrop, and roughly where each garment can lie. A pixel takes the likeliest class.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from mmvto_fast.data.preprocess.agnostic import SKIN_UNDER
from mmvto_fast.data.preprocess.colours import colour_bins, colour_likelihood
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, Labels, Mask, Part, PersonPhoto
from mmvto_fast.data.preprocess.replacement import replaced_kinds

UNLIKELY_PLACE = 0.002  # the prior of a garment far from where the wearer's body would put it
# Standard deviations, as shares of the picture's height.
PLACE_BLUR, VOTE_BLUR = 0.025, 0.004
LEAST_BLUR = 0.75  # pixels; less would let stray pixels through in a small picture


def parse_try_on(result: Image.Image, wearer: PersonPhoto, owner: PersonPhoto, kinds: Collection[str]) -> Labels:
    """The `Part` of each of these kinds of garment in `result`, and 0 elsewhere. Both people are `framed` like it."""
    replaced = {GARMENT_PARTS[kind] for kind in replaced_kinds(wearer, kinds)}
    rest = ~wearer.mask(replaced)
    classes = {Part.BACKGROUND: (rest, colour_likelihood(wearer, rest))}
    for kind in kinds:
        # A dress lies where top and bottom do.
        in_its_place = replaced if kind == "full" else replaced & {GARMENT_PARTS[kind], Part.FULL}
        colours = colour_likelihood(owner, owner.mask([GARMENT_PARTS[kind]]))
        classes[GARMENT_PARTS[kind]] = wearer.mask(in_its_place | SKIN_UNDER[kind]), colours

    bins = colour_bins(result)
    odds = np.stack(
        [(_blurred(place, PLACE_BLUR) + UNLIKELY_PLACE) * colours[bins] for place, colours in classes.values()]
    )
    votes = np.stack([_blurred(share, VOTE_BLUR) for share in odds / odds.sum(0)])
    parts = np.array(list(classes), np.uint8)[votes.argmax(0)]
    parts[wearer.mask({Part.HEAD, Part.SHOES, Part.ACCESSORY, *GARMENT_PARTS.values()} - replaced)] = Part.BACKGROUND
    return parts


def _blurred(shares: Mask | NDArray[np.float32], spread: float) -> NDArray[np.float32]:
    levels = Image.fromarray((shares * 255.0).round().astype(np.uint8))
    blur = ImageFilter.GaussianBlur(max(LEAST_BLUR, spread * levels.height))
    return np.asarray(levels.filter(blur), np.float32) / np.float32(255)
