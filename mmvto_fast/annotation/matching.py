"""Whether two photos show the same garment, by DINOv2's features of their patches (the paper's section 3.1).

One vector for a whole garment takes any two black T-shirts for the same. So each patch finds its best match in the
other photo, and those count most that are least like the rest of their garment: prints, necklines and trim. The
features hardly see colour, so colours that differ veto a match.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmvto_fast.annotation.models import Models
from mmvto_fast.data.preprocess import colours
from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import GREY, GarmentPhoto

SIDE = 448
MIN_SIMILARITY = 0.73  # chosen on VITON-HD's training photos; docs/annotation.md has its error rates


class Appearance(NamedTuple):
    patches: Tensor  # [count, D], each of length 1
    colours: Tensor


def appearance(models: Models, garment: GarmentPhoto) -> Appearance:
    box, mask = Box.around(garment.mask), Image.fromarray(garment.mask).convert("L")
    on_grey = Image.composite(garment.picture, Image.new("RGB", mask.size, GREY), mask)
    features = models.patch_features(on_grey.crop(box).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    cover = torch.from_numpy(np.array(mask.crop(box).resize(list(features.shape[:2]), Image.Resampling.BOX)))
    patches = features[cover >= 0.95 * cover.max()]
    return Appearance(F.normalize(patches, dim=1), torch.from_numpy(colours.embedding(garment)))


def similarity(first: Appearance, second: Appearance) -> float:
    if first.colours @ second.colours < colours.MIN_SIMILARITY:
        return 0.0
    cosines = first.patches @ second.patches.T
    return float(_weighted(cosines.amax(1), first.patches) + _weighted(cosines.amax(0), second.patches)) / 2


def same_garment(first: Appearance, second: Appearance) -> bool:
    return similarity(first, second) >= MIN_SIMILARITY


def _weighted(values: Tensor, patches: Tensor) -> Tensor:
    weights = (1 - patches @ F.normalize(patches.mean(0), dim=0)).clamp(min=1e-3) ** 3
    return values @ weights / weights.sum()
