"""Pictures of what the model receives, and of what it makes of that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import torch
from PIL import Image, ImageDraw, PngImagePlugin
from torch import Tensor

from mmvto_fast.model.conditions import Conditions
from mmvto_fast.publishing import claimed_file

SIGNATURE = ("Software", "mmvto-fast contact sheet")  # a PNG text field, by which a sheet is known again
GAP = 2  # pixels between tiles
LEAST_TILE_HEIGHT = 128  # smaller results are enlarged
# Chains of `Joint` rows. The person's right is red and their left blue, so that a mirrored pose shows.
BONES = {"red": [[1, 2, 3, 4], [1, 8, 9, 10], [0, 14, 16]], "blue": [[1, 5, 6, 7], [1, 11, 12, 13], [1, 0, 15, 17]]}


def contact_sheet(images: Tensor, conditions: Conditions) -> Image.Image:
    """One row a sample: the target, then the agnostic image and the three garment slots, each under its pose."""
    conditions.check()
    rows = zip(images, *conditions[:4], strict=True)
    return grid(
        [
            [to_picture(image), _with_pose(agnostic, pose), *map(_with_pose, garments, garment_poses)]
            for image, agnostic, pose, garments, garment_poses in rows
        ]
    )


def result_sheet(images: Tensor, conditions: Conditions, results: Sequence[Image.Image]) -> Image.Image:
    """One row a sample: the person, the agnostic image, the garment slots that any row fills, and the result."""
    used = conditions.present.any(0).nonzero()[:, 0].tolist()
    rows = zip(images, conditions.agnostic, conditions.garments, results, strict=True)
    tiles = [
        [*map(to_picture, (image, agnostic, *garments[used])), result] for image, agnostic, garments, result in rows
    ]
    return grid(tiles, zoom=-(-LEAST_TILE_HEIGHT // images.shape[2]))


def grid(rows: Sequence[Sequence[Image.Image]], zoom: int = 1) -> Image.Image:
    """Tiles of one size, each pixel drawn `zoom` times as large."""
    width, height = (side * zoom for side in rows[0][0].size)
    sheet = Image.new("RGB", (len(rows[0]) * (width + GAP) - GAP, len(rows) * (height + GAP) - GAP), "white")
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            corner = column * (width + GAP), row * (height + GAP)
            sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


@contextmanager
def claimed_sheet(path: Path) -> Iterator[Callable[[Image.Image], None]]:
    """Claim a PNG name that is free or holds an earlier sheet, and give the function that saves a sheet there."""
    if path.suffix.lower() != ".png":
        raise ValueError(f"{path} must be a .png file")
    fields = PngImagePlugin.PngInfo()
    fields.add_text(*SIGNATURE)
    with claimed_file(path, _is_sheet) as output:
        yield lambda sheet: output.publish(lambda draft: sheet.save(draft, "PNG", pnginfo=fields, compress_level=1))


def save_sheet(sheet: Image.Image, path: Path) -> None:
    with claimed_sheet(path) as save:
        save(sheet)


def _is_sheet(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(256)  # the text field follows the header, so a sheet that was cut off has it too
    return not start or "\0".join(SIGNATURE).encode() in start


def to_picture(image: Tensor) -> Image.Image:
    """From [3, H, W] in [-1, 1]."""
    levels = (image.detach().float() * 127.5 + 127.5).round().clamp(0, 255)
    return Image.fromarray(levels.to("cpu", torch.uint8).permute(1, 2, 0).numpy())


def _with_pose(image: Tensor, pose: Tensor) -> Image.Image:
    picture = to_picture(image)
    pen, radius = ImageDraw.Draw(picture), picture.height // 170
    points = {row: (x * picture.width, y * picture.height) for row, (x, y) in enumerate(pose.tolist()) if x >= 0}
    for colour, chains in BONES.items():
        for start, end in (bone for chain in chains for bone in pairwise(chain)):
            if start in points and end in points:
                pen.line([points[start], points[end]], colour, max(1, radius // 2))
    for x, y in points.values():
        pen.rectangle((x - radius, y - radius, x + radius, y + radius), "yellow")
    return picture
