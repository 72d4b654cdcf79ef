"""What the labels of each kind of parse map mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from mmvto_fast.data.pictures import to_parts
from mmvto_fast.data.preprocess.photos import (
    GARMENT_PARTS,
    STRAY_SHARE,
    Joint,
    Keypoints,
    Labels,
    Part,
    PersonPhoto,
    thinned,
)

CHIN = 0.6  # just under it, as a share of the way from the nose to the neck point
# Shares of a person, and of their chest, that no true parse map reaches.
MOST_SUNGLASSES, MOST_SHOES, MOST_MISPLACED_ON_CHEST = 0.05, 1 / 3, 0.8
LEAST_CHEST = 0.03  # of a person; seen from the side, hair can cover all that shows of it


class Scheme(NamedTuple):
    label_parts: Mapping[int, Part]
    face: int
    sunglasses: int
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
    "cihp": Scheme(_CIHP, face=13, sunglasses=4),
    # The set has only tops, some of which its parser calls a dress.
    "viton_hd": Scheme(_CIHP | {6: Part.UPPER}, face=13, sunglasses=4),
    "dress_code": Scheme(_DRESS_CODE, face=11, sunglasses=3, neck_includes_face=True),
}


def parsed_person(picture: Image.Image, labels: Labels, keypoints: Keypoints, name: str) -> PersonPhoto:
    """Refuses `labels` that make no person in the named scheme: in the wrong one, a top would be kept as a head."""
    scheme = SCHEMES[name]
    person = PersonPhoto(picture, to_parts(labels, scheme.label_parts), keypoints)
    if oddity := _oddity(person.thumbnail(), thinned(labels), scheme):
        raise ValueError(
            f"going by the {name} labels, {oddity}; are they of another scheme? cihp has 20 labels, with the top at 5, "
            "and dress_code has ATR's 18, with the top at 4"
        )
    if scheme.neck_includes_face:
        separate_face(person)
    return person


def _oddity(person: PersonPhoto, labels: Labels, scheme: Scheme) -> str | None:
    area = int(np.count_nonzero(labels))
    if np.count_nonzero(labels == scheme.sunglasses) > MOST_SUNGLASSES * area:
        return "sunglasses cover much of the person"
    if np.count_nonzero(person.mask([Part.SHOES])) > MOST_SHOES * area:
        return "shoes cover much of the person"

    garments, face, legs = (
        mask.nonzero()[0]
        for mask in (person.mask(GARMENT_PARTS.values()), labels == scheme.face, person.mask([Part.LEGS]))
    )
    if len(garments) > STRAY_SHARE * area:
        top, bottom = np.quantile(garments, (0.05, 0.9))
        if np.count_nonzero(face > bottom) > max(STRAY_SHARE * area, len(face) / 2):
            return "the face is below the clothes"
        if np.count_nonzero(legs < top) > STRAY_SHARE * area and not (face < top).any():
            return "a leg is above the clothes"

    left, right = np.sort(person.keypoints[[Joint.RIGHT_SHOULDER, Joint.LEFT_SHOULDER], 0])
    columns, levels = np.arange(labels.shape[1]), person.torso_levels()
    chest = np.ix_((levels > 0.15) & (levels < 0.6), (columns > left) & (columns < right))
    misplaced = np.count_nonzero(person.mask([Part.HEAD, Part.ACCESSORY, Part.SHOES, Part.LOWER])[chest])
    if misplaced > max(LEAST_CHEST * area, MOST_MISPLACED_ON_CHEST * np.count_nonzero(labels[chest])):
        return "the chest is neither a top, a dress nor bare"
    return None


def separate_face(person: PersonPhoto) -> None:
    """Relabel the neck above the chin as head, in place. Pasting back both would show the garment's neckline."""
    nose, neck = person.keypoints[[Joint.NOSE, Joint.NECK], 1]
    chin = nose + CHIN * (neck - nose)
    above_chin = person.parts if np.isnan(chin) else person.parts[: max(0, round(chin))]
    above_chin[above_chin == Part.NECK.value] = Part.HEAD
