"""Reads a pose from an OpenPose, a DWPose or a DressCode keypoint file."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mmvto_fast.data.errors import blaming
from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import Keypoints, Labels
from mmvto_fast.formats import parse_json, read_bounded
from mmvto_fast.model.conditions import NUM_KEYPOINTS

MAX_FILE_BYTES = 2**20  # OpenPose writes about 4 KB a person, with face and hands
MAX_COORDINATE = 10**6
MIN_CONFIDENCE = 0.3  # under it, OpenPose's wrists can be 100 pixels off
# Where our points are among those of OpenPose's two models. BODY_25 adds the mid-hip and the feet to COCO's 18.
OPENPOSE_ROWS = {25: [*range(8), *range(9, 19)], 18: list(range(18))}
_MOST_SHARE = 2  # a point can lie somewhat outside the picture
DRESS_CODE_SIZE = (384, 512)  # its points are measured on the photo scaled to this


def read_keypoints(path: str, parts: Labels | None, size: tuple[int, ...] = DRESS_CODE_SIZE) -> Keypoints:
    """The most confident person's points, in the pixels of the parse map `parts`, or else of a photo of `size`."""
    size = size if parts is None else parts.shape[::-1]
    with blaming(path):
        match parse_json(read_bounded(Path(path), MAX_FILE_BYTES)):
            case ({"people": list(people)} as frame) | [{"people": list(people)} as frame]:  # DWPose lists its frames
                points = _in_pixels(_from_openpose(people), size, frame)
            case {"bodies": {"candidate": list(candidates), "subset": list(subsets)}}:
                points = _in_pixels(_from_dwpose(candidates, subsets), size, {})
            case {"keypoints": list(rows)}:
                points = _from_dress_code(rows, size)
            case _:
                raise ValueError(
                    'expected OpenPose JSON, {"people": [...]}; DWPose\'s, that or {"bodies": ...}; '
                    'or DressCode\'s, {"keypoints": [...]}'
                )
        found, xy = points[:, 2] >= MIN_CONFIDENCE, points[:, :2]
        if parts is not None:
            box = Box.around(parts)
            on_person = ((xy[found] >= box[:2]) & (xy[found] <= box[2:])).all(axis=1)
            if 2 * on_person.sum() < found.sum():
                raise ValueError("most points lie off the person; were they measured on a photo of another size?")
        return np.where(found[:, None], xy, np.float32("nan"))


def _from_openpose(people: list[object]) -> NDArray[np.float32]:
    if not people:
        raise ValueError("holds no person")
    shapes, wanted = [(3 * count,) for count in OPENPOSE_ROWS], "75 (BODY_25) or 54 (COCO) numbers under a million"
    poses = [
        _numbers(person.get("pose_keypoints_2d"), shapes, f"pose_keypoints_2d must be {wanted}").reshape(-1, 3)
        for person in (person if isinstance(person, dict) else {} for person in people)
    ]
    surest = max(poses, key=lambda pose: float(pose[:, 2].sum()))
    return surest[OPENPOSE_ROWS[len(surest)]]


def _from_dwpose(candidates: list[object], subsets: list[object]) -> NDArray[np.float32]:
    """Each subset is a person: for each joint, its row among the candidates, or -1."""
    if not subsets:
        raise ValueError("holds no person")
    places = _numbers(candidates, [(len(candidates), 2)], "bodies.candidate must be rows of (x, y)")
    people = _numbers(
        subsets, [(len(subsets), NUM_KEYPOINTS)], f"bodies.subset must be rows of {NUM_KEYPOINTS} numbers"
    )
    rows = max(people.astype(int), key=lambda person: int((person >= 0).sum()))
    if rows.max() >= len(places):
        raise ValueError(f"bodies.subset names row {rows.max()} of {len(places)} candidates")
    return np.column_stack([places[rows.clip(0)], rows >= 0]).astype(np.float32)


def _in_pixels(points: NDArray[np.float32], size: tuple[int, ...], frame: dict[str, object]) -> NDArray[np.float32]:
    """These tools write shares of the picture, or pixels of a canvas that may be a scaled copy of the photo."""
    canvas: object = size
    if abs(points[points[:, 2] > 0, :2]).max(initial=0) <= _MOST_SHARE:
        canvas = 1, 1
    elif "canvas_width" in frame:
        canvas = frame["canvas_width"], frame.get("canvas_height")
    sides = _numbers(canvas, [(2,)], complaint := "canvas_width and canvas_height must be numbers of 1 or more")
    if sides.min() < 1:
        raise ValueError(complaint)
    points[:, :2] *= size / sides
    return points


def _from_dress_code(rows: list[object], photo_size: tuple[int, ...]) -> NDArray[np.float32]:
    # The id counts all that the detector found, so only a point's row says which joint it is.
    points = _numbers(rows, [(NUM_KEYPOINTS, 4)], f"keypoints must be {NUM_KEYPOINTS} rows of (x, y, score, id)")
    points[:, :2] *= np.divide(photo_size, DRESS_CODE_SIZE)
    return points[:, :3]


def _numbers(values: object, shapes: Sequence[tuple[int, ...]], complaint: str) -> NDArray[np.float32]:
    try:
        with np.errstate(over="ignore"):
            numbers = np.array(values, np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(complaint) from error
    if numbers.shape not in shapes or not (abs(numbers) < MAX_COORDINATE).all():
        raise ValueError(complaint)
    return numbers
