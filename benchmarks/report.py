"""The folder that `make bench` leaves: rows.jsonl, tables.md and the plots. `latest` beside it links to it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from mmvto_fast.bench.rows import Row, appending_rows
from mmvto_fast.bench.tables import markdown_report
from mmvto_fast.publishing import write_file


def file_stem(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-")


@contextmanager
def reporting(parent: Path) -> Iterator[Callable[[Row], None]]:
    """A run that measures nothing leaves no folder, and `latest` as it was."""
    from benchmarks.plots import PLOTS  # matplotlib, which a run with no report can do without

    folder, latest, rows = parent.resolve() / datetime.now().strftime("%Y-%m-%d-%H%M%S"), parent / "latest", []
    if latest.exists() and not latest.is_symlink():
        raise ValueError(f"{latest} is no link to an earlier run; give another folder")

    def add(row: Row) -> None:
        append(row)
        rows.append(row)
        latest.unlink(missing_ok=True)
        latest.symlink_to(folder.name)

    with appending_rows(folder / "rows.jsonl") as append:
        yield add
        if rows:
            write_file(folder / "tables.md", lambda draft: draft.write_text(markdown_report(rows) + "\n", "utf-8"))
            print(f"rows, tables and plots: {folder}")
        for op, kind in ((op, kind) for op in dict.fromkeys(row["op"] for row in rows) for kind in PLOTS):
            if figure := PLOTS[kind]([row for row in rows if row["op"] == op]):
                write_file(folder / f"{file_stem(op)}-{kind}.png", figure.savefig)
