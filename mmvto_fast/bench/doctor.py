"""Checks each backend on this machine, in a process of its own, and reports the findings."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any, Literal

import torch

from mmvto_fast.bench.case import OpCase, UnavailableError, WrongResultError
from mmvto_fast.bench.cases import model_cases
from mmvto_fast.bench.cases.conv import ConvCase, NormConvCase
from mmvto_fast.bench.cases.quantize import Int8ConvCase
from mmvto_fast.bench.check import BOTH
from mmvto_fast.bench.isolation import ChildFailedError, call_isolated
from mmvto_fast.bench.tables import aligned, formatted
from mmvto_fast.bench.timing import median_seconds
from mmvto_fast.environment import environment, free_bytes
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops import BACKENDS, auto_table
from mmvto_fast.ops.attention.flash_attn import PACKAGES
from mmvto_fast.ops.attention.sdpa import GPU_KERNELS
from mmvto_fast.ops.dispatch import architecture_name, overriding
from mmvto_fast.ops.tensors import FLOAT_DTYPES, dtype_name

_TIMEOUT_SECONDS = 600.0
_MOST_PROCESSES, _PROCESS_BYTES = 12, 2**30  # each has a CUDA context
# In tokens or pixels: more than one tile and not a whole number of them, yet quick in fp64.
_CHECKED_GRID = (13, 11)
_CHECKED_CHANNELS, _CHECKED_INT8_CHANNELS = 72, 144  # of a conv, likewise


@dataclass(frozen=True)
class Candidate:
    """A backend that the auto table could name, and the table's settings that it runs under."""

    family: str
    backend: str
    variant: str = ""
    settings: auto_table.Rule = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.backend} ({self.variant})" if self.variant else self.backend


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    case: OpCase
    status: Literal["ok", "refused", "wrong", "failed"]
    detail: str = ""
    error: float | None = None  # of the output or gradient that is nearest to its limit
    limit: float | None = None
    seconds: float | None = None  # forward and backward


def candidates(device: torch.device) -> list[Candidate]:
    """Every backend; on a GPU, `sdpa` once for each of PyTorch's kernels."""
    found = []
    for family, backend in ((family, backend) for family, names in BACKENDS.items() for backend in names):
        if backend == "sdpa" and device.type == "cuda":
            found += [Candidate(family, backend, name, {"sdpa_kernels": [name]}) for name in GPU_KERNELS]
        elif (family, backend) != ("conv", "reference"):  # which has the kernels of `library`, and saves more
            found.append(Candidate(family, backend))
    return found


def checked_cases(config: UDiTConfig) -> list[OpCase]:
    """Every op in every dtype, on a small grid: at the model's deepest level, but for the convs' channels."""
    cases: list[OpCase] = []
    for dtype in FLOAT_DTYPES:
        model = model_cases(config, (config.stride * _CHECKED_GRID[0], config.stride * _CHECKED_GRID[1]), dtype)
        others = [case for case in model if case.family.name != "conv"]
        cases += [
            case for case in others if case.family.name not in ("norm", "quantize") or case.shape[2:] == _CHECKED_GRID
        ]
        shape = (2, _CHECKED_CHANNELS, *(2 * side for side in _CHECKED_GRID))
        cases += [NormConvCase(shape, dtype, groups=8, kernel=kernel) for kernel in (3, 1)]
        cases += [ConvCase(shape, dtype, form) for form in ("3x3", "1x1", "down", "up")]
        cases.append(ConvCase((2, math.prod(_CHECKED_GRID), _CHECKED_CHANNELS), dtype, "linear"))
        cases.append(Int8ConvCase((2, _CHECKED_INT8_CHANNELS, *_CHECKED_GRID), dtype))
        cases.append(Int8ConvCase((2, math.prod(_CHECKED_GRID), _CHECKED_INT8_CHANNELS), dtype, "linear"))
    return cases


def side_by_side(device: torch.device, cases: Sequence[OpCase]) -> int:
    """How many processes may check these cases at once. On a CPU, one already has every core."""
    if device.type != "cuda":
        return 1
    each = _PROCESS_BYTES + max(case.bytes_needed("eager") for case in cases)
    return max(1, min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, free_bytes(device) // 2 // each))


def examine(candidate: Candidate, cases: Sequence[OpCase], device: torch.device, timed: bool) -> list[Result]:
    """The candidate's results on the cases of its family."""
    cases = [case for case in cases if case.family.name == candidate.family]
    try:
        return call_isolated(_results, candidate, cases, device, timed, timeout=_TIMEOUT_SECONDS)
    except ChildFailedError as error:
        return [Result(candidate, case, "failed", str(error)) for case in cases]


def _results(candidate: Candidate, cases: Sequence[OpCase], device: torch.device, timed: bool) -> list[Result]:
    with overriding(candidate.settings):
        return [_result(candidate, case, device, timed) for case in cases]


def _result(candidate: Candidate, case: OpCase, device: torch.device, timed: bool) -> Result:
    from triton.runtime.errors import OutOfResources

    result, mode = functools.partial(Result, candidate, case), ""
    try:
        [trial] = case.trials(f"ours, {candidate.backend}", BOTH, device)
        seconds = median_seconds(trial.call, device) if timed else None
        if (candidate.family, candidate.backend) == ("attention", "cuda"):  # it has a second backward kernel
            mode = "the deterministic "
            torch.use_deterministic_algorithms(True, warn_only=True)
            case.trials("ours, cuda", BOTH, device)
    except (UnavailableError, OutOfResources, torch.OutOfMemoryError) as refusal:
        return result("refused", str(refusal).rpartition("this call: ")[2].partition(". ")[0])
    except WrongResultError as wrong:
        worst = wrong.accuracy
        return result("wrong", f"{mode}{worst.name} is over its limit", worst.error, worst.limit)
    finally:
        if mode:
            torch.use_deterministic_algorithms(False)
    return result("ok", "", trial.facts["error"], trial.facts["error_limit"], seconds)


def findings(device: torch.device, cases: Sequence[OpCase], results: Sequence[Result]) -> dict[str, Any]:
    """As JSON data, with what `auto` picks for `cases`."""
    versions = {name: installed_version(name) for name in ("mmvto_fast", *(name for name, _ in PACKAGES.values()))}
    table = {"arch": architecture_name(device), "auto table": os.environ.get(auto_table.OVERRIDE_VARIABLE)}
    return {
        "environment": environment(device) | versions | {key: value or "committed" for key, value in table.items()},
        "results": [_row(result) for result in results],
        "auto": {_label(case): case.backend("auto", device) for case in cases},
        "healthy": not any(result.status in ("wrong", "failed") for result in results),
    }


def report(found: dict[str, Any]) -> str:
    """A line for each timed call. Other rows fold into one for each backend and outcome, with its worst error."""
    groups: dict[tuple[str, ...], list[dict[str, Any]]] = defaultdict(list)
    for row in found["results"]:
        op = row["call"] if row["seconds"] else f"{row['family']} {row['dtype']}" if row["limit"] else row["family"]
        groups[op, row["backend"], row["status"], row["detail"]].append(row)
    lines = [("op", "backend", "status", "error / limit", "time or reason")]
    for (op, backend, status, detail), group in sorted(groups.items()):
        worst = max(group, key=lambda row: (row["error"] or 0) / (row["limit"] or 1))
        error = "" if worst["error"] is None else f"{worst['error']:.1e} / {worst['limit']:.1e}"
        lines.append((op, backend, status, error, formatted("seconds", worst["seconds"] or detail)))
    tables = [("Environment", ""), *found["environment"].items()], lines, [("auto picks", ""), *found["auto"].items()]
    return "\n\n".join(aligned(table, str.ljust) for table in tables)


def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _label(case: OpCase) -> str:
    name = f"attention {case.form}" if case.family.name == "attention" else f"{case.op} {case.table_form}".strip()
    return f"{name} {OpCase.__str__(case)}"


def _row(result: Result) -> dict[str, Any]:
    if result.error is not None and not math.isfinite(result.error):  # JSON has no NaN
        result = replace(result, error=None)
    case, outcome = result.case, ("status", "detail", "error", "limit", "seconds")
    names = {"family": case.family.name, "call": _label(case), "dtype": dtype_name(case.dtype)}
    return names | {"backend": result.candidate.label} | {name: getattr(result, name) for name in outcome}
