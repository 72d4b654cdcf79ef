"""Plots of result rows. Each gives None if no row has what it shows."""

import itertools
import math
from collections.abc import Iterable

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from mmvto_fast.bench.rows import Row, best_peer, contests, is_ours

_DPI = 110
_PANELS_ACROSS = 3


def _colour(contender: str) -> str:
    return "#1a7f37" if is_ours(contender) else "#0969da" if "compile" in contender else "#57606a"


def speed_plot(rows: Iterable[Row]) -> Figure | None:
    """A line for each case, with each contender's speed against that line's best peer, and its spread as a bar."""
    lines = {contest: entrants for contest, entrants in contests(rows).items() if best_peer(entrants)}
    if not lines:
        return None
    points: dict[str, list[tuple[float, int, float]]] = {}
    for height, entrants in enumerate(lines.values()):
        for name, row in entrants.items():
            speed = best_peer(entrants)["seconds"] / row["seconds"]
            points.setdefault(name, []).append((speed, height, speed * min(row.get("spread", 0), 1) / 2))
    figure = Figure(figsize=(12, 1.4 + 0.25 * max(len(lines), len(points))), dpi=_DPI, layout="constrained")
    axes = figure.subplots()
    for (name, spots), marker in zip(points.items(), itertools.cycle("os^DvP*X<>ph")):
        fill = "full" if is_ours(name) else "none"
        speeds, heights, spreads = zip(*spots, strict=True)
        axes.errorbar(speeds, heights, xerr=spreads, fmt=marker, color=_colour(name), fillstyle=fill, label=name)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set(xscale="log", xlabel="speed against the best peer", ylim=(len(lines) - 0.5, -0.5))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5, 7)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda speed, _: f"{speed:g}×"))
    axes.set_yticks(range(len(lines)), [f"{contest.case}, {contest.passes}" for contest in lines])
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3)
    axes.set_title("; ".join(dict.fromkeys(f"{contest.op} on {contest.hardware}" for contest in lines)), fontsize=10)
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def memory_plot(rows: Iterable[Row]) -> Figure | None:
    """A panel for each case, with each contender's peak memory against its time."""
    panels = contests(row for row in rows if "peak_bytes" in row)
    if not panels:
        return None
    across = min(len(panels), _PANELS_ACROSS)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(5.5 * across, 4 * down), dpi=_DPI, layout="constrained")
    for index, (contest, entrants) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, index)
        points = {name: (r["peak_bytes"] / r.get("samples", 1) / 2**30, r["seconds"]) for name, r in entrants.items()}
        for name, point in points.items():
            axes.plot(*point, "o" if is_ours(name) else "s", color=_colour(name))
            axes.annotate(name, point, xytext=(5, 3), textcoords="offset points", color=_colour(name), fontsize=8)
        axes.set_xlim(0, 1.2 * max(memory for memory, _ in points.values()) or 1)
        axes.margins(y=0.1)
        each = " a sample" if any("samples" in row for row in entrants.values()) else ""
        axes.set(xlabel=f"peak activations, GiB{each}", ylabel=f"seconds{each}")
        axes.set_title(f"{contest.case}\n{contest.hardware}", fontsize=10)
    return figure


def loss_plot(rows: Iterable[Row]) -> Figure | None:
    """A panel for each case, with each run's held-out loss."""
    runs = [row for row in rows if "curve" in row]
    if not (cases := list(dict.fromkeys(row["case"] for row in runs))):
        return None
    figure = Figure(figsize=(5.5 * len(cases), 3.5), dpi=_DPI, layout="constrained")
    for case, axes in zip(cases, figure.subplots(1, len(cases), squeeze=False)[0], strict=True):
        for row in (row for row in runs if row["case"] == case):
            colour, line = _colour("eager" if row["quantize"] == "none" else "ours"), ("-", "--", ":")[row["seed"] % 3]
            axes.plot(
                *zip(*row["curve"], strict=True), line, color=colour, label=f"{row['quantize']}, seed {row['seed']}"
            )
        axes.set(title=case, xlabel="step", ylabel="held-out loss")
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    return figure


PLOTS = {"speed": speed_plot, "memory": memory_plot, "loss": loss_plot}
