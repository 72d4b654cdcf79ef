"""What goes between a pair of markers in the manual. docs/benchmarking.md describes the markers."""

from fnmatch import fnmatchcase
from itertools import filterfalse
from typing import Any

from mmvto_fast.bench import tables
from mmvto_fast.bench.rows import Row, best_peer, contests, is_timed, our_default


class NoRowsError(ValueError):
    """A filter matches nothing."""


def select(rows: list[Row], filters: dict[str, str]) -> list[Row]:
    """The rows whose fields match the filters: shell patterns, with `|` between alternatives, whose order they take."""
    wanted = [(field, patterns.split("|")) for field, patterns in filters.items()]

    def matches(row: Row, field: str, pattern: str) -> bool:
        return field in row and fnmatchcase(str(row[field]), pattern)

    def place(row: Row) -> list[int]:
        """For each filter, the first alternative that the row matches, or -1."""
        return [next((i for i, p in enumerate(patterns) if matches(row, field, p)), -1) for field, patterns in wanted]

    chosen = sorted((row for row in rows if -1 not in place(row)), key=place)
    # Among all the rows first, so that a misspelt filter is the one to be named.
    for candidates in (rows, chosen):
        for field, pattern in ((field, pattern) for field, patterns in wanted for pattern in patterns):
            if not any(matches(row, field, pattern) for row in candidates):
                raise NoRowsError(f"no committed row has {field}={pattern!r} and passes the other filters")
    return chosen


def _at_their_best(rows: list[Row]) -> list[Row]:
    """Before any filter, so that a peer's best time counts even if it is from a row that is not shown."""
    return [*(row for each in contests(rows).values() for row in each.values()), *filterfalse(is_timed, rows)]


def table(rows: list[Row], *, columns: str = "", transpose: str = "no", **filters: str) -> str:
    rows = select(_at_their_best(rows), filters)
    if columns:
        headings = {field: heading or field for field, _, heading in (c.partition(":") for c in columns.split("|"))}
        if unknown := [field for field in headings if not any(field in row for row in rows)]:
            raise ValueError(f"none of these rows has the field {unknown[0]!r}")
        return tables.field_table(rows, headings)
    found = tables.markdown_tables(rows, transpose == "yes")
    if not found:
        raise ValueError("these rows are not timed contests, so the table needs `columns`")
    return "\n\n".join(text if len(found) == 1 else f"**{title}**\n\n{text}" for title, text in found.items())


def figure(rows: list[Row], *, show: str = "speed", of: str = "", against: str = "*", **filters: str) -> str:
    """One number: a field of one contender's row, or its `speed` or a `FIELD/peer` against the fastest peer named."""
    rows = select(_at_their_best(rows), filters)
    found = contests(rows)
    if not found and len(rows) == 1:
        return _value(rows[0], show)
    if len(found) != 1:
        raise ValueError(f"a figure needs the rows of one case, got {[', '.join(each) for each in found] or len(rows)}")
    [entrants] = found.values()
    if not (row := entrants.get(of) if of else our_default(entrants)):
        raise ValueError(f"`of` must be one of the contenders {list(entrants)}")
    if show != "speed" and not show.endswith("/peer"):
        return _value(row, show)
    named = select(list(entrants.values()), {"contender": against})
    if not (peer := best_peer({each["contender"]: each for each in named})):
        raise ValueError(f"`against` names no peer among {list(entrants)}")
    if show == "speed":
        return tables.speed(row, peer)
    field = show.removesuffix("/peer")
    return tables.formatted("share", _required(row, field) / _required(peer, field))


def _required(row: Row, field: str) -> Any:
    if field not in row:
        raise ValueError(f"the row has no field {field!r}, only {', '.join(row)}")
    return row[field]


def _value(row: Row, field: str) -> str:
    return tables.formatted(field, _required(row, field))
