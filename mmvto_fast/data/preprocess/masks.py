"""Morphology on boolean masks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def dilated(values: NDArray[Any], radius: int) -> NDArray[Any]:
    """The maximum over a square. Each pass doubles the reach, so a large photo's radius costs few more."""
    grown = values.copy()
    for lines in (grown, grown.T):
        reach = 0
        while shift := min(reach + 1, radius - reach):
            np.maximum(lines[shift:], lines[:-shift].copy(order="K"), out=lines[shift:])
            np.maximum(lines[:-shift], lines[shift:].copy(order="K"), out=lines[:-shift])
            reach += shift
    return grown


def eroded(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    return ~dilated(~mask, radius)


def border(pixels: NDArray[Any]) -> NDArray[Any]:
    """The first and last rows and columns, end to end."""
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
