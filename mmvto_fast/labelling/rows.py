"""The rows of any data source in a manifest's form."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from mmvto_fast.data.batch import SPLITS
from mmvto_fast.data.errors import DataError, NoSuchSplit
from mmvto_fast.data.layout.questions import Layout, is_consistent
from mmvto_fast.data.records import LayFlatFiles, PersonFiles, Record
from mmvto_fast.data.sources.manifest import PATH_KEYS, Manifest
from mmvto_fast.data.sources.opening import open_listing
from mmvto_fast.formats import brief

MAX_LEADING_BAD_LINES = 100


class Row(NamedTuple):
    fields: dict[str, Any]  # as a manifest holds them
    home: str  # the folder that their relative paths start from
    record: Record
    split: str
    place: str  # the file, and a manifest's line

    @property
    def model_labelled(self) -> set[str]:
        return {key for keys in (self.fields.get("model_labelled") or {}).values() for key in keys or ()}

    def layout_of(self, questions: Collection[str]) -> Layout:
        """The row's answers to these questions, and the rest unknown."""
        layout = Layout(**{question: getattr(self.record.layout, question) for question in questions})
        if not is_consistent(layout):
            raise DataError(self.place, f"the layout contradicts itself: {brief(self.fields['layout'])}")
        return layout

    def fields_seen_from(self, folder: str) -> dict[str, Any]:
        """For a manifest in `folder`, a real path: a file under it is relative, and any other absolute."""
        if self.home == folder:
            return dict(self.fields)

        def moved(files: dict[str, Any] | None) -> dict[str, Any] | None:
            paths = {key: os.path.join(self.home, files[key]) for key in PATH_KEYS if files and files.get(key)}
            return files and files | {key: path.removeprefix(os.path.join(folder, "")) for key, path in paths.items()}

        garments = {kind: moved(files) for kind, files in self.fields["garments"].items()}
        return self.fields | {"person": moved(self.fields["person"]), "garments": garments}


class BadLine(NamedTuple):
    fault: DataError
    text: str | None = None  # if it is a manifest's


def read_rows(source: str) -> Iterator[Row | BadLine]:
    """Every line of a manifest in its order, or of a folder split by split. A file of something else raises."""
    path = Path(source).expanduser()
    rows = _manifest_rows(path) if path.is_file() else _folder_rows(source)
    first = list(islice(rows, MAX_LEADING_BAD_LINES))
    faults = [row.fault for row in first if isinstance(row, BadLine)]
    if len(faults) == len(first):
        raise faults[0] if faults else DataError(path, "lists no samples")
    yield from first
    yield from rows


def _manifest_rows(path: Path) -> Iterator[Row | BadLine]:
    manifest, home = Manifest(path, SPLITS[0]), os.path.realpath(path.parent)
    for number, line in manifest.lines():
        place = f"{path}: line {number}"
        try:
            split, record = manifest.parse_any_split(line)
        except ValueError as error:
            yield BadLine(DataError(place, str(error)), line)
        else:
            yield Row(json.loads(line), home, record, split, place)


def _folder_rows(source: str) -> Iterator[Row | BadLine]:
    listings, home = [], os.getcwd()
    for split in SPLITS:
        with suppress(NoSuchSplit):
            listings.append(open_listing(source, split))
    for listing in listings:
        for entry in listing.scan():
            if isinstance(entry, DataError):
                yield BadLine(entry)
                continue
            _, record = entry
            garments = {kind: _file_fields(files) for kind, files in record.garments.items()}
            fields = {"version": 1, "split": listing.split, "person": _file_fields(record.person)}
            yield Row(fields | {"garments": garments}, home, record, listing.split, str(listing.path))


def _file_fields(files: PersonFiles | LayFlatFiles) -> dict[str, str]:
    return {key: value for key, value in files._asdict().items() if value}
