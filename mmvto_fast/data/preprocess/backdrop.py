"""Finds a garment in a product photo that has a plain ground and no mask."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.data.preprocess.masks import dilated, eroded
from mmvto_fast.data.preprocess.photos import Mask

WORKING_SIDE = 512  # shrinking to this averages JPEG noise away
# In grey levels. White cloth can be as little as 3 off a white ground, while JPEG ringing grows with the contrast.
LEAST_TOLERANCE, TOLERANCE_A_LEVEL_OF_CONTRAST = 2, 0.06
PLAIN_BORDER_SHARE = 0.6  # the garment may touch the rest


def off_backdrop(picture: Image.Image) -> Mask:
    """All but the ground: the pixels of the border's colour that a straight line of that colour joins to an edge.

    White stripes and prints inside the garment therefore stay. So does ground that the garment encloses. A flood fill
    would differ only round corners, and empties a white garment through any gap in its outline.
    """
    small = picture.reduce(math.ceil(max(picture.size) / WORKING_SIDE))
    pixels = np.asarray(small)
    ground_colour = np.median(_border(pixels), axis=0)
    bands = zip(small.split(), ground_colour, strict=True)
    distance = np.maximum.reduce([abs(np.asarray(band, np.int16) - int(level)) for band, level in bands])
    distinct = distance[distance > LEAST_TOLERANCE]
    contrast = distinct.sum() / max(1, len(distinct))
    plain = distance <= max(LEAST_TOLERANCE, round(TOLERANCE_A_LEVEL_OF_CONTRAST * contrast))
    if _border(plain).mean() < PLAIN_BORDER_SHARE:
        raise ValueError("its ground is not one plain colour, so it needs a mask or a transparent ground")

    ground = np.zeros_like(plain)
    for turns in range(4):
        lines = np.rot90(plain, turns)
        in_sight = np.rot90(ground, turns)
        in_sight |= np.logical_and.accumulate(lines, axis=1)
    garment = dilated(eroded(~ground, 1), 1)  # specks of noise would widen the garment's box
    mask = np.asarray(Image.fromarray(garment).resize(picture.size))
    if not mask.any():
        raise ValueError("no garment stands out from its ground")
    return mask


def _border(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
