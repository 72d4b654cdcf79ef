"""What a run shows while it goes: a progress bar or log lines, and TensorBoard."""

import math
import resource
import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mmvto_fast.training.recipe import Recipe

Row = Mapping[str, Any]  # of metrics.jsonl

SMOOTHED_STEPS = 20
LOG_SECONDS = 10  # between lines, where the output is not a terminal


def peak_memory_gib(device: torch.device) -> float:
    """Allocated by tensors on a GPU; resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def say(text: str) -> None:
    """Print a line as it is. While the bar shows, rich puts what is printed above it."""
    print(text, flush=True)


class Display:
    """A bar on a terminal, and a line now and then in a log file."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._recent: deque[Row] = deque(maxlen=SMOOTHED_STEPS)
        self._last_line = -math.inf
        self._console = Console()
        self._bar = Progress(BarColumn(12), TextColumn("{task.description}", markup=False), console=self._console)
        self._task = self._bar.add_task("starting", total=recipe.steps)

    def __enter__(self) -> "Display":
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def show(self, row: Row) -> None:
        if self._recent and self._recent[-1]["stage"] != row["stage"]:
            self._recent.clear()
        self._recent.append(row)
        if self._console.is_interactive:
            self._bar.update(self._task, completed=row["step"], description=self._status(row))
        elif time.monotonic() - self._last_line >= LOG_SECONDS or row["step"] == self._recipe.steps:
            self._last_line = time.monotonic()
            say(self._status(row))
        if row["skipped"]:
            say(f"step {row['step']} is skipped: its gradients are not finite, or its loss has exploded")
        if row.get("held_out_loss") is not None:
            say(f"step {row['step']}: held-out loss {row['held_out_loss']:.4f}")

    def _status(self, row: Row) -> str:
        losses = [recent["loss"] for recent in self._recent if recent["loss"] is not None]
        seconds, waited = (fmean(recent[name] for recent in self._recent) for name in ("seconds", "data_wait_seconds"))

        def rate(name: str) -> float:
            return fmean(recent[name] * recent["seconds"] for recent in self._recent) / seconds

        mfu = "" if row["mfu"] is None else f" ({rate('mfu'):.0%} MFU)"
        return (
            f"step {row['step']}/{self._recipe.steps}  loss {fmean(losses) if losses else math.nan:.4f}  "
            f"{self._recipe.batch_size / seconds:.3g} images/s  {rate('tflops_per_second'):.3g} TFLOP/s{mfu}  "
            f"data wait {waited / seconds:.0%}  {row['peak_memory_gib']:.1f} GiB  "
            f"{timedelta(seconds=round(seconds * self._steps_left(row)))} left"
        )

    def _steps_left(self, row: Row) -> float:
        """In steps of the current stage, taking a step's time to grow with its pixels."""
        pixels = sum(
            math.prod(stage.resolution) * len(range(max(steps.start, row["step"] + 1), steps.stop))
            for stage, steps in self._recipe.schedule()
        )
        return pixels / math.prod(self._recipe.stages[row["stage"] - 1].resolution)


class Board:
    """The numbers of each row as TensorBoard scalars. Events after `steps_done`, from before a kill, are hidden."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=steps_done + 1)

    def show(self, row: Row) -> None:
        scalars = {**row, **{f"held_out_loss/t={t}": loss for t, loss in row.get("held_out_by_t", {}).items()}}
        for name, value in scalars.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, row["step"])

    def close(self) -> None:
        self._writer.close()
