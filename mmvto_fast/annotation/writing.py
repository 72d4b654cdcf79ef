"""Annotates a manifest's rows, or a folder of photos, into a folder that a second run takes up again."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmvto_fast.annotation import folders
from mmvto_fast.annotation.models import Models
from mmvto_fast.annotation.prompts import Unsure
from mmvto_fast.annotation.rows import Annotator
from mmvto_fast.data import Example, collate, contact_sheet
from mmvto_fast.data.batch import PAIRED_SPLITS, SPLITS
from mmvto_fast.data.errors import DataError
from mmvto_fast.data.sources.loading import load
from mmvto_fast.data.sources.manifest import PATH_KEYS, Manifest
from mmvto_fast.formats import Format
from mmvto_fast.publishing import held_folder, write_file

FORMAT = Format()
JOB_FILE, MANIFEST_FILE, LEFT_OUT_FILE, SHEET_FILE = "annotation.json", "manifest.jsonl", "left-out.jsonl", "sheet.png"
SHEET_ROWS, SHEET_RESOLUTION = 16, (256, 192)


@dataclass
class Outcome:
    rows: int = 0  # in the manifest
    left_out: int = 0
    unmatched: int = 0  # of the manifest's rows, those whose worn pairs share no garment
    unsure: dict[tuple[str, ...], None] = field(default_factory=dict)  # (path, cause), each once
    faults: dict[tuple[str, ...], None] = field(default_factory=dict)

    def note(self, error: DataError) -> None:
        (self.unsure if isinstance(error.__cause__, Unsure) else self.faults)[error.args] = None


class _Given(NamedTuple):
    """A row with absolute paths, or the text of a line that is no row."""

    row: dict[str, Any] | str
    split: str = SPLITS[0]
    is_guess: bool = False  # its photos were paired by their names


def annotate(
    source: Path,
    out: Path,
    models: Models,
    known_pairs: bool = False,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Outcome:
    """A row with a photo that is bad, or that a model is unsure of, goes to `LEFT_OUT_FILE` and not to the manifest."""
    source, out, outcome = source.resolve(), out.resolve(), Outcome()
    annotator, examples = Annotator(out, models, known_pairs), list[Example]()
    if source.is_dir():
        groups = folders.photo_groups(source, out)
        total, given = sum(map(len, groups)), _from_folder(groups, annotator, outcome)
    else:
        total, given = sum(1 for _ in _from_manifest(source, Outcome())), _from_manifest(source, outcome)

    def check(names: set[str]) -> None:
        if names and (JOB_FILE not in names or FORMAT.read(out / JOB_FILE).get("source") != str(source)):
            raise ValueError(f"{out} holds other files, or another source's annotations; give another --out")

    with held_folder(out, check):
        write_file(out / JOB_FILE, lambda draft: draft.write_text(FORMAT.text({"source": str(source)})))
        reader, lines, left_out = Manifest(out / JOB_FILE, SPLITS[0]), [], []
        for done, (row, split, is_guess) in enumerate(given, 1):
            try:
                if isinstance(row, dict):
                    completed = annotator.completed(row, split)
                    if is_guess and not known_pairs:
                        _check_guess(annotator, completed)
                    lines.append(json.dumps(_with_paths(completed, lambda path: path.removeprefix(f"{out}{os.sep}"))))
                    _look_at(reader, lines[-1], examples, outcome)
                    continue
            except DataError as error:
                outcome.note(error)
            finally:
                on_progress(done, total)
            left_out.append(row if isinstance(row, str) else json.dumps(row))
        _write_lines(out / MANIFEST_FILE, lines)
        _write_lines(out / LEFT_OUT_FILE, left_out)
        if examples:
            write_file(out / SHEET_FILE, contact_sheet(*collate(examples).to("cpu")).save)
    outcome.rows, outcome.left_out = len(lines), len(left_out)
    return outcome


def _write_lines(path: Path, lines: list[str]) -> None:
    write_file(path, lambda draft: draft.write_text("".join(f"{line}\n" for line in lines), "utf-8"))


def _look_at(reader: Manifest, line: str, examples: list[Example], outcome: Outcome) -> None:
    split, record = reader.parse_any_split(line)
    outcome.unmatched += not record.garments
    if record.garments and len(examples) < SHEET_ROWS:
        loaded = load(record, SHEET_RESOLUTION, split in PAIRED_SPLITS)
        examples += [] if isinstance(loaded, list) else [loaded]


def _check_guess(annotator: Annotator, row: dict[str, Any]) -> None:
    for kind, entry in row["garments"].items():
        if "parse_map" not in entry and not annotator.looks_alike(row["person"], entry, kind):
            doubt = Unsure(
                f"its {kind} garment does not look like {entry['image']}; --known-pairs takes the names' word"
            )
            raise DataError(row["person"]["image"], str(doubt)) from doubt


def _from_manifest(path: Path, outcome: Outcome) -> Iterator[_Given]:
    manifest, good = Manifest(path, SPLITS[0]), 0
    for count, (number, line) in enumerate(manifest.lines(), 1):
        try:
            row, split = manifest.parse_incomplete(line)
        except ValueError as error:
            outcome.note(fault := DataError(path, f"line {number}: {error}"))
            if count == 100 and not good:  # a file of something else
                raise fault from error
            yield _Given(line)
        else:
            good += 1
            yield _Given(_with_paths(row, lambda name: os.path.join(path.parent, name)), split)
    if not good:
        raise DataError(*next(iter(outcome.faults), (path, "lists no samples")))


def _from_folder(groups: list[list[str]], annotator: Annotator, outcome: Outcome) -> Iterator[_Given]:
    for group in groups:
        people, lay_flats = list[str](), list[str]()
        for image in group:
            try:
                (people if annotator.is_worn(image) else lay_flats).append(image)
            except DataError as error:
                outcome.note(error)
        if not people:
            outcome.unsure.update(((image, "no photo of a person goes with this garment"), None) for image in lay_flats)
        yield from (_Given(row, is_guess=True) for row in folders.rows_of(people, lay_flats))


def _with_paths(row: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def moved(entry: dict[str, Any]) -> dict[str, Any]:
        return entry | {key: change(entry[key]) for key in PATH_KEYS if key in entry}

    return row | {"person": moved(row["person"]), "garments": {k: moved(entry) for k, entry in row["garments"].items()}}
