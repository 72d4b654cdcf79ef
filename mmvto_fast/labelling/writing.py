"""Writes a source's rows as a manifest, with their unknown layout attributes filled in and marked as model-labelled."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmvto_fast.data.errors import DataError
from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.data.records import PersonFiles
from mmvto_fast.data.sources.opening import PROCEDURAL
from mmvto_fast.labelling.accuracy import PREDICTION_BATCH
from mmvto_fast.labelling.labeller import Labeller
from mmvto_fast.labelling.rows import Row, fields_seen_from, read_photo, read_rows
from mmvto_fast.model.storage import write_atomically

REPLACEABLE: dict[str, Callable[[Row], Collection[str]]] = {
    "none": lambda row: (),
    "model": lambda row: row.model_labelled,
    "all": lambda row: Layout._fields,
}


class Query(NamedTuple):
    """What the labeller is asked. Rows that ask the same share one answer."""

    photo: PersonFiles
    known: Layout


@dataclass
class Outcome:
    rows: Counter[str] = field(default_factory=Counter)  # how many were labelled, complete, unworn and unreadable
    faults: dict[tuple[str, ...], None] = field(default_factory=dict)  # (path, cause), each once


class Job:
    """Checks every row and the place to write to when it is made, before any model is loaded.

    `out` is a new file, or `source` itself. `replace` says which answers give way: none, a model's, or all.
    """

    def __init__(self, source: str, out: Path, replace: str = "none") -> None:
        if replace not in REPLACEABLE:
            raise ValueError(f"replace must be one of {', '.join(REPLACEABLE)}, got {replace!r}")
        if source == PROCEDURAL:
            raise ValueError("procedural figures have exact layouts already, and no files to list")
        self._source, self._out, self._replaceable = source, out, REPLACEABLE[replace]
        self._found = _stamp(out)
        self.queries = list(dict.fromkeys(filter(None, map(self._query, read_rows(source)))))
        if out.exists() and (out.is_dir() or not out.samefile(Path(source).expanduser())):
            raise ValueError(f"{out} exists already; give a new file, or the manifest that is being labelled")
        out.parent.mkdir(parents=True, exist_ok=True)

    def run(
        self,
        labeller: Labeller,
        batch_size: int = PREDICTION_BATCH,
        on_photos: Callable[[int], object] = lambda _: None,
    ) -> Outcome:
        """A row whose photo cannot be read stays as it is, so that a second run has only such rows left to do."""
        outcome = Outcome()
        answers: dict[Query, Layout] = {}
        for start in range(0, len(self.queries), batch_size):
            batch, photos = self.queries[start : start + batch_size], {}
            for query in batch:
                try:
                    photos[query] = read_photo(query.photo, labeller.resolution)
                except DataError as fault:
                    outcome.faults[fault.args] = None
            if photos:
                layouts = labeller.predict(list(photos.values()), [query.known for query in photos])
                answers.update(zip(photos, layouts, strict=True))
            on_photos(len(batch))
        out = self._out.resolve()  # through a link, not over it
        write_atomically(out, lambda path: self._write(path, answers, labeller.name, outcome.rows))
        if self._found:
            out.chmod(self._found.mode)
        return outcome

    def _write(self, path: Path, answers: dict[Query, Layout], model: str, tally: Counter[str]) -> None:
        folder = os.path.realpath(self._out.parent)
        # A file name that is not UTF-8 becomes JSON's own escape.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for row in read_rows(self._source):
                fields, query = fields_seen_from(row, folder), self._query(row)
                if query and query in answers:
                    fields |= _labels(row, self._kept(row), answers[query], model)
                    tally["labelled"] += 1
                else:
                    tally["unreadable" if query else "complete" if row.photo else "unworn"] += 1
                print(json.dumps(fields, ensure_ascii=False), file=file)
        if _stamp(self._out) != self._found:
            raise ValueError(f"{self._out} changed while the photos were being labelled, and is left as it is now")

    def _kept(self, row: Row) -> set[str]:
        """The answers that stay. A "not_applicable" that is spelt out is one of them."""
        given = row.fields.get("layout")
        answers = given if isinstance(given, dict) else row.record.layout._asdict()
        return {question for question, answer in answers.items() if answer} - set(self._replaceable(row))

    def _query(self, row: Row) -> Query | None:
        if not row.photo or len(self._kept(row)) == len(Layout._fields):
            return None
        return Query(row.photo, row.layout_without(self._replaceable(row)))


def _labels(row: Row, kept: set[str], predicted: Layout, model: str) -> dict[str, Any]:
    layout = predicted._replace(**{question: getattr(row.record.layout, question) for question in kept})
    earlier = row.fields.get("model_labelled") or {}
    marks = {
        name: [question for question in questions or () if question in kept] for name, questions in earlier.items()
    }
    marks[model] = [question for question in Layout._fields if question not in kept or question in marks.get(model, ())]
    return {
        "layout": {question: answer.name.lower() for question, answer in layout._asdict().items()},
        "model_labelled": {name: questions for name, questions in marks.items() if questions},
    }


class _Stamp(NamedTuple):
    modified: int
    mode: int


def _stamp(path: Path) -> _Stamp | None:
    return _Stamp(path.stat().st_mtime_ns, path.stat().st_mode) if path.exists() else None
