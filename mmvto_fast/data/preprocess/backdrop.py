"""Finds a garment in a product photo that has a studio backdrop and no mask.

Cloth is what differs strongly from the fitted backdrop, or faintly, as white cloth does. A soft shadow is faint too,
but it is small beside the garment and has no sharp outline.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.data.preprocess.masks import border, dilated, eroded
from mmvto_fast.data.preprocess.photos import Mask
from mmvto_fast.data.preprocess.shading import BACKDROP_BORDER_SHARE, fit_backdrop

WORKING_SIDE = 512  # shrinking to this averages JPEG noise away
# Distances from the backdrop are in quarters of a grey level, so that a byte holds those that matter.
FAINT, STRONG = 7, 56
PALE_SHARE = 0.5  # of the rest; a garment with more cloth that is faint, or a little lighter than the backdrop, is pale
STRIPES_SHARE = 0.1
SHARP = 0.7  # an outline is sharp if this share of its contrast within 9 pixels lies within 3
TEAR = 0.02  # a pale garment's tears are mended up to twice this share of the photo's side
RIGHT, LEFT, UP, DOWN = 0, 2, 3, 1  # as `np.rot90` counts the turns that make each direction run along a row
UP_A_GAP = (RIGHT, LEFT, UP) * 2  # such as that under a sleeve; a path that went down would empty a white collar


def off_backdrop(picture: Image.Image) -> Mask:
    """All but the backdrop: the pixels of its colour that a path of that colour joins to an edge of the photo.

    White prints inside the garment therefore stay. So does backdrop that the garment encloses. For a pale garment the
    paths are straight, because a flood would empty it through any gap in its outline.
    """
    small = picture.reduce(math.ceil(max(picture.size) / WORKING_SIDE))
    pixels = np.stack([np.asarray(band) for band in small.split()]).astype(np.float32)
    pixels -= fit_backdrop(pixels)
    pixels *= 4
    residual = pixels.astype(np.int16)
    distance = abs(residual).max(0).clip(max=255).astype(np.uint8)
    if border(distance <= STRONG).mean() < BACKDROP_BORDER_SHARE:
        raise ValueError("its backdrop is not plain or smoothly shaded, so it needs a mask or a transparent backdrop")

    strong = distance > STRONG
    mean = _mean_distance(residual, ~dilated(strong, 1))
    faint = _opened((mean > _above_noise(mean)) & (mean > dilated(mean, 2) // 2), 2)  # an edge is at half its height
    pale = faint | strong & (residual.min(0) > 0) & (distance < 255)
    if np.count_nonzero(pale) > PALE_SHARE * np.count_nonzero(strong & ~pale):
        # Hems are too thin for the means. Beside a dark pixel, such a line is JPEG ringing.
        hems = (distance > _above_noise(distance)) & dilated(faint, 6) & ~dilated(distance == 255, 8)
        cloth = _closed(strong | faint & (distance > FAINT // 2) | _opened(hems, 1), 1)
        garment = _closed(_opened(~_reached(~cloth, ()), 1), round(TEAR * max(small.size)))
    else:
        cloth = strong & (distance > dilated(distance, 1) // 3)  # without the blurred fringe
        if faint.any() and _is_cloth(faint, mean, strong):
            cloth |= dilated(faint, 2) & _closed(strong | faint, 1)
        garment = _opened(~_reached(~cloth, UP_A_GAP), 1)  # specks of noise would widen the garment's box
    mask = np.asarray(Image.fromarray(garment).resize(picture.size))
    if not mask.any():
        raise ValueError("no garment stands out from its backdrop")
    return mask


def _above_noise(distance: NDArray[np.uint8]) -> int:
    return max(FAINT, round(3.5 * np.median(border(distance))))


def _mean_distance(residual: NDArray[np.int16], counted: Mask) -> NDArray[np.uint8]:
    """The distance of the mean of the counted pixels among 5×5, in which noise and JPEG ringing cancel."""
    sums, counts = _box_sum(residual * counted), _box_sum(counted.astype(np.int16))
    return np.divide(abs(sums).max(0), counts.clip(min=9), dtype=np.float32).astype(np.uint8)


def _box_sum(values: NDArray[np.int16]) -> NDArray[np.int16]:
    for _ in range(2):
        sums = values.copy(order="K")
        for shift in (1, 2):
            sums[..., shift:] += values[..., :-shift]
            sums[..., :-shift] += values[..., shift:]
        values = sums.swapaxes(-1, -2)
    return values


def _is_cloth(faint: Mask, mean: NDArray[np.uint8], strong: Mask) -> bool:
    outline = faint & ~eroded(faint, 1) & ~dilated(strong, 5)
    if not outline.any():  # white stripes, or else the gaps under the sleeves, where the fit is least sure
        return bool(faint.sum() > STRIPES_SHARE * strong.sum())
    near, far = ((dilated(mean, radius) - ~dilated(~mean, radius))[outline] for radius in (3, 9))
    return bool(near.sum() >= SHARP * far.sum())


def _opened(mask: Mask, radius: int) -> Mask:
    return dilated(eroded(mask, radius), radius)


def _closed(mask: Mask, radius: int) -> Mask:
    return eroded(dilated(np.pad(mask, radius + 1), radius), radius)[radius + 1 : -radius - 1, radius + 1 : -radius - 1]


def _reached(clear: Mask, moves: Sequence[int]) -> Mask:
    """The clear pixels that a straight line from the border reaches; unless it went down, `moves` may follow it."""

    def in_sight(direction: int) -> Mask:
        return np.rot90(np.logical_and.accumulate(np.rot90(clear, direction), axis=1), -direction)

    reached = in_sight(RIGHT) | in_sight(LEFT) | in_sight(UP)
    for direction in moves:
        lines, seeds = np.rot90(clear, direction), np.rot90(reached, direction)
        places = np.arange(1, lines.shape[1] + 1, dtype=np.int16)
        unfinished = (seeds[:, :-1] & lines[:, 1:] & ~seeds[:, 1:]).any(1)
        last_seed, last_wall = (
            np.maximum.accumulate(each * places, axis=1) for each in (seeds[unfinished], ~lines[unfinished])
        )
        seeds[unfinished] = last_seed > last_wall
    return reached | in_sight(DOWN)
