"""Annotates one plain photo."""

from __future__ import annotations

import os
import re
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.annotation import prompts
from mmvto_fast.annotation.models import ModelError, Models
from mmvto_fast.annotation.prompts import Unsure
from mmvto_fast.data.errors import blaming
from mmvto_fast.data.pictures import read_cut_out, read_picture
from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import GarmentPhoto, Joint, Keypoints, Labels, PersonPhoto
from mmvto_fast.data.records import LayFlatFiles, PlainPhoto
from mmvto_fast.data.sources import subjects
from mmvto_fast.data.sources.keypoints import MIN_CONFIDENCE, read_keypoints
from mmvto_fast.data.sources.schemes import parsed_person

DEFAULT_MODELS = Models()
# Where our points are among COCO's 17. The neck is put between the shoulders.
_COCO_ROWS = [0, 0, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]
_LEAST_POINTS = 5
# CIHP's label for a word in the name of a clothes parser's. Any other, such as a bag, is kept as its scarf is.
_LABEL_WORDS = {
    0: "background unlabelled unlabeled",
    1: "hat cap",
    2: "hair",
    4: "sunglasses glasses",
    5: "upper upperclothes top shirt blouse sweater coat jacket",
    6: "dress jumpsuit jumpsuits",
    8: "sock socks",
    9: "pants trousers jeans shorts",
    10: "neck torso skin",
    12: "skirt",
    13: "face head",
    14: "arm arms hand hands",
    16: "leg legs",
    18: "shoe shoes foot feet",
}
_OTHER_LABEL = 11


def find_pose(models: Models, picture: Image.Image) -> NDArray[np.float32]:
    """OpenPose's 18 points as x, y and confidence. A first look at the whole photo gives the box for a second."""
    box = Box(0, 0, *picture.size)
    for _ in range(2):
        points = models.coco_points(picture, box)
        if len(found := points[points[:, 2] >= MIN_CONFIDENCE, :2]) < _LEAST_POINTS:
            raise Unsure("the pose model finds no person")
        box = Box(*found.min(0).astype(int).tolist(), *found.max(0).astype(int).tolist())
        box = box.grown(*(max(1, side // 4) for side in box.size)).clipped(picture.size)
    pose = points[_COCO_ROWS]
    shoulders = pose[[Joint.RIGHT_SHOULDER, Joint.LEFT_SHOULDER]]
    pose[Joint.NECK] = *shoulders[:, :2].mean(0), shoulders[:, 2].min()
    return pose


def find_parse_map(models: Models, picture: Image.Image, keypoints: Keypoints, kinds: tuple[str, ...] = ()) -> Labels:
    """In CIHP's labels. The person is known to wear garments of the `kinds`."""
    if models.is_promptable:
        labels = prompts.parse_person(models.prompter(picture), keypoints, kinds)
    else:
        found, names = models.parse(picture)
        table = np.array([_cihp_label(names[label]) for label in range(len(names))], np.uint8)
        if prompts.UPPER not in table:
            raise ModelError(f"{models.segmenter} is neither SAM 2 nor a clothes parser: none of its labels is a top")
        labels = table[found]
    try:
        if not labels.any():
            raise ValueError("it is all background")
        parsed_person(picture, labels, keypoints, "cihp")
    except ValueError as error:
        raise Unsure(f"the segmenter's parse map makes no person: {str(error).partition(';')[0]}") from error
    return labels


def _cihp_label(name: str) -> int:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return next((label for label, known in reversed(_LABEL_WORDS.items()) if words & {*known.split()}), _OTHER_LABEL)


def keypoints_beside(image: str) -> str | None:
    """The file that OpenPose or DWPose would have written next to this photo."""
    stem = os.path.splitext(image)[0]
    return next(filter(os.path.isfile, (f"{stem}_keypoints.json", f"{stem}.json")), None)


def is_worn(models: Models, image: str, picture: Image.Image) -> bool:
    if keypoints_beside(image):
        return True
    if (shows_person := models.shows_person(picture)) is None:
        raise Unsure("it may show a person or a garment alone; give its keypoints or its mask")
    return shows_person


def annotated_person(photo: PlainPhoto, kinds: tuple[str, ...] = (), models: Models = DEFAULT_MODELS) -> PersonPhoto:
    picture, path = read_picture(photo.image), photo.keypoints or keypoints_beside(photo.image)
    given = None if path is None else read_keypoints(path, None, picture.size)
    with blaming(photo.image):
        keypoints = confident(find_pose(models, picture)) if given is None else given
        return parsed_person(picture, find_parse_map(models, picture, keypoints, kinds), keypoints, "cihp")


def confident(pose: NDArray[np.float32]) -> Keypoints:
    return np.where(pose[:, 2:] >= MIN_CONFIDENCE, pose[:, :2], np.float32("nan"))


def open_person(person: subjects.Person, resolution: tuple[int, int]) -> PersonPhoto:
    """As `subjects.open_person`, and a photo that has no annotations is given them."""
    if isinstance(person, PlainPhoto):
        return annotated_person(person)
    path = subjects.unannotated_path(person)
    if path is None:
        return subjects.open_person(person, resolution)
    try:
        return annotated_person(PlainPhoto(path))
    except ModelError as error:
        raise ModelError(f"{path} has no --parse-map, --labels and --keypoints, and {error}") from error


def open_garment(garment: subjects.Garment, kind: str, resolution: tuple[int, int]) -> GarmentPhoto:
    """As `subjects.open_garment`, and a photo that has no annotations is cut out, whether it is worn or laid flat."""
    if not isinstance(garment, PlainPhoto):
        if (path := subjects.unannotated_path(garment)) is None:
            return subjects.open_garment(garment, kind, resolution)
        picture, opaque = read_cut_out(path)
        try:
            with blaming(path):
                if not is_worn(DEFAULT_MODELS, path, picture):
                    mask = prompts.lay_flat_mask(DEFAULT_MODELS.prompter(picture)) if opaque is None else opaque
                    return GarmentPhoto.lay_flat(picture, mask)
        except ModelError as error:
            warnings.warn(f"taking {path} for a lay-flat photo with nobody in it, unchecked: {error}", stacklevel=2)
            return subjects.open_garment(LayFlatFiles(path), kind, resolution)
        garment = PlainPhoto(path)
    wearer = annotated_person(garment, (kind,))
    with blaming(garment.image):
        if not wearer.wears(kind):
            raise ValueError(f"shows a person, on whom the segmenter finds no {kind} garment")
    return wearer.garment(kind)
