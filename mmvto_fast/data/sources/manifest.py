"""A JSON Lines manifest of one's own data: one sample a line. docs/data.md has the format."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mmvto_fast.data.batch import PAIRED_SPLITS, SPLITS
from mmvto_fast.data.layout.questions import LAYOUT_ANSWERS, Layout
from mmvto_fast.data.layout.text import parse_layout
from mmvto_fast.data.records import LayFlatFiles, MatchedFiles, PersonFiles, Record
from mmvto_fast.data.sources.listing import Listing
from mmvto_fast.data.sources.schemes import SCHEMES
from mmvto_fast.formats import Format, brief
from mmvto_fast.model.conditions import GARMENT_KINDS

# Each row has its own version and there is no header, so that manifests can be joined, cut and shuffled as text.
VERSION = 2  # version 1 has no `same_garment`, and marks only layout answers as model-labelled
ROW_FORMAT = Format(VERSION, key="version")
PATH_KEYS = ("image", "mask", "parse_map", "keypoints")
WEARER_KEYS = frozenset(PersonFiles._fields) - frozenset(LayFlatFiles._fields)
_ANNOTATIONS = [
    f"{entry}.{key}"
    for entry in ("person", *(f"garments.{kind}" for kind in GARMENT_KINDS))
    for key in (*PATH_KEYS[1:], "same_garment")
]


class Manifest(Listing):
    def __init__(self, path: Path, split: str) -> None:
        super().__init__(path, split)
        self._folder = os.path.join(os.path.dirname(path), "")

    def parse(self, line: str) -> Record | None:
        split, record = self.parse_any_split(line)
        return record if split == self.split and record.garments else None

    def parse_any_split(self, line: str) -> tuple[str, Record]:
        """The record of a pair lacks each garment that is known not to be the person's."""
        row, split = self._row(line)
        garments = {kind: self._garment(entry, f"garments.{kind}") for kind, entry in row["garments"].items()}
        if split in PAIRED_SPLITS:
            garments = {
                kind: files for kind, files in garments.items() if row["garments"][kind].get("same_garment", True)
            }
        return split, Record(self._person(row["person"], "person"), garments, _layout(row.get("layout", {})))

    def parse_incomplete(self, line: str) -> tuple[dict[str, Any], str]:
        """The fields and the split of a row whose photos need have nothing but an `image`."""
        row, split = self._row(line)
        _layout(row.get("layout", {}))
        for name, entry in {
            "person": row["person"],
            **{f"garments.{k}": v for k, v in row["garments"].items()},
        }.items():
            is_flat = name != "person" and isinstance(entry, dict) and "mask" in entry
            optional = ("mask",) if is_flat else PersonFiles._fields[1:] + ("same_garment", "worn") * (name != "person")
            fields = _check_keys(entry, name, ("image",), optional)
            for key in fields.keys() & PATH_KEYS:
                self._path(fields, name, key)
            for key in fields.keys() & {"same_garment", "worn"}:
                _check_flag(fields, name, key)
            if "parse_map" in fields:
                fields["labels"] = _choice(fields.get("labels"), f"{name}.labels", SCHEMES)
        return row, split

    def _row(self, line: str) -> tuple[dict[str, Any], str]:
        row = _decode(line)
        # First, because a newer row may have keys that this release would call unknown.
        if isinstance(row, dict) and row.get("version", 1) not in (1, VERSION):
            ROW_FORMAT.check(row)
        _check_keys(row, "the row", ("person", "garments"), optional=("layout", "model_labelled", "split", "version"))
        if "model_labelled" in row:
            _check_marks(row["model_labelled"])
        garments = _check_keys(row["garments"], "garments", (), optional=GARMENT_KINDS)
        if not garments:
            raise ValueError(f"garments must have at least one of {', '.join(GARMENT_KINDS)}")
        return row, _choice(row.get("split", "train"), "split", SPLITS)

    def _person(self, value: object, name: str, optional: Collection[str] = ()) -> PersonFiles:
        fields = _check_keys(value, name, PersonFiles._fields, optional)
        return (
            MatchedFiles if "same_garment" in fields and _check_flag(fields, name, "same_garment") else PersonFiles
        )(
            self._path(fields, name, "image"),
            self._path(fields, name, "parse_map"),
            _choice(fields["labels"], f"{name}.labels", SCHEMES),
            self._path(fields, name, "keypoints"),
        )

    def _garment(self, value: object, name: str) -> LayFlatFiles | PersonFiles:
        if isinstance(value, dict) and not WEARER_KEYS.isdisjoint(value):
            return self._person(value, name, optional=("same_garment",))
        fields = _check_keys(value, name, ("image",), optional=("mask",))
        mask = self._path(fields, name, "mask") if "mask" in fields else None
        return LayFlatFiles(self._path(fields, name, "image"), mask)

    def _path(self, fields: dict[str, Any], name: str, key: str) -> str:
        path = fields[key]
        if not path or not isinstance(path, str):
            raise ValueError(f"{name}.{key} must be a path, got {brief(path)}")
        return path if path.startswith(os.sep) else self._folder + path  # os.path.join is slow a million times over


def _to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leaves out nulls, which is how tables export an empty cell."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"has the key {brief(repeated)} twice")
    return {key: value for key, value in pairs if value is not None} if None in fields.values() else fields


_DECODER = json.JSONDecoder(object_pairs_hook=_to_object)


def _decode(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one whole JSON object: {error.msg} (column {error.colno})") from error
    except RecursionError as error:
        raise ValueError("not one whole JSON object: nested too deeply") from error


def _check_keys(value: object, name: str, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, got {type(value).__name__}")
    for key in value:
        if key not in required and key not in optional:
            raise ValueError(
                f"{name} has the unknown key {brief(key)}; its keys are {', '.join([*required, *optional])}"
            )
    for key in required:
        if key not in value:
            hint = "; `mmvto-fast annotate` makes it" * (key in ("parse_map", "keypoints"))
            raise ValueError(f"{name} lacks the key {key!r}{hint}")
    return value


def _check_flag(fields: dict[str, Any], name: str, key: str) -> bool:
    if not isinstance(fields[key], bool):
        raise ValueError(f"{name}.{key} must be true or false, got {brief(fields[key])}")
    return fields[key]


def _choice(value: object, name: str, choices: Collection[str]) -> str:
    """In any case, and with spaces for underscores."""
    choice = "_".join(value.lower().split()) if isinstance(value, str) else None
    if choice is None or choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {brief(value)}")
    return choice


def _layout(value: object) -> Layout:
    if isinstance(value, str):
        return parse_layout(value)
    answers: dict[str, Any] = {}
    for question, answer in _check_keys(value, "layout", (), optional=Layout._fields).items():
        choices = LAYOUT_ANSWERS[question]
        answers[question] = choices[_choice(answer, f"layout.{question}", choices)]
    return Layout(**answers)


def _check_marks(marks: object) -> None:
    if not isinstance(marks, dict) or not all(isinstance(questions, list) for questions in marks.values()):
        raise ValueError(f"model_labelled must give each model's name a list of layout keys, got {brief(marks)}")
    for questions in marks.values():
        for question in questions:
            if question not in Layout._fields and question not in _ANNOTATIONS:
                keys = ", ".join(Layout._fields)
                raise ValueError(
                    f"a key under model_labelled must be one of {keys}, or as person.parse_map; got {brief(question)}"
                )
