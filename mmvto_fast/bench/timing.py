"""Times contenders in interleaved rounds, so that a machine which speeds up or slows down does so for all of them."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mmvto_fast.bench.case import Trial
from mmvto_fast.bench.rows import Row, stamped, work_done

_ROUND_SECONDS = 0.02  # long enough to hide the cost of synchronising
_SLOW_SECONDS = 0.25  # if every call is this long, there are 3 rounds instead of 7
_HOPELESS = 1.2  # a setting whose best time is this many times another's gets no more rounds
_COPY_BYTES = 2**28  # far larger than any cache


def seconds_per_call(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Time `calls` calls back to back, as a model makes them: the slower of host and device sets the figure."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def summary(times: Sequence[float]) -> dict[str, Any]:
    median = statistics.median(times)
    return {"seconds": median, "spread": (max(times) - min(times)) / median, "rounds": len(times)}


def median_seconds(call: Callable[[], object], device: torch.device) -> float:
    """Of one call that has no rival, and has run before."""
    return _fastest({"": [Trial(call, {}, {})]}, device, None)[""][1]["seconds"]


def timed_rows(trials: Sequence[Trial], device: torch.device, rounds: int | None = None) -> list[Row]:
    """A row for each case and contender. Trials of the same work are one contender's settings; the fastest counts."""
    settings: dict[Any, list[Trial]] = {}
    for trial in trials:
        others = settings.setdefault(work_done(trial.facts), [])
        others += [trial] * all(trial.call is not other.call for other in others)
    fastest = _fastest(settings, device, rounds)
    memory = {work: trial.memory() for work, (trial, _) in fastest.items()}
    rows = []
    for facts in {(trial.facts["case"], trial.facts["contender"]): trial.facts for trial in trials}.values():
        trial, times = fastest[work := work_done(facts)]
        own = {name: facts[name] for name in ("case", "flops") if name in facts}
        rows.append(stamped(_with_throughput(trial.facts | own | times | memory[work], device), device))
    return rows


def _fastest(
    settings: dict[Any, list[Trial]], device: torch.device, rounds: int | None
) -> dict[Any, tuple[Trial, dict[str, Any]]]:
    """Each list's fastest trial, with its times. With `samples` among its facts, a time is each one's share."""
    # Beside each trial are its times. The first only sizes its rounds.
    timed = {key: [(t, [seconds_per_call(t.call, device)]) for t in trials] for key, trials in settings.items()}
    is_slow = all(times[0] > _SLOW_SECONDS for entries in timed.values() for _, times in entries)
    for _ in range(rounds or (3 if is_slow else 7)):
        for entries in timed.values():
            for trial, times in entries:
                times.append(seconds_per_call(trial.call, device, max(1, round(_ROUND_SECONDS / times[0]))))
            bests = [min(times) / trial.facts.get("samples", 1) for trial, times in entries]
            entries[:] = [entry for entry, best in zip(entries, bests, strict=True) if best <= _HOPELESS * min(bests)]
    fastest = {}
    for key, entries in timed.items():
        shares = [(t, summary([each / t.facts.get("samples", 1) for each in times[1:]])) for t, times in entries]
        fastest[key] = min(shares, key=lambda entry: entry[1]["seconds"])
    return fastest


def _with_throughput(row: Row, device: torch.device) -> Row:
    if speed := row.pop("least_bytes", 0) / row["seconds"]:
        row |= {"gb_per_s": speed / 1e9, "share_of_copy": speed / _copy_bytes_per_second(device)}
    if speed := row.pop("flops", 0) / row["seconds"]:
        row["tflop_per_s"] = speed / 1e12
    if "peak_tflop_per_s" in row:
        row["share_of_peak"] = row["tflop_per_s"] / row["peak_tflop_per_s"]
    return row


@functools.cache
def _copy_bytes_per_second(device: torch.device) -> float:
    """The ceiling for memory-bound work: bytes read plus written by a large copy."""
    source = torch.ones(_COPY_BYTES, dtype=torch.uint8, device=device).view(torch.float32)
    target = source.clone()
    return 2 * source.nbytes / median_seconds(lambda: target.copy_(source), device)
