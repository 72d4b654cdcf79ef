"""Wall-clock time of work on a device."""

import statistics
import time
from collections.abc import Callable

import torch

_ROUND_SECONDS = 0.02


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_per_call(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Time `calls` calls back to back, as a model makes them: the slower of host and device sets the figure."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def calls_to_fill_a_round(seconds: float) -> int:
    """How many calls of this length make a round long enough to hide the cost of synchronising."""
    return max(1, round(_ROUND_SECONDS / seconds))


def calls_per_round(call: Callable[[], object], device: torch.device) -> int:
    """Warms `call` up too."""
    call()
    return calls_to_fill_a_round(seconds_per_call(call, device))


def median_seconds(call: Callable[[], object], device: torch.device, rounds: int = 5) -> float:
    calls = calls_per_round(call, device)
    return statistics.median(seconds_per_call(call, device, calls) for _ in range(rounds))
