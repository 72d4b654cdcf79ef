"""Gathers the doctor's findings as JSON data, and draws them."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.markup import escape
from rich.table import Table

from mmvto_fast.doctor.trials import Result, contenders, run_trial
from mmvto_fast.doctor.workloads import Workload, model_workloads
from mmvto_fast.environment import environment
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops.attention.flash_attn import PACKAGES
from mmvto_fast.ops.auto_table import OVERRIDE_VARIABLE
from mmvto_fast.ops.dispatch import architecture_name
from mmvto_fast.ops.tensors import FLOAT_DTYPES, dtype_name

Findings = dict[str, Any]

# In tokens: more than one tile and not a whole number of them, yet quick in fp64.
_CHECKED_GRID = (13, 11)


def check_backends(config: UDiTConfig, device: torch.device) -> list[Result]:
    """Every backend in every dtype, at the model's deepest norm and its head size."""
    height, width = (config.stride * tokens for tokens in _CHECKED_GRID)
    workloads = []
    for dtype in FLOAT_DTYPES:
        calls = model_workloads(config, (height, width), dtype_name(dtype))
        workloads += [call for call in calls if call.family == "attention" or call.shape[2:] == _CHECKED_GRID]
    return [result for each in contenders(device) for result in run_trial(each, workloads, device, timed=False)]


def findings(device: torch.device, workloads: Sequence[Workload], results: Sequence[Result]) -> Findings:
    versions = {name: _installed_version(name) for name in ("mmvto_fast", *(name for name, _ in PACKAGES.values()))}
    table = {"arch": architecture_name(device), "auto table": os.environ.get(OVERRIDE_VARIABLE) or "committed"}
    return {
        "environment": environment(device) | versions | table,
        "results": [_row(result) for result in results],
        "auto": {workload.label: workload.backend(device, "auto") for workload in workloads},
        "healthy": not any(result.status in ("wrong", "failed") for result in results),
    }


def draw(found: Findings, console: Console) -> None:
    console.print(_table("Environment", ("", ""), list(found["environment"].items())))
    timed = any(row["seconds"] for row in found["results"])
    headers = ("op", "backend", "status", "error / limit", "time or reason" if timed else "reason")
    console.print(_table("Backends against the fp64 oracle", headers, _result_lines(found["results"], timed)))
    console.print(_table("What auto picks", ("call", "backend"), list(found["auto"].items())))


def _installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _row(result: Result) -> dict[str, Any]:
    workload, error = result.workload, result.error
    return {
        "family": workload.family,
        "call": workload.label,
        "dtype": workload.dtype,
        "backend": result.contender.label,
        "status": result.status,
        "detail": result.detail,
        "error": error if error is not None and math.isfinite(error) else None,  # JSON has no NaN
        "limit": result.limit,
        "seconds": result.seconds,
    }


def _result_lines(rows: Sequence[dict[str, Any]], timed: bool) -> list[tuple[str, ...]]:
    """A line for each timed call. Other rows fold into one for each backend and outcome, with its worst error."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for row in rows:
        op = row["family"]
        if row["limit"] is not None:
            op = row["call"] if timed else f"{op} {row['dtype']}"
        groups[op, row["backend"], row["status"], row["detail"]].append(row)
    lines: list[tuple[str, ...]] = []
    for (op, backend, status, detail), group in groups.items():
        worst = max(group, key=lambda row: row["error"] or 0)
        error = "" if worst["error"] is None else f"{worst['error']:.1e} / {worst['limit']:.1e}"
        lines.append((op, backend, status, error, f"{worst['seconds'] * 1e3:.3g} ms" if worst["seconds"] else detail))
    return sorted(lines, key=lambda line: line[0]) if timed else lines


def _table(title: str, headers: Sequence[str], lines: Sequence[Sequence[str]]) -> Table:
    table = Table(*headers, title=title, title_justify="left", show_header=any(headers), box=box.SIMPLE)
    for line in lines:
        table.add_row(*map(escape, line))
    return table
