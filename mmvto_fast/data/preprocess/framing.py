"""Choosing the window of a photo that the model sees, and moving pixels and keypoints into it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmvto_fast.data.preprocess.photos import Keypoints, Labels, Mask
from mmvto_fast.model.conditions import MISSING_POINT

MARGIN = 0.02  # left free on each side of what is fitted, as a share of its size
MAX_WINDOW_PIXELS = 2**26  # a larger window, such as a long thin photo's, is shrunk before it is padded


class Box(NamedTuple):
    """Whole pixels, right and bottom excluded. It may reach outside the picture."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, mask: Mask | Labels) -> Box:
        """The tightest box round the non-zero pixels, of which there must be one."""
        columns, rows = np.flatnonzero(mask.max(axis=0)), np.flatnonzero(mask.max(axis=1))
        return cls(int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def grown(self, x: int, y: int) -> Box:
        return Box(self.left - x, self.top - y, self.right + x, self.bottom + y)

    def with_margin(self) -> Box:
        return self.grown(*(math.ceil(MARGIN * side) for side in self.size))

    def clipped(self, size: tuple[int, int]) -> Box:
        return Box(max(self.left, 0), max(self.top, 0), min(self.right, size[0]), min(self.bottom, size[1]))


class Frame(NamedTuple):
    """A window of a photo, and the (height, width) that it is scaled to."""

    window: Box
    resolution: tuple[int, int]

    @classmethod
    def for_garment(cls, garment: Box, resolution: tuple[int, int]) -> Frame:
        """The smallest window that holds the garment, centred on it."""
        return cls(_centred_window(garment.with_margin(), resolution), resolution)

    @classmethod
    def for_person(cls, person: Box, photo_size: tuple[int, int], resolution: tuple[int, int]) -> Frame:
        """The largest crop of the photo round the person, or a padded window if no crop holds all of them."""
        photo_width, photo_height = photo_size
        crop_scale = min(photo_height / resolution[0], photo_width / resolution[1])
        centred = _centred_window(person.with_margin().clipped(photo_size), resolution, crop_scale)
        width, height = centred.size
        left = _clamp(centred.left, 0, photo_width - width)
        top = _clamp(centred.top, 0, photo_height - height)
        if height > photo_height:
            # Photos mostly end at the thighs, so pad above; but a head that the photo cuts stays at the edge.
            top = photo_height - height if person.top > 0 else 0
        return cls(Box(left, top, left + width, top + height), resolution)

    def picture(self, picture: Image.Image, padding: tuple[int, ...]) -> Tensor:
        """[H, W, 3] uint8, in the `padding` colour where the window leaves the picture."""
        shrink = math.ceil(math.sqrt(math.prod(self.window.size) / MAX_WINDOW_PIXELS))
        left, top, width, height = (round(value / shrink) for value in (*self.window[:2], *self.window.size))
        padded = Image.new("RGB", (max(1, width), max(1, height)), padding)
        padded.paste(picture.reduce(shrink) if shrink > 1 else picture, (-left, -top))
        # The same filter as Pillow's, but vectorised for channels-last uint8. At equal sizes it only copies.
        planes = torch.from_numpy(np.array(padded))[None].permute(0, 3, 1, 2)
        return F.interpolate(planes, self.resolution, mode="bilinear", antialias=True)[0].permute(1, 2, 0)

    def without_padding(self, photo_size: tuple[int, int]) -> Box:
        """The pixels of the framed picture that lie wholly on the photo."""
        scale = np.divide(self.resolution[::-1], self.window.size)
        first, last = (np.reshape(self.window.clipped(photo_size), (2, 2)) - self.window[:2]) * scale
        return Box(*np.ceil(first - 1e-6).astype(int).tolist(), *np.floor(last + 1e-6).astype(int).tolist())

    def pose(self, keypoints: Keypoints) -> Keypoints:
        """Coordinates in [0, 1], and -1 for points that are missing or outside the window."""
        moved = (keypoints - self.window[:2]) / self.window.size
        inside = ((moved >= 0) & (moved <= 1)).all(axis=1, keepdims=True)
        return np.where(inside, moved, MISSING_POINT).astype(np.float32)


def _centred_window(content: Box, resolution: tuple[int, int], least_scale: float = 0) -> Box:
    scale = max(content.size[1] / resolution[0], content.size[0] / resolution[1], least_scale)
    height, width = (max(1, round(side * scale)) for side in resolution)
    left, top = (content.left + content.right - width) // 2, (content.top + content.bottom - height) // 2
    return Box(left, top, left + width, top + height)


def _clamp(value: int, one_end: int, other_end: int) -> int:
    return sorted((value, one_end, other_end))[1]
