"""What the labels of each kind of parse map mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmvto_fast.data.preprocess.photos import Joint, Part, PersonPhoto

CHIN = 0.6  # just under it, as a share of the way from the nose to the neck point


class Scheme(NamedTuple):
    label_parts: Mapping[int, Part]
    neck_includes_face: bool = False


def _by_label(part_labels: Mapping[Part, tuple[int, ...]]) -> dict[int, Part]:
    return {label: part for part, labels in part_labels.items() for label in labels}


_CIHP = _by_label(
    {
        Part.BACKGROUND: (0,),
        Part.HEAD: (1, 2, 4, 13),  # hat, hair, sunglasses, face
        Part.NECK: (10,),
        Part.ARMS: (14, 15),
        Part.LEGS: (8, 16, 17),  # socks, legs
        Part.SHOES: (18, 19),
        Part.ACCESSORY: (3, 11),  # glove, scarf
        Part.UPPER: (5, 7),  # upper, coat
        Part.LOWER: (9, 12),  # pants, skirt
        Part.FULL: (6,),
    }
)
_DRESS_CODE = _by_label(
    {
        Part.BACKGROUND: (0,),
        Part.HEAD: (1, 2, 3),  # hat, hair, sunglasses
        Part.NECK: (11,),
        Part.ARMS: (14, 15),
        Part.LEGS: (12, 13),
        Part.SHOES: (9, 10),
        Part.ACCESSORY: (8, 16, 17),  # belt, bag, scarf
        Part.UPPER: (4,),
        Part.LOWER: (5, 6),  # skirt, pants
        Part.FULL: (7,),
    }
)
SCHEMES = {
    "cihp": Scheme(_CIHP),
    "viton_hd": Scheme(_CIHP | {6: Part.UPPER}),  # the set has only tops, some of which its parser calls a dress
    "dress_code": Scheme(_DRESS_CODE, neck_includes_face=True),
}


def separate_face(person: PersonPhoto) -> None:
    """Relabel the neck above the chin as head, in place. Pasting back both would show the garment's neckline."""
    nose, neck = person.keypoints[[Joint.NOSE, Joint.NECK], 1]
    chin = nose + CHIN * (neck - nose)
    above_chin = person.parts if np.isnan(chin) else person.parts[: max(0, round(chin))]
    above_chin[above_chin == Part.NECK.value] = Part.HEAD
