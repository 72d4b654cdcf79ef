"""From the value of `--data` to a data set."""

from __future__ import annotations

import os
from pathlib import Path

from mmvto_fast.data.batch import ExampleDataset, check_split
from mmvto_fast.data.errors import DataError
from mmvto_fast.data.procedural.dataset import Procedural
from mmvto_fast.data.sources.dress_code import DressCode
from mmvto_fast.data.sources.listing import FileDataset, Listing
from mmvto_fast.data.sources.manifest import Manifest
from mmvto_fast.data.sources.viton_hd import VitonHD

PROCEDURAL = "procedural"
_EXPECTED = f'a manifest, a VITON-HD folder (with train/), a DressCode folder (with upper_body/) or "{PROCEDURAL}"'


def open_dataset(
    source: str, resolution: tuple[int, int], split: str = "train", seed: int = 0, *, check_files: bool = True
) -> ExampleDataset:
    """Open "procedural", a VITON-HD or DressCode folder or a manifest at (height, width).

    Only procedural data depends on `seed`. Raises `NoSuchSplit` if the source lacks the split, and `DataError` for a
    bad line or a missing file. A file that exists but is bad raises `DataError` when its item is read, and with
    `check_files=False` so does a missing one.
    """
    if source == PROCEDURAL:
        return Procedural(resolution, split=split, seed=seed)
    return FileDataset(open_listing(source, split), resolution, check_files)


def open_listing(source: str, split: str) -> Listing:
    check_split(split)
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise DataError(path, f"no such folder or file; expected {_EXPECTED}")
    if path.is_file():
        return Manifest(path, split)
    if DressCode.lives_in(path):
        return DressCode(path, split)
    if VitonHD.lives_in(path):
        return VitonHD(path, split)
    raise DataError(path, f"is not {_EXPECTED}")
