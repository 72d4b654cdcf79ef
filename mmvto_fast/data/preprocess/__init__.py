"""The one path from annotated photos, real or drawn, to what the model receives."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mmvto_fast.data.batch import Example
from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.data.preprocess.agnostic import agnostic_image
from mmvto_fast.data.preprocess.framing import Box, Frame
from mmvto_fast.data.preprocess.photos import GREY, GarmentPhoto, Keypoints, Labels, PersonPhoto
from mmvto_fast.model.conditions import GARMENT_KINDS, MISSING_POINT, NUM_KEYPOINTS


def prepare(
    person: PersonPhoto, garments: Mapping[str, GarmentPhoto], layout: Layout, resolution: tuple[int, int]
) -> Example:
    """Frame the person, hide the kinds of garment that `garments` has as keys, and cut those garments out."""
    frame = Frame.for_person(Box.around(person.parts), person.picture.size, resolution)
    backdrop = _backdrop_colour(person.picture)
    # Blanking comes before scaling, whose filter would smear the garment's colour into the pixels that are kept.
    agnostic = agnostic_image(person, garments.keys())

    cut_outs = torch.empty(len(garments), *resolution, 3, dtype=torch.uint8)
    garment_poses = np.full((len(GARMENT_KINDS), NUM_KEYPOINTS, 2), MISSING_POINT, np.float32)
    for row, slot in enumerate(sorted(map(GARMENT_KINDS.index, garments))):
        cut_outs[row], garment_poses[slot] = _cut_out(garments[GARMENT_KINDS[slot]], resolution)

    return Example(
        image=frame.picture(person.picture, backdrop),
        agnostic=frame.picture(agnostic, backdrop),
        person_pose=torch.from_numpy(frame.pose(person.keypoints)),
        garments=cut_outs,
        garment_poses=torch.from_numpy(garment_poses),
        present=torch.tensor([kind in garments for kind in GARMENT_KINDS]),
        layout=torch.tensor(layout, dtype=torch.int64),
    )


def framed(person: PersonPhoto, resolution: tuple[int, int]) -> PersonPhoto:
    """The photo and its annotations in the window and at the size that `prepare` gives the picture."""
    frame = Frame.for_person(Box.around(person.parts), person.picture.size, resolution)
    picture = Image.fromarray(framed_picture(person.picture, person.parts, resolution).numpy())
    parts = Image.fromarray(person.parts).transform(picture.size, Image.Transform.EXTENT, frame.window)
    pose = frame.pose(person.keypoints)
    return PersonPhoto(picture, np.asarray(parts), np.where(pose < 0, np.nan, pose * picture.size).astype(np.float32))


def framed_picture(picture: Image.Image, labels: Labels, resolution: tuple[int, int]) -> Tensor:
    """`prepare`'s image, which depends only on the photo and on where its parse map is not background."""
    return Frame.for_person(Box.around(labels), picture.size, resolution).picture(picture, _backdrop_colour(picture))


def _cut_out(garment: GarmentPhoto, resolution: tuple[int, int]) -> tuple[Tensor, Keypoints]:
    frame = Frame.for_garment(Box.around(garment.mask), resolution)
    on_grey = Image.new("RGB", garment.picture.size, GREY)
    on_grey.paste(garment.picture, mask=Image.fromarray(garment.mask))
    return frame.picture(on_grey, GREY), frame.pose(garment.keypoints)


def _backdrop_colour(picture: Image.Image) -> tuple[int, ...]:
    """The median of the top row, where padding mostly goes and the person takes little room."""
    top_row = np.asarray(picture.crop((0, 0, picture.width, 1)))[0]
    return tuple(int(channel) for channel in np.median(top_row, axis=0))
