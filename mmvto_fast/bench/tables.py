"""Result rows as tables: one for a terminal, and Markdown ones for the manual."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mmvto_fast.bench.rows import Row, best_peer, contests, our_default

_SPEED = "ours against the best peer"
VERSIONS = ("python", "torch", "triton", "cuda", "cudnn")


def formatted(field: str, value: Any) -> str:
    """A row's value, in the unit that its field's name implies."""
    if isinstance(value, dict):
        return ", ".join(f"{key}={item}" for key, item in value.items())
    if not isinstance(value, int | float):
        return str(value)
    if field.endswith("seconds"):
        return _with_unit(value, {"s": 1, "ms": 1e-3, "µs": 1e-6})
    if field.endswith("bytes"):
        return _with_unit(value, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10})
    if field == "speed_up":
        return f"{value:.2f}×"
    if field.endswith(("_gap", "error")):
        return f"{value:.0e}" if value < 0.01 else f"{value:.1%}"
    if field == "spread" or "share" in field:
        return f"{value:.0%}"
    return f"{value:,}" if isinstance(value, int) else _three_digits(value)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _with_unit(value: float, units: dict[str, float]) -> str:
    """`units` go from the largest to the smallest."""
    unit = next((name for name, size in units.items() if abs(value) >= size), list(units)[-1])
    return f"{_three_digits(value / units[unit])} {unit}"


def _field(row: Row, field: str) -> str:
    return formatted(field, row[field]) if field in row else ""


def _throughput(row: Row) -> str:
    if "gb_per_s" in row:
        return f"{row['gb_per_s']:,.1f} GB/s ({_field(row, 'share_of_copy')})"
    share = f" ({_field(row, 'share_of_peak')})" if "share_of_peak" in row else ""
    return f"{_field(row, 'tflop_per_s')} TFLOP/s{share}" if "tflop_per_s" in row else ""


def speed(row: Row | None, peer: Row | None) -> str:
    """How many times as fast as the peer. It is marked if half the two spreads together could make it 1."""
    if not (row and peer):
        return ""
    ratio, noise = peer["seconds"] / row["seconds"], (row.get("spread", 0) + peer.get("spread", 0)) / 2
    return formatted("speed_up", ratio) + " (within noise)" * (row is not peer and abs(math.log(ratio)) < noise)


def aligned(lines: Sequence[Sequence[str] | str], justify: Any = str.rjust) -> str:
    """Columns for a terminal, without any that is empty below the first line. A plain string is a heading."""
    columns = list(zip(*(line for line in lines if not isinstance(line, str)), strict=True))
    widths = {index: max(map(len, cells)) for index, cells in enumerate(columns) if any(cells[1:])}

    def text(cells: Sequence[str]) -> str:
        return "  ".join((justify if index else str.ljust)(cells[index], width) for index, width in widths.items())

    return "\n".join(line if isinstance(line, str) else text(line).rstrip() for line in lines)


def terminal_table(rows: Iterable[Row]) -> str:
    """Every timed row, under a heading for its contest. `speed` is against the contest's best peer."""
    lines: list[Sequence[str] | str] = [["", "time", "spread", "speed", "throughput", "peak", "saved"]]
    for contest, entrants in contests(rows).items():
        first = next(iter(entrants.values()))
        machine = f"{contest.hardware}; {', '.join(f'{key} {first[key]}' for key in VERSIONS if key in first)}"
        lines += [machine] * (machine not in lines) + [", ".join(contest[:3])]
        for name, row in entrants.items():
            backend, times = row.get("backend", name), (_field(row, "seconds"), _field(row, "spread"))
            cells = [f"  {name}" if name.endswith(backend) else f"  {name} ({backend})", *times]
            cells += [speed(row, best_peer(entrants)), _throughput(row)]
            lines.append([*cells, _field(row, "peak_bytes"), _field(row, "saved_bytes")])
    return aligned([*lines[1:2], lines[0], *lines[2:]])


def markdown_tables(rows: Iterable[Row], transpose: bool = False) -> dict[str, str]:
    """A table for each op and machine, by its title: a line for each case, and a column for each contender."""
    tables: dict[str, dict[tuple[str, str], dict[str, Row]]] = {}
    for contest, entrants in contests(rows).items():
        tables.setdefault(f"{contest.op} on {contest.hardware}", {})[contest.case, contest.passes] = entrants
    return {title: _contest_table(lines, transpose) for title, lines in tables.items()}


def markdown_report(rows: Iterable[Row]) -> str:
    return "\n\n".join(f"{title}\n\n{table}" for title, table in markdown_tables(rows).items())


def _contest_table(lines: dict[tuple[str, str], dict[str, Row]], transpose: bool) -> str:
    contenders = list(dict.fromkeys(name for entrants in lines.values() for name in entrants))
    cases, passes = zip(*lines, strict=True)
    columns = [["case", *cases], ["passes", *passes]] if len(set(passes)) > 1 else [[f"case ({passes[0]})", *cases]]
    columns += [[name, *(_cell(line[name]) if name in line else "" for line in lines.values())] for name in contenders]
    if any(speeds := [speed(our_default(line), best_peer(line)) for line in lines.values()]):
        columns.append([_SPEED, *speeds])
    return _markdown(columns if transpose else list(zip(*columns, strict=True)))


def _cell(row: Row) -> str:
    memory = [f"{_field(row, f'{kind}_bytes')} {kind}" for kind in ("peak", "saved") if f"{kind}_bytes" in row]
    return ", ".join(filter(None, [_field(row, "seconds"), _throughput(row), *memory]))


def field_table(rows: Iterable[Row], headings: dict[str, str], draw: Any = None) -> str:
    """A line for each row, timed or not, and a column for each field in `headings`."""
    return (draw or _markdown)([[*headings.values()], *([_field(row, field) for field in headings] for row in rows)])


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    header, *body = lines
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *body))
