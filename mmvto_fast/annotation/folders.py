"""The first rows of a manifest, from a folder of photos."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmvto_fast.data.errors import DataError
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS
from mmvto_fast.model.conditions import GARMENT_KINDS

_ROLE_FOLDERS = {"image", "images", "person", "people", "cloth", "clothes", "garment", "garments"}
_KIND_WORDS = {"lower": "lower bottom pants trousers jeans shorts skirt", "full": "full dress jumpsuit"}


def photo_groups(folder: Path, ignored: Path) -> list[list[str]]:
    """The photos of one product share a subfolder, or else a name up to its last word or short number."""
    groups = defaultdict(list)
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        is_photo = path.suffix.lower() in (*PICTURE_EXTENSIONS, ".heic", ".webp", ".avif") and path.is_file()
        if is_photo and not path.is_relative_to(ignored) and not any(part.startswith(".") for part in parts):
            home = tuple(part for part in parts[:-1] if part.lower() not in _ROLE_FOLDERS)
            is_own_folder = len(parts) > 1 and len(home) == len(parts) - 1
            groups[home, "" if is_own_folder else re.sub(r"[-_ ]([^\W\d_]+|\d\d?)$", "", path.stem)].append(str(path))
    if not groups:
        raise DataError(folder, "has no photos")
    return list(groups.values())


def kind_of(image: str) -> str:
    """A lay-flat photo shows a top, unless a word of its name says otherwise."""
    words = set(re.findall("[a-z]+", Path(image).stem.lower()))
    return next((kind for kind, known in _KIND_WORDS.items() if words & {*known.split()}), "upper")


def rows_of(people: Sequence[str], lay_flats: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A row for each person, with the lay-flat garments, or else as a worn pair with the next person."""
    garments = {kind_of(image): {"image": image} for image in reversed(lay_flats)}
    for image, other in zip(people, [*people[1:], *people[:1]], strict=True):
        worn = {kind: {"image": other, "worn": True} for kind in GARMENT_KINDS}
        yield {"person": {"image": image}, "garments": garments or worn}
