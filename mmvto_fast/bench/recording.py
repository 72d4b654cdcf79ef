"""Times a call in rounds, and makes its result row."""

import functools
import statistics
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import torch

from mmvto_fast.bench.rows import ROW_VERSION, Row
from mmvto_fast.bench.timing import calls_to_fill_a_round, median_seconds, seconds_per_call
from mmvto_fast.environment import environment

Repeat = Callable[[Callable[[], None], int], object]

_SLOW_SECONDS = 0.25  # a call this long gets 3 rounds instead of 7
_COPY_BYTES = 2**28  # far larger than any cache


def _one_after_another(one_round: Callable[[], None], rounds: int) -> None:
    for _ in range(rounds):
        one_round()


def timed_row(
    call: Callable[[], object],
    device: torch.device,
    *,
    least_bytes: float | None = None,
    flops: float | None = None,
    rounds: int | None = None,
    warm: bool = False,
    repeat: Repeat = _one_after_another,
    **facts: Any,
) -> Row:
    """The median over rounds of calls made back to back, with the hardware and the versions.

    Args:
        least_bytes, flops: the useful work in one call, the same for every contender.
        warm: `call` has run before, so it needs no call to warm up.
        repeat: runs the rounds. pytest-benchmark takes this part in the suites.
        facts: go into the row as they are. With `samples`, the time is each one's share.
    """
    if not warm:
        call()
    estimate = seconds_per_call(call, device)
    calls = calls_to_fill_a_round(estimate)
    times: list[float] = []
    repeat(
        lambda: times.append(seconds_per_call(call, device, calls)), rounds or (3 if estimate > _SLOW_SECONDS else 7)
    )
    median = statistics.median(times)
    seconds = median / facts.get("samples", 1)
    row = facts | {"seconds": seconds, "spread": (max(times) - min(times)) / median, "rounds": len(times)}
    if least_bytes:
        speed = least_bytes / seconds
        row |= {"gb_per_s": speed / 1e9, "share_of_copy": speed / _copy_bytes_per_second(device)}
    if flops:
        row["tflop_per_s"] = flops / seconds / 1e12
    row = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
    return row | environment(device) | {"date": datetime.now(UTC).isoformat(timespec="seconds"), "version": ROW_VERSION}


@functools.cache
def _copy_bytes_per_second(device: torch.device) -> float:
    """The ceiling for memory-bound work: bytes read plus written by a large copy."""
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8, device=device).view(torch.float32)
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source), device)
