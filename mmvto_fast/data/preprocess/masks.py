"""Morphology on boolean masks."""

from __future__ import annotations

from mmvto_fast.data.preprocess.photos import Mask


def dilated(mask: Mask, radius: int) -> Mask:
    grown = mask.copy()
    for lines in (grown, grown.T):
        for _ in range(radius):
            lines[1:] |= lines[:-1].copy(order="K")
            lines[:-1] |= lines[1:].copy(order="K")
    return grown


def eroded(mask: Mask, radius: int) -> Mask:
    return ~dilated(~mask, radius)
