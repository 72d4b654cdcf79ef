"""Checks one backend setting against the fp64 oracle, and times it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from mmvto_fast.bench.check import Accuracy, measure_accuracy
from mmvto_fast.bench.timing import median_seconds, seconds_per_call
from mmvto_fast.doctor.isolation import ChildFailedError, call_isolated
from mmvto_fast.doctor.workloads import Workload
from mmvto_fast.ops import BACKENDS, auto_table
from mmvto_fast.ops.attention.sdpa import GPU_KERNELS
from mmvto_fast.ops.dispatch import overriding

_TIMEOUT_SECONDS = 300.0
_SLOW_SECONDS = 0.5  # one call this long is measurement enough


@dataclass(frozen=True)
class Contender:
    """A backend, and the auto table's settings that it runs under."""

    family: str
    backend: str
    variant: str = ""
    settings: auto_table.Rule = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.backend} ({self.variant})" if self.variant else self.backend


@dataclass(frozen=True)
class Result:
    contender: Contender
    workload: Workload
    status: Literal["ok", "refused", "wrong", "failed"]
    detail: str = ""
    error: float | None = None  # of the output or gradient that is nearest to its limit
    limit: float | None = None
    seconds: float | None = None  # forward and backward


def contenders(device: torch.device) -> list[Contender]:
    """Every backend of the norm and attention ops; on a card, `sdpa` once for each of PyTorch's kernels."""
    found = [Contender("norm", backend) for backend in BACKENDS["norm"]]
    for backend in BACKENDS["attention"]:
        if backend == "sdpa" and device.type == "cuda":
            found += [Contender("attention", backend, name, {"sdpa_kernels": [name]}) for name in GPU_KERNELS]
        else:
            found.append(Contender("attention", backend))
    return found


def run_trial(contender: Contender, workloads: Sequence[Workload], device: torch.device, timed: bool) -> list[Result]:
    """The contender's results on the workloads of its family, from a process of their own."""
    mine = [workload for workload in workloads if workload.family == contender.family]
    try:
        return call_isolated(_trial, contender, mine, device, timed, timeout=_TIMEOUT_SECONDS)
    except ChildFailedError as error:
        return [Result(contender, workload, "failed", str(error)) for workload in mine]


def _trial(contender: Contender, workloads: Sequence[Workload], device: torch.device, timed: bool) -> list[Result]:
    with overriding(contender.settings or {}):
        return [_result(contender, workload, device, timed) for workload in workloads]


def _result(contender: Contender, workload: Workload, device: torch.device, timed: bool) -> Result:
    from triton.runtime.errors import OutOfResources

    result = functools.partial(Result, contender, workload)
    if contender.backend == "triton" and device.type != "cuda":
        return result("refused", "it needs a GPU")  # the interpreter would say nothing of the compiled kernels
    try:
        workload.backend(device, contender.backend)
    except ValueError as refusal:
        return result("refused", str(refusal).partition(": ")[2])

    try:
        accuracies = _accuracies(workload.for_oracle(), contender.backend, device)
        worst = max(accuracies, key=lambda accuracy: (not accuracy.passed, accuracy.error / accuracy.limit))
        if not worst.passed:
            return result("wrong", f"{worst.name} is over its limit", worst.error, worst.limit)
        seconds = _time(workload, contender.backend, device) if timed else None
    except (OutOfResources, torch.OutOfMemoryError) as error:
        return result("refused", str(error).partition(". ")[0])
    return result("ok", "", worst.error, worst.limit, seconds)


def _accuracies(workload: Workload, backend: str, device: torch.device) -> list[Accuracy]:
    def measure() -> list[Accuracy]:
        return measure_accuracy(functools.partial(workload.run, backend), workload.formula, workload.inputs(device))

    accuracies = measure()
    if (workload.family, backend) == ("attention", "cuda"):  # whose deterministic backward pass is another kernel
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            accuracies += [replace(each, name=f"the deterministic {each.name}") for each in measure()]
        finally:
            torch.use_deterministic_algorithms(False)
    return accuracies


def _time(workload: Workload, backend: str, device: torch.device) -> float:
    inputs = workload.inputs(device)
    leaves = list(inputs.values())

    def both_passes() -> None:
        torch.autograd.grad(workload.run(backend, **inputs), leaves, leaves[0].detach())

    both_passes()
    once = seconds_per_call(both_passes, device)
    return once if once > _SLOW_SECONDS else median_seconds(both_passes, device)
