"""A folder of generated pictures: `pictures/000000.png` and so on, named by item, and `sampling.json`, written last."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmvto_fast.data.errors import blaming
from mmvto_fast.formats import Format, brief, check_count, parse_json, read_bounded
from mmvto_fast.model.config import MAX_SIDE
from mmvto_fast.model.storage import Folder
from mmvto_fast.publishing import write_file

FORMAT = Format()
PICTURES_FOLDER = "pictures"
DESCRIPTION_FILE = "sampling.json"
ONE_PERSON = "one person"  # in place of a split, where the pictures are of no data set
MAX_COUNT = 10**6  # pictures in a folder; their names have six digits


def picture_path(folder: Folder, index: int) -> Path:
    """Where the picture of the split's item `index` goes."""
    return Path(folder, PICTURES_FOLDER, f"{index:06d}.png")


def write_description(folder: Folder, description: Mapping[str, Any]) -> None:
    """Say how the pictures of items 0 to `count` - 1 were made, and under `failed` which were not, and why."""
    _check(description)
    write_file(Path(folder, DESCRIPTION_FILE), lambda draft: draft.write_text(FORMAT.text(description)))


def read_description(folder: Folder) -> dict[str, Any]:
    """What `write_description` wrote. A missing or bad file is a `DataError`."""
    path = Path(folder, DESCRIPTION_FILE)
    with blaming(path):
        FORMAT.check(description := parse_json(read_bounded(path)))
        _check(description)
    return description


def _check(description: Mapping[str, Any]) -> None:
    """What it takes to find the true pictures again. Any other key is only carried along."""
    for key in ("data", "split"):
        if type(description.get(key)) is not str:
            raise ValueError(f"{key} must be text, got {brief(description.get(key))}")
    for key, most in (("height", MAX_SIDE), ("width", MAX_SIDE), ("count", MAX_COUNT)):
        check_count(key, description.get(key), most)
