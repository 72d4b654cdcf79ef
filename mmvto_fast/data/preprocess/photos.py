"""Photos and their annotations, in the one form that every source hands to preprocessing."""

from __future__ import annotations

import math
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.model.conditions import NUM_KEYPOINTS

Mask = NDArray[np.bool_]  # [H, W]
Labels = NDArray[np.uint8]  # [H, W]
Keypoints = NDArray[np.float32]  # [18, 2], x and y in pixels, NaN where missing

GREY = (128, 128, 128)  # as near to the model's 0 as a byte gets
STRAY_SHARE = 0.01  # of a person; less than this with a garment's label is taken for a slip of the parser
THUMBNAIL_SIDE = 192
# For a photo without hips, the torso's length in shoulder widths, and in distances from nose to neck.
TORSO_PROPORTIONS = (1.7, 2.2)


class Part(IntEnum):
    """The classes of a parse map that preprocessing tells apart. A reader maps its data set's labels onto them."""

    BACKGROUND = 0
    HEAD = 1
    NECK = 2  # with whatever else of the torso is bare
    ARMS = 3  # with the hands, for which no public parser has a class
    LEGS = 4
    SHOES = 5
    ACCESSORY = 6
    UPPER = 7
    LOWER = 8
    FULL = 9


GARMENT_PARTS = {"upper": Part.UPPER, "lower": Part.LOWER, "full": Part.FULL}


class Joint(IntEnum):
    """The rows of a pose. Right and left are the person's own."""

    NOSE = 0
    NECK = 1
    RIGHT_SHOULDER = 2
    RIGHT_ELBOW = 3
    RIGHT_WRIST = 4
    LEFT_SHOULDER = 5
    LEFT_ELBOW = 6
    LEFT_WRIST = 7
    RIGHT_HIP = 8
    RIGHT_KNEE = 9
    RIGHT_ANKLE = 10
    LEFT_HIP = 11
    LEFT_KNEE = 12
    LEFT_ANKLE = 13
    RIGHT_EYE = 14
    LEFT_EYE = 15
    RIGHT_EAR = 16
    LEFT_EAR = 17


class GarmentPhoto(NamedTuple):
    """An RGB picture, where the garment is in it, and the pose of whoever wears it."""

    picture: Image.Image
    mask: Mask
    keypoints: Keypoints

    @classmethod
    def lay_flat(cls, picture: Image.Image, mask: Mask) -> GarmentPhoto:
        return cls(picture, mask, np.full((NUM_KEYPOINTS, 2), np.nan, np.float32))


class PersonPhoto(NamedTuple):
    """An RGB picture, its `Part` at each pixel, and the person's pose."""

    picture: Image.Image
    parts: Labels
    keypoints: Keypoints

    def mask(self, parts: Collection[Part]) -> Mask:
        found = np.zeros(self.parts.shape, np.bool_)
        for part in parts:
            found |= self.parts == part.value  # a plain int keeps the comparison in uint8
        return found

    def wears(self, kind: str) -> bool:
        area = np.count_nonzero(self.parts == GARMENT_PARTS[kind].value)
        return bool(area > STRAY_SHARE * np.count_nonzero(self.parts))

    def thumbnail(self) -> PersonPhoto:
        """Every n-th pixel, for questions about whole garments."""
        stride, parts = _stride(self.parts), thinned(self.parts)
        offset = (1 - stride) / 2  # Pillow maps pixel centres
        affine = (stride, 0, offset, 0, stride, offset)
        picture = self.picture.transform((parts.shape[1], parts.shape[0]), Image.Transform.AFFINE, affine)
        return PersonPhoto(picture, parts, self.keypoints / np.float32(stride))

    def torso_levels(self) -> NDArray[np.floating]:
        """Each row's place, from 0 at the neck to 1 at the hips; NaN unless the pose shows an upright torso."""
        neck, hips = self.keypoints[Joint.NECK, 1], self.keypoints[[Joint.RIGHT_HIP, Joint.LEFT_HIP], 1]
        spans = self.keypoints[[Joint.RIGHT_SHOULDER, Joint.NOSE]] - self.keypoints[[Joint.LEFT_SHOULDER, Joint.NECK]]
        estimate = np.fmax.reduce(np.hypot(*spans.T) * TORSO_PROPORTIONS)
        length = estimate if np.isnan(hips).all() else np.nanmean(hips) - neck
        return (np.arange(len(self.parts)) - neck) / (length if length > 1 else np.nan)

    def garment(self, kind: str) -> GarmentPhoto:
        """The garment of this kind as the person wears it."""
        return GarmentPhoto(self.picture, self.mask([GARMENT_PARTS[kind]]), self.keypoints)


def thinned(labels: Labels) -> Labels:
    """The pixels that `PersonPhoto.thumbnail` takes."""
    return np.ascontiguousarray(labels[:: _stride(labels), :: _stride(labels)])


def _stride(labels: Labels) -> int:
    return math.ceil(max(labels.shape) / THUMBNAIL_SIDE)
