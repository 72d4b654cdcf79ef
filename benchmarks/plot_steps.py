"""`python -m benchmarks.plot_steps ROWS.jsonl PLOT.svg`."""

from pathlib import Path

from benchmarks.command import run
from benchmarks.plots import memory_plot
from mmvto_fast.bench.rows import read_rows
from mmvto_fast.publishing import claimed_file

_TITLE = "mmvto_fast training steps"  # by which it knows a plot that it may replace


def main(rows: Path, plot: Path) -> None:
    """Plot the training step's rows, memory against time."""
    if not (figure := memory_plot(row for row in read_rows(rows) if row.get("op") == "training step")):
        raise ValueError(f"{rows} has no rows from benchmarks/test_step.py")
    metadata = {"metadata": {"Title": _TITLE}} if plot.suffix.lower() in (".png", ".svg", ".pdf") else {}
    with claimed_file(plot, lambda path: _TITLE.encode() in path.read_bytes()) as output:
        output.publish(lambda draft: figure.savefig(draft, **metadata))


if __name__ == "__main__":
    run(main)
