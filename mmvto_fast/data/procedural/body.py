"""The geometry of a figure in a stance: its joints, and the outlines that skin and cloth follow."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmvto_fast.data.procedural.canvas import Panel, ellipse
from mmvto_fast.data.procedural.scene import Figure, Stance

SIDES = (-1, 1)  # the figure faces us, so its right comes first and is on our left
FLOOR = 0.975
# Levels on the torso, downwards from the hip joints, for a stature of 1.
COLLAR, SHOULDERS, WAIST, CROTCH = -0.335, -0.294, -0.1, 0.035
TORSO_LEVELS = (COLLAR, -0.317, -0.29, -0.23, -0.16, WAIST, -0.03, CROTCH)
TORSO_HALF_WIDTHS = (0.028, 0.078, 0.086, 0.074, 0.065, 0.063, 0.08, 0.085)
EYE, EAR, NOSE = 0.017 - 0.002j, 0.042 + 0.004j, 0.014j  # from the middle of the head


class Limb(NamedTuple):
    """Two bones. A position on it runs from 0 at the root, through 1 at the elbow or knee, to 2 at the end."""

    joints: tuple[complex, complex, complex]
    radii: tuple[float, float, float]

    def point(self, position: float) -> complex:
        return _interpolate(self.joints, position)

    def radius(self, position: float) -> float:
        return _interpolate(self.radii, position).real

    def turn(self, position: float) -> complex:
        """The rotation from straight down to the bone at this position."""
        bone = self.joints[2] - self.joints[1] if position >= 1 else self.joints[1] - self.joints[0]
        return bone / abs(bone) / 1j

    def panels(self, start: float, end: float, ease: float = 0) -> list[Panel]:
        """A tube between two positions, `ease` wider than the limb: round at the joints and cut straight elsewhere."""
        panels = []
        for bone in (0, 1):
            first, last = max(start, bone), min(end, bone + 1)
            if first >= last:
                continue
            root, turn = self.joints[bone], self.turn(bone)
            if first == bone:
                panels.append(Panel(ellipse(root, self.radii[bone] + ease, self.radii[bone] + ease), root, turn))
            ends = ((first, -1), (first, 1), (last, 1), (last, -1))
            corners = [self.point(at) + side * turn * (self.radius(at) + ease) for at, side in ends]
            panels.append(Panel(corners, root, turn))
        return panels


class Body:
    def __init__(self, figure: Figure, stance: Stance) -> None:
        self.stature, self.build = figure.stature, figure.build
        self.pelvis = complex(0.25 + stance.shift, FLOOR - 0.465 * self.stature)
        self.turn = cmath.rect(1, stance.lean)
        self.head_turn = cmath.rect(1, stance.lean + stance.head_tilt)
        self.arms = [
            self._limb(complex(0.08 * side, SHOULDERS), side, angles, (0.15, 0.13), (0.021, 0.018, 0.013))
            for side, angles in zip(SIDES, stance.arms, strict=True)
        ]
        self.legs = [
            self._limb(complex(0.043 * side, 0), side, angles, (0.22, 0.21), (0.039, 0.027, 0.016))
            for side, angles in zip(SIDES, stance.legs, strict=True)
        ]

    def on_torso(self, offset: complex) -> complex:
        return self.pelvis + offset * self.turn * self.stature

    def on_head(self, offset: complex) -> complex:
        return self.on_torso(COLLAR * 1j) + (offset - 0.072j) * self.head_turn * self.stature

    def flank(self, side: int, top: float, bottom: float, ease: float = 0) -> list[complex]:
        """One side of the torso's outline between two levels, from the top down."""
        levels = [top, *(level for level in TORSO_LEVELS if top < level < bottom), bottom]
        # Build shows below the shoulders only, so that the arms stay attached.
        girth = np.interp(levels, (SHOULDERS, -0.16, WAIST, CROTCH), (1, self.build, self.build, self.build**0.6))
        half_widths = np.interp(levels, TORSO_LEVELS, TORSO_HALF_WIDTHS) * girth + ease
        return [self.on_torso(complex(side * x, y)) for x, y in zip(half_widths, levels, strict=True)]

    def panel(self, corners: Sequence[complex]) -> Panel:
        """A panel whose pattern moves with the torso."""
        return Panel(corners, self.on_torso(COLLAR * 1j), self.turn)

    def joints(self) -> list[complex]:
        """The 18 keypoints, in the order of `Joint`."""
        limbs = [joint for limb in (*self.arms, *self.legs) for joint in limb.joints]
        face = [self.on_head(complex(side * point.real, point.imag)) for point in (EYE, EAR) for side in SIDES]
        return [self.on_head(NOSE), self.on_torso(SHOULDERS * 1j), *limbs, *face]

    def _limb(
        self, root: complex, side: int, angles: Sequence[float], lengths: Sequence[float], radii: Sequence[float]
    ) -> Limb:
        upper, lower = (1j * cmath.rect(self.stature * lengths[bone], -side * angles[bone]) for bone in (0, 1))
        start, girth = self.on_torso(root), self.stature * self.build
        return Limb(
            (start, start + upper, start + upper + lower), (radii[0] * girth, radii[1] * girth, radii[2] * self.stature)
        )


def _interpolate(values: Sequence[complex], position: float) -> complex:
    bone = int(position >= 1)
    return values[bone] + (position - bone) * (values[bone + 1] - values[bone])
