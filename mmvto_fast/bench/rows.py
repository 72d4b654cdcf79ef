"""Result rows, stored as JSON Lines. A timed row says how long one contender took for some passes of an op's case."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mmvto_fast.environment import environment
from mmvto_fast.formats import Format, brief, parse_json, read_bounded, reading
from mmvto_fast.publishing import claimed_file

Row = dict[str, Any]

FORMAT = Format(key="version")
MAX_FILE_BYTES = 2**28
_NAMES = ("op", "case", "passes", "hardware", "contender")
_GARMENT_COUNT = re.compile(r", \d+( of \d+)? garments")
_SKIP_ABSENT_GARMENTS = ("ours", "flex", "varlen")


class Contest(NamedTuple):
    """What the rows that are compared with each other have in common."""

    op: str
    case: str
    passes: str
    hardware: str


def is_ours(contender: str) -> bool:
    """Any other contender is a peer."""
    return contender.startswith("ours") or contender == "bare kernel"


def work_done(row: Row) -> tuple[str, ...]:
    """Equal for rows in which one contender does the same work, as a dense peer does for any count of garments."""
    case = row["case"] if row["contender"].startswith(_SKIP_ABSENT_GARMENTS) else _GARMENT_COUNT.sub("", row["case"])
    return row["op"], case, row["passes"], row["contender"], row.get("hardware", "")


def stamped(row: Row, device: torch.device) -> Row:
    """With the hardware, the versions and the date."""
    row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
    return FORMAT.stamp(row | environment(device) | {"date": datetime.now(UTC).isoformat(timespec="seconds")})


def is_timed(row: Row) -> bool:
    """A file may hold other rows too, as `make gpu-check`'s does."""
    return "seconds" in row and "contender" in row


def newest(rows: Iterable[Row]) -> list[Row]:
    """The newest timed row for each contest and contender, in the place of the first. With no dates, the last wins."""
    kept: dict[tuple[str, ...], Row] = {}
    for row in filter(is_timed, rows):
        key = tuple(row[name] for name in _NAMES)
        if key not in kept or row.get("date", "") >= kept[key].get("date", ""):
            kept[key] = row
    return list(kept.values())


def contests(rows: Iterable[Row]) -> dict[Contest, dict[str, Row]]:
    """Each contest's newest rows, by contender. Rows of the same work all get the best time among them."""
    rows = newest(rows)
    best = {work_done(row): row for row in sorted(rows, key=lambda row: -row["seconds"])}
    grouped: dict[Contest, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        fastest = best[work_done(row)]
        times: Row = {name: fastest[name] for name in ("seconds", "spread") if name in fastest}
        if "tflop_per_s" in row:  # of this row's own useful work
            times["tflop_per_s"] = row["tflop_per_s"] * row["seconds"] / fastest["seconds"]
        grouped[Contest(*(row[name] for name in Contest._fields))][row["contender"]] = row | times
    return dict(grouped)


def our_default(contest: dict[str, Row]) -> Row | None:
    """The contender named "ours", or else our first."""
    return contest.get("ours") or next((row for name, row in contest.items() if is_ours(name)), None)


def best_peer(contest: dict[str, Row]) -> Row | None:
    peers = [row for name, row in contest.items() if not is_ours(name)]
    return min(peers, key=lambda row: row["seconds"]) if peers else None


def read_rows(path: Path) -> list[Row]:
    rows = []
    with reading(path):
        lines = read_bounded(path, MAX_FILE_BYTES).decode("utf-8-sig").split("\n")
    for number, line in enumerate(lines, 1):
        with reading(f"{path}, line {number}, as a result row"):
            rows += [_checked(parse_json(line))] if line.strip() else []
    return rows


def read_timed_rows(path: Path) -> list[Row]:
    if not (rows := newest(read_rows(path))):
        raise ValueError(f"{path} has no timed rows")
    return rows


def _checked(row: object) -> Row:
    if not isinstance(row, dict):
        raise ValueError("it must be an object")
    FORMAT.check({"version": 1} | row)  # not every row of release 0.2.0 names its version
    if is_timed(row):
        if missing := [name for name in _NAMES if not isinstance(row.get(name), str)]:
            raise ValueError(f"it names no {missing[0]}")
        if not (isinstance(row["seconds"], int | float) and 0 < row["seconds"] < math.inf):
            raise ValueError(f"seconds must be a positive number, got {brief(row['seconds'])}")
    return row


def holds_rows(path: Path) -> bool:
    """Whether the file has nothing but a measurement's rows, and those of `make gpu-check`'s parts."""
    return all(row.keys() & {"hardware", "part", "check"} for row in read_rows(path))


@contextmanager
def appending_rows(path: Path | None) -> Iterator[Callable[[Row], None]]:
    """Claims the file before a long run. Each row is written at once, so that a run which is cut short keeps it."""

    def append(row: Row) -> None:
        with output.path.open("ab+") as file:
            file.seek(max(0, file.tell() - 1))
            unfinished_line = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * unfinished_line + json.dumps(row).encode() + b"\n")

    if path is None:
        yield lambda row: None
    else:
        with claimed_file(path, holds_rows) as output:
            yield append
