"""Paints outlined, patterned shapes into a picture and its parse map at once.

A point is the complex number x + iy in shares of the picture's height, so that a rotation is a product.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import Mask, Part

Colour = tuple[int, int, int]
Wave = NDArray[np.floating]

OUTLINE = 0.002
UNIT_CIRCLE = [cmath.rect(1, math.tau * step / 32) for step in range(32)]
# Where the accent colour goes, from two triangle waves in [0, 1] that run across and along the cloth.
MOTIFS: dict[str, Callable[[Wave, Wave], Mask] | None] = {
    "plain": None,
    "hoops": lambda across, along: along < 0.4,
    "stripes": lambda across, along: across < 0.35,
    "checks": lambda across, along: (across < 0.5) ^ (along < 0.5),
    "grid": lambda across, along: np.minimum(across, along) < 0.18,
    "dots": lambda across, along: across**2 + along**2 < 0.3,
    "diamonds": lambda across, along: across + along < 0.75,
    "zigzags": lambda across, along: abs(along - 0.5 * across - 0.25) < 0.16,
}


class Fabric(NamedTuple):
    ground: Colour
    accent: Colour = (0, 0, 0)
    motif: str = "plain"
    period: float = 1.0


class Panel(NamedTuple):
    """A polygon. Its pattern starts at `origin` and is turned by the unit number `turn`, so it moves with the body."""

    corners: Sequence[complex]
    origin: complex = 0
    turn: complex = 1


def ellipse(centre: complex, half_width: float, half_height: float, turn: complex = 1) -> list[complex]:
    return [centre + turn * complex(half_width * point.real, half_height * point.imag) for point in UNIT_CIRCLE]


def blend(start: Colour, end: Colour, share: float) -> Colour:
    red, green, blue = (round(a + share * (b - a)) for a, b in zip(start, end, strict=True))
    return red, green, blue


class Canvas:
    """A picture twice as high as it is wide."""

    def __init__(self, height: int, backdrop: Colour) -> None:
        self.picture = Image.new("RGB", (height // 2, height), backdrop)
        self.parts = Image.new("L", self.picture.size, Part.BACKGROUND)
        self._picture_pen, self._parts_pen = ImageDraw.Draw(self.picture), ImageDraw.Draw(self.parts)

    def paint(self, part: Part, fabric: Fabric, *panels: Panel) -> None:
        """Paint the panels as one shape: all outlines go down first, so none is left where panels overlap."""
        polygons = [self._to_pixels(panel.corners) for panel in panels]
        edge, width = blend(fabric.ground, (0, 0, 0), 0.4), max(1, round(2 * OUTLINE * self.picture.height))
        for polygon in polygons:
            for pen, ink in ((self._picture_pen, edge), (self._parts_pen, part)):
                pen.line([*polygon, polygon[0]], ink, width)
        for panel, polygon in zip(panels, polygons, strict=True):
            self._picture_pen.polygon(polygon, fabric.ground)
            self._parts_pen.polygon(polygon, part)
            self._print_pattern(fabric, panel, polygon)

    def _to_pixels(self, points: Sequence[complex]) -> list[tuple[int, int]]:
        height = self.picture.height
        return [(int(point.real * height), int(point.imag * height)) for point in points]

    def _print_pattern(self, fabric: Fabric, panel: Panel, polygon: list[tuple[int, int]]) -> None:
        motif = MOTIFS[fabric.motif]
        if motif is None:
            return
        xs, ys = zip(*polygon, strict=True)
        box = Box(min(xs), min(ys), max(xs) + 1, max(ys) + 1)
        inside = Image.new("1", box.size)
        ImageDraw.Draw(inside).polygon([(x - box.left, y - box.top) for x, y in polygon], 1)

        origin, step = panel.origin * self.picture.height, 1 / (panel.turn * fabric.period * self.picture.height)
        x = np.arange(box.left, box.right, dtype=np.float32) - origin.real
        y = np.arange(box.top, box.bottom, dtype=np.float32)[:, None] - origin.imag
        across, along = x * step.real - y * step.imag, x * step.imag + y * step.real
        accented = motif(2 * abs(across - np.rint(across)), 2 * abs(along - np.rint(along)))
        self.picture.paste(fabric.accent, box, Image.fromarray(accented & np.asarray(inside)))
