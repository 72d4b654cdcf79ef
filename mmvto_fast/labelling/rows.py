"""The rows of any data source in a manifest's form, and the photo that shows each row's layout."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from mmvto_fast.data.batch import PAIRED_SPLITS, SPLITS
from mmvto_fast.data.errors import DataError, NoSuchSplit
from mmvto_fast.data.layout.questions import Layout, is_consistent
from mmvto_fast.data.pictures import read_parse_map, read_picture
from mmvto_fast.data.preprocess.framing import Box, Frame
from mmvto_fast.data.preprocess.photos import GREY
from mmvto_fast.data.records import LayFlatFiles, PersonFiles, Record
from mmvto_fast.data.sources.folders import Folders
from mmvto_fast.data.sources.manifest import VERSION, Manifest
from mmvto_fast.data.sources.opening import open_listing
from mmvto_fast.data.sources.schemes import SCHEMES

PATH_KEYS = ("image", "mask", "parse_map", "keypoints")


class Row(NamedTuple):
    fields: dict[str, Any]  # as a manifest holds them
    home: str  # the folder that their relative paths start from
    record: Record
    split: str
    place: str  # the file, and a manifest's line

    @property
    def model_labelled(self) -> set[str]:
        return {key for keys in (self.fields.get("model_labelled") or {}).values() for key in keys or ()}

    def layout_without(self, questions: Collection[str]) -> Layout:
        layout = self.record.layout._replace(**{question: getattr(Layout(), question) for question in questions})
        if not is_consistent(layout):
            raise DataError(self.place, f"the layout contradicts itself: {self.fields['layout']}")
        return layout

    @property
    def photo(self) -> PersonFiles | None:
        """Whoever wears the row's top. None when a person is to try on a top that is only shown laid flat."""
        top = self.record.garments.get("upper") or self.record.garments.get("full")
        if self.split in PAIRED_SPLITS or top is None:
            return self.record.person
        return top if isinstance(top, PersonFiles) else None


def read_rows(source: str) -> Iterator[Row]:
    """Every row of a manifest in its order, or of a folder split by split. A bad line or a missing photo raises."""
    path, folders, empty = Path(source).expanduser(), Folders(), True
    for row in _manifest_rows(path) if path.is_file() else _folder_rows(source):
        for file in (row.photo.image, row.photo.parse_map) if row.photo else ():
            if not folders.has(file):
                raise DataError(row.place, f"needs a file that does not exist: {file}")
        empty = False
        yield row
    if empty:
        raise DataError(path, "lists no samples")


def read_photo(files: PersonFiles, resolution: tuple[int, int]) -> Image.Image:
    """Cropped as the try-on model's target is, so that the answers are about what that model sees."""
    picture = read_picture(files.image)
    parts = read_parse_map(files.parse_map, picture.size, SCHEMES[files.labels].label_parts)
    frame = Frame.for_person(Box.around(parts), picture.size, resolution)
    return Image.fromarray(frame.picture(picture, GREY).numpy())


def fields_seen_from(row: Row, folder: str) -> dict[str, Any]:
    """The row's fields for a manifest in `folder`, a real path: a file under it is relative, and any other absolute."""
    if row.home == folder:
        return dict(row.fields)

    def moved(files: dict[str, Any] | None) -> dict[str, Any] | None:
        paths = {key: os.path.join(row.home, path) for key, path in (files or {}).items() if key in PATH_KEYS and path}
        return files and files | {key: path.removeprefix(os.path.join(folder, "")) for key, path in paths.items()}

    garments = {kind: moved(files) for kind, files in row.fields["garments"].items()}
    return row.fields | {"person": moved(row.fields["person"]), "garments": garments}


def _manifest_rows(path: Path) -> Iterator[Row]:
    manifest, home = Manifest(path, SPLITS[0]), os.path.realpath(path.parent)
    for number, line in manifest.lines():
        place = f"{path}: line {number}"
        try:
            split, record = manifest.parse_any_split(line)
        except ValueError as error:
            raise DataError(place, str(error)) from error
        yield Row(json.loads(line), home, record, split, place)


def _folder_rows(source: str) -> Iterator[Row]:
    listings, home = [], os.getcwd()
    for split in SPLITS:
        with suppress(NoSuchSplit):
            listings.append(open_listing(source, split))
    for listing in listings:
        for entry in listing.scan():
            if isinstance(entry, DataError):
                raise entry
            _, record = entry
            garments = {kind: _file_fields(files) for kind, files in record.garments.items()}
            fields = {"version": VERSION, "split": listing.split, "person": _file_fields(record.person)}
            yield Row(fields | {"garments": garments}, home, record, listing.split, str(listing.path))


def _file_fields(files: PersonFiles | LayFlatFiles) -> dict[str, str]:
    return {key: value for key, value in files._asdict().items() if value}
