"""`mmvto-fast doctor`."""

import itertools
import json
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.cases import mixed_outfits, model_cases
from mmvto_fast.bench.doctor import (
    Candidate,
    Result,
    candidates,
    checked_cases,
    examine,
    findings,
    report,
    side_by_side,
)
from mmvto_fast.cli import options
from mmvto_fast.environment import default_device, environment
from mmvto_fast.formats import check_count
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops import auto_table
from mmvto_fast.ops.dispatch import overriding
from mmvto_fast.publishing import claimed_file

MAX_RESOLUTIONS = 8


def doctor(
    tune: Annotated[bool, typer.Option("--tune", help="Time every backend too, and write an auto table.")] = False,
    out: Annotated[Path, typer.Option(dir_okay=False, help="Where --tune writes the table.")] = Path("auto_table.json"),
    preset: Annotated[str, options.PRESET] = "paper",
    resolution: Annotated[
        list[str] | None,
        typer.Option(metavar="HxW", help="May be repeated. Default: 512x256 and, except to tune a CPU, 1024x512."),
    ] = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], typer.Option(help="The dtype to tune.")] = "bfloat16",
    tiles: Annotated[bool, typer.Option(help="With --tune on a GPU, try the attention kernels' tiles too.")] = True,
    as_json: options.AsJson = False,
) -> None:
    """Show versions, each backend's error against the oracle, and what `auto` picks. Exits with 1 on a fault."""
    from mmvto_fast.bench import tuning

    config, device = UDiTConfig.preset(preset), default_device()
    sizes = resolution or (["512x256"] if tune and device.type == "cpu" else ["512x256", "1024x512"])
    check_count("the number of resolutions", len(sizes), MAX_RESOLUTIONS)
    models = [(config, options.parse_resolution(size), getattr(torch, dtype)) for size in sizes]
    cases = [case for model in models for case in (*model_cases(*model), mixed_outfits(*model))]
    results: list[Result] = []

    def measure(candidate: Candidate, cases: Sequence[OpCase]) -> list[Result]:
        results.extend(new := report_on(candidate, cases, timed=True))
        return new

    def report_on(candidate: Candidate, cases: Sequence[OpCase], timed: bool = False) -> list[Result]:
        new = examine(candidate, cases, device, timed=timed)
        statuses = ", ".join(sorted({result.status for result in new}))
        typer.echo(f"{candidate.family}: {candidate.label}: {statuses}", err=True)
        return new

    def check_side_by_side(cases: Sequence[OpCase]) -> list[Result]:
        """Compiling is most of the time, and each process compiles on one core."""
        by_dtype = [[case for case in cases if case.dtype == kind] for kind in dict.fromkeys(c.dtype for c in cases)]
        jobs = itertools.product(candidates(device), by_dtype if device.type == "cuda" else [cases])
        with ThreadPoolExecutor(side_by_side(device, cases)) as pool:
            return [result for some in pool.map(lambda job: report_on(*job), jobs) for result in some]

    if tune:
        for case in cases:
            case.require_room("ours", device)
        with claimed_file(out, _is_tuned_table) as output:
            note = {"note": "; ".join(map(" ".join, environment(device).items()))}
            rules = [note, *tuning.tune(cases, device, measure, with_tiles=tiles)]
            output.publish(lambda draft: auto_table.write_rules(draft, rules))
        with overriding(*rules):
            found = findings(device, cases, results)
        found["environment"]["auto table"] = str(out)
        typer.echo(
            f"To use the table: export {auto_table.OVERRIDE_VARIABLE}={shlex.quote(str(out.resolve()))}", err=True
        )
    else:
        found = findings(device, cases, check_side_by_side(checked_cases(config)))
    typer.echo(json.dumps(found) if as_json else report(found))
    if not found["healthy"]:
        raise typer.Exit(1)


def _is_tuned_table(path: Path) -> bool:
    return auto_table.read_rules(path)[0]["note"].startswith("hardware ")
