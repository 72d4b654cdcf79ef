"""`python -m benchmarks.merge RUN.jsonl`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.command import run
from benchmarks.report import file_stem
from mmvto_fast.bench.rows import Row, holds_rows, is_timed, newest, read_rows, read_timed_rows
from mmvto_fast.publishing import claimed_file

RESULTS = Path(__file__).parent / "results"


def file_for(rows: list[Row], results: Path) -> Path:
    """The committed file that has timed rows from the same hardware, or else a new one named after it."""
    hardware = {row["hardware"] for row in rows}
    for path in sorted(results.glob("*.jsonl")):
        if any(row["hardware"] in hardware for row in newest(read_rows(path))):
            return path
    return results / f"{file_stem(rows[0]['hardware'])}.jsonl"


def main(
    files: list[Path], into: Annotated[Path | None, typer.Option(help="Default: the file for that hardware.")] = None
) -> None:
    """Merge timed rows into the committed ones. A newer row replaces its like: same case, contender and hardware."""
    for path in files:
        rows = read_timed_rows(path)
        # A run on a GPU has rows from its host too, such as the loader's. They must not choose the file.
        target = into or file_for([row for row in rows if "cuda" in row] or rows, RESULTS)
        with claimed_file(target, holds_rows) as output:
            held = read_rows(target) if target.exists() else []
            before, merged = newest(held), newest([*held, *rows])
            text = "".join(json.dumps(row) + "\n" for row in (*merged, *(row for row in held if not is_timed(row))))
            output.publish(lambda draft, text=text: draft.write_text(text))
        replaced = sum(old != new for old, new in zip(before, merged, strict=False))
        print(f"{target}: {len(merged) - len(before)} added and {replaced} replaced, of the {len(rows)} in {path}")


if __name__ == "__main__":
    run(main)
