"""Turns timed results into rules for the auto table. Only a setting that was right on every case can be chosen."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.doctor import Candidate, Result, candidates
from mmvto_fast.kernels.attention import tiles as attention_tiles
from mmvto_fast.kernels.attention.tiles import KERNELS, Tiles, padded
from mmvto_fast.ops.auto_table import Rule
from mmvto_fast.ops.dispatch import architecture_name, size_class
from mmvto_fast.ops.tensors import dtype_name

Measure = Callable[[Candidate, Sequence[OpCase]], list[Result]]

# A tile setting replaces the default only if it is this much faster, so that noise changes nothing.
_LEAST_GAIN = 1.01


def tune(cases: Sequence[OpCase], device: torch.device, measure: Measure, with_tiles: bool) -> list[Rule]:
    """`cases` share one dtype and head size. Tiles go first, so that `triton` competes at its best."""
    arch = architecture_name(device)
    scope = {"arch": arch, "dtype": dtype_name(cases[0].dtype)}
    tiles: Rule = {}
    if with_tiles and device.type == "cuda" and scope["dtype"] != "float32":
        tiles = _best_tiles(cases, int(arch.removeprefix("sm_")), measure)
    results = []
    for candidate in candidates(device):
        takes_tiles = (candidate.family, candidate.backend) == ("attention", "triton")
        results += measure(replace(candidate, settings=tiles) if takes_tiles else candidate, cases)
    rules = [*_backend_rules(results), *([{"family": "attention", **tiles}] if tiles else [])]
    return [scope | rule for rule in rules]


def _best_tiles(cases: Sequence[OpCase], arch: int, measure: Measure) -> Rule:
    """The three kernels do not affect each other, so each is tuned with the other two at their defaults."""
    calls = [case for case in cases if case.form in ("garments", "joined")]
    width = padded(calls[0].shape[-1])
    options = {kernel: attention_tiles.candidates(kernel, arch, width) for kernel in KERNELS}
    defaults = {kernel: tiles[0] for kernel, tiles in options.items()}

    def settings(choice: dict[Any, Tiles]) -> Rule:
        return {"tiles": {str(width): {kernel: list(tiles) for kernel, tiles in choice.items()}}}

    def seconds(variant: str, choice: dict[Any, Tiles]) -> float:
        return _total_seconds(measure(Candidate("attention", "triton", variant, settings(choice)), calls))

    to_beat = seconds("default tiles", defaults) / _LEAST_GAIN
    best = {}
    for kernel, (default, *others) in options.items():
        times = {tiles: seconds(f"{kernel} {list(tiles)}", defaults | {kernel: tiles}) for tiles in others}
        times = {default: to_beat} | times
        best[kernel] = min(times, key=times.__getitem__)
    return settings(best)


def _backend_rules(results: Sequence[Result]) -> list[Rule]:
    faulty = {(r.candidate.family, r.candidate.label) for r in results if r.status in ("wrong", "failed")}
    by_call: dict[tuple[str, str, str], list[Result]] = defaultdict(list)
    by_size: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        case, candidate = result.case, result.candidate
        size = size_class(case.like(torch.device("meta")))
        sound = [] if (candidate.family, candidate.label) in faulty else [result]
        by_call[candidate.family, case.table_form, size] += sound
        if candidate.backend == "sdpa" and candidate.variant:
            by_size[size] += sound

    kernels = {size: [candidate.variant for candidate in _ranked(group)] for size, group in by_size.items()}
    rules: list[Rule] = [{"family": "attention", "size": size, "sdpa_kernels": kernels[size]} for size in kernels]
    for (family, form, size), group in by_call.items():
        # `sdpa` competes with the kernel that it will run, which is the same for every form.
        runs = [c for c in _ranked(group) if c.backend != "sdpa" or c.variant in ("", *kernels.get(size, [])[:1])]
        conditions = {"family": family, "size": size} | ({"form": form} if form else {})
        rules.append(conditions | {"backends": [candidate.backend for candidate in runs]})
    return rules


def _ranked(results: Sequence[Result]) -> list[Candidate]:
    """The candidates that ran all of their cases, fastest first."""
    entrants = {result.candidate.label: result.candidate for result in results}
    times = {label: _total_seconds(r for r in results if r.candidate.label == label) for label in entrants}
    return [entrants[label] for label in sorted(times, key=times.__getitem__) if times[label] < float("inf")]


def _total_seconds(results: Iterable[Result]) -> float:
    return sum(float("inf") if result.seconds is None else result.seconds for result in results)
