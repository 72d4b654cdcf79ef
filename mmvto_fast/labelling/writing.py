"""Writes a source's rows as a manifest, with their unknown layout attributes filled in and marked as model-labelled."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from mmvto_fast.data.errors import DataError
from mmvto_fast.data.layout.questions import Layout, Rolled
from mmvto_fast.data.sources.opening import PROCEDURAL
from mmvto_fast.formats import brief, check_count
from mmvto_fast.labelling.labeller import MAX_BATCH, PREDICTION_BATCH, Labeller
from mmvto_fast.labelling.photos import QUESTIONS_OF_KIND, Photo, answering_photo
from mmvto_fast.labelling.rows import BadLine, Row, read_rows
from mmvto_fast.publishing import claimed_file

REPLACE = ("none", "model", "all")


@dataclass
class Outcome:
    model: str
    rows: Counter[str] = field(default_factory=Counter)  # how many were labelled, complete, no_top and faulty
    faults: dict[tuple[str, ...], None] = field(default_factory=dict)  # (path, cause), each once


def write_labels(
    source: str,
    out: Path,
    load_labeller: Callable[[], Labeller],
    replace: str = "none",
    batch_size: int = PREDICTION_BATCH,
    on_rows: Callable[[int, int], object] = lambda done, total: None,
) -> Outcome:
    """`out` is a new file, or `source` itself. `replace` says which answers give way: none, a model's, or all.

    A faulty row stays as it is, so that a second run has only such rows left to do.
    """
    if replace not in REPLACE:
        raise ValueError(f"replace must be one of {', '.join(REPLACE)}, got {brief(replace)}")
    if source == PROCEDURAL:
        raise ValueError("procedural figures have exact layouts already, and no files to list")
    check_count("batch_size", batch_size, MAX_BATCH)
    with claimed_file(out, Path(source).expanduser().samefile) as output:
        total = sum(1 for _ in read_rows(source))
        job = _Job(load_labeller(), replace, os.path.realpath(out.parent))

        def write(draft: Path) -> None:
            # A file name that is not UTF-8 becomes JSON's own escape.
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                for rows in batched(read_rows(source), batch_size):
                    file.writelines(f"{line}\n" for line in job.lines(rows))
                    on_rows(job.outcome.rows.total(), total)

        output.publish(write)
    return job.outcome


class _Query(NamedTuple):
    """What the labeller is asked. Rows that ask the same share one answer."""

    photo: Photo
    known: Layout


class _Verdict(NamedTuple):
    """What becomes of a row."""

    fate: str
    kept: Collection[str] = ()  # the questions whose answers stay
    query: _Query | None = None


class _Job:
    def __init__(self, labeller: Labeller, replace: str, folder: str) -> None:
        self._labeller, self._replace, self._folder = labeller, replace, folder
        self._answers: dict[_Query, Layout] = {}
        self.outcome = Outcome(labeller.name)

    def lines(self, rows: Sequence[Row | BadLine]) -> Iterator[str]:
        """The new manifest's lines for these rows, whose photos share one call of the labeller."""
        verdicts, pictures = [], dict[_Query, Image.Image]()
        for row in rows:
            try:
                verdict = self._judge(row)
                if (query := verdict.query) and query not in self._answers and query not in pictures:
                    pictures[query] = query.photo.read(self._labeller.resolution)
            except DataError as fault:
                self.outcome.faults[fault.args] = None
                verdict = _Verdict("faulty")
            verdicts.append(verdict)
        if pictures:
            layouts = self._labeller.predict(list(pictures.values()), [query.known for query in pictures])
            self._answers.update(zip(pictures, layouts, strict=True))
        for row, verdict in zip(rows, verdicts, strict=True):
            self.outcome.rows[verdict.fate] += 1
            if isinstance(row, Row):
                yield json.dumps(self._fields(row, verdict), ensure_ascii=False)
            elif row.text:
                yield row.text

    def _judge(self, row: Row | BadLine) -> _Verdict:
        if isinstance(row, BadLine):
            raise row.fault
        kept = _answered(row) - (set() if self._replace == "none" else row.model_labelled)
        if self._replace != "all" and kept.issuperset(Layout._fields):
            return _Verdict("complete", kept)  # before any file is read
        if not (photo := answering_photo(row.record, row.split)):
            return _Verdict("no_top", kept)
        if self._replace == "all":  # an answer of someone's own gives way only to another answer
            kept -= set(photo.questions)
        if kept.issuperset(photo.questions):
            return _Verdict("complete", kept)
        return _Verdict("labelled", kept, _Query(photo, row.layout_of(kept & set(QUESTIONS_OF_KIND[photo.kind]))))

    def _fields(self, row: Row, verdict: _Verdict) -> dict[str, Any]:
        fields, (fate, kept, query) = row.fields_seen_from(self._folder), verdict
        if fate == "faulty" or (not query and kept == _answered(row)):
            return fields
        new = {}
        if query:
            predicted = self._answers[query]
            implied = ["rolled"] if predicted.rolled == Rolled.SLEEVE_NOT_LONG else []
            new = {key: getattr(predicted, key) for key in (*query.photo.questions, *implied) if key not in kept}
        answers = row.record.layout._replace(**new)._asdict()
        earlier = (fields.get("model_labelled") or {}).items()
        marks = {
            name: {key for key in keys or () if key in kept or key not in Layout._fields} for name, keys in earlier
        }
        marks.setdefault(self._labeller.name, set()).update(new)
        return fields | {
            "layout": {key: answer.name.lower() for key, answer in answers.items() if key in kept or key in new},
            "model_labelled": {name: _in_order(keys) for name, keys in marks.items() if keys},
        }


def _in_order(keys: set[str]) -> list[str]:
    return [key for key in Layout._fields if key in keys] + sorted(keys.difference(Layout._fields))


def _answered(row: Row) -> set[str]:
    """A "not_applicable" that is spelt out is an answer."""
    given = row.fields.get("layout")
    answers = given if isinstance(given, dict) else row.record.layout._asdict()
    return {question for question, answer in answers.items() if answer}
