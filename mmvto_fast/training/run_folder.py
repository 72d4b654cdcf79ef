"""A run's folder: who may write to it, its `config.json` and its `metrics.jsonl`. For one rank to use."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from mmvto_fast.formats import Format, check_count, parse_json, read_json, reading
from mmvto_fast.model import storage
from mmvto_fast.publishing import held_folder, sync
from mmvto_fast.training.recipe import MAX_STEPS, Recipe
from mmvto_fast.training.settings import Settings, parse_settings

# Of the folder's files, the stored recipe and the rows of metrics. Version 1 lacks `warmup_each_stage` and `step`.
FORMAT = Format(version=2, key="run_format_version")
METRICS_FILE = "metrics.jsonl"
CHECKPOINTS_FOLDER = "checkpoints"
SHEETS_FOLDER = "samples"
MAX_ROW_BYTES = 2**16
# How a run whose recipe lacks these keys was trained, so that it goes on as it began.
_BEFORE_THEIR_KEYS = {"layout_dropout": 0.0, "warmup_each_stage": False}


def describe(recipe: Recipe, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that a run adds to the model's `config.json`."""
    return FORMAT.stamp({"recipe": asdict(recipe), **facts})


def stored_settings(folder: Path) -> Settings:
    """The recipe of the run in `folder`, or nothing if there is no run."""
    path = folder / storage.CONFIG_FILE
    if not path.exists():
        return {}
    stored = read_json(path)
    with reading(path):
        if not isinstance(stored, dict) or not isinstance(stored.get("recipe"), dict):
            raise ValueError("it was not written by train")
        FORMAT.check(stored)
        settings = parse_settings(_BEFORE_THEIR_KEYS | stored["recipe"])
        Recipe(**settings)
    return settings


def export_facts(folder: Path) -> dict[str, Any]:
    """The entries of `config.json` that describe the exported weights, and hold for as long as those stay."""
    stored = read_json(path := folder / storage.CONFIG_FILE)
    with reading(path):
        check_count("step", stored.get("step", 0), MAX_STEPS, least=0)
    return {key: stored[key] for key in ("weights", "step", "resolution", "trained_on") if key in stored}


def claimed(folder: Path, resume: bool) -> AbstractContextManager[None]:
    """Hold `folder` for this run alone, if that destroys nothing."""
    return held_folder(folder, partial(_check_usable, folder, resume))


def _check_usable(folder: Path, resume: bool, names: set[str]) -> None:
    if names and storage.CONFIG_FILE not in names:
        raise ValueError(f"{folder} is not empty, and holds no run; give another --out")
    stored_settings(folder)
    if not resume and any(_holds_something(folder / name) for name in names - {storage.CONFIG_FILE}):
        raise ValueError(f"{folder} already holds a run; pass --resume to continue it, or give another --out")


def _holds_something(path: Path) -> bool:
    """A run that failed before its first step leaves an empty file of metrics, and its folder may be used again."""
    return path.name != METRICS_FILE or path.stat().st_size > 0


class MetricsFile:
    """One JSON row a step. Opening it drops the rows after `steps_done`, which a resumed run writes again."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        self._path = folder / METRICS_FILE
        with self._path.open("a+b") as file:
            file.seek(0)
            kept = 0
            while line := file.readline(MAX_ROW_BYTES):
                if _is_row_up_to(line, steps_done):
                    kept = file.tell()
            file.truncate(kept)

    def append(self, row: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(row, allow_nan=False) + "\n")
        except OSError as error:
            raise OSError(f"cannot write {self._path}: {error}") from error

    def sync(self) -> None:
        with suppress(OSError):  # no reason to go without the checkpoint
            sync(self._path)


def _is_row_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and parse_json(line)["step"] <= step
    except (ValueError, KeyError, TypeError):  # cut off by a kill or a full disk
        return False
