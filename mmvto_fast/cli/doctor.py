"""`mmvto-fast doctor`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from mmvto_fast.cli import options
from mmvto_fast.doctor import report, tuning
from mmvto_fast.doctor.trials import Contender, Result, run_trial
from mmvto_fast.doctor.workloads import Workload, model_workloads
from mmvto_fast.environment import default_device, environment
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops import auto_table
from mmvto_fast.ops.dispatch import overriding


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
    """Show versions, each backend's error against the fp64 oracle, and what `auto` picks. Exits with 1 on a fault."""
    config, device = UDiTConfig.preset(preset), default_device()
    sizes = resolution or (["512x256"] if tune and device.type == "cpu" else ["512x256", "1024x512"])
    workloads = [call for size in sizes for call in model_workloads(config, options.parse_resolution(size), dtype)]
    results: list[Result] = []

    def timed_trial(contender: Contender, calls: Sequence[Workload]) -> list[Result]:
        outcome = run_trial(contender, calls, device, timed=True)
        statuses = ", ".join(sorted({result.status for result in outcome}))
        typer.echo(f"{contender.family}: {contender.label}: {statuses}", err=True)
        results.extend(outcome)
        return outcome

    if tune:
        out.parent.mkdir(parents=True, exist_ok=True)
        rules = tuning.tune(workloads, device, timed_trial, with_tiles=tiles)
        auto_table.write_rules(out, [{"note": "; ".join(map(" ".join, environment(device).items()))}, *rules])
    else:
        results += report.check_backends(config, device)

    with overriding(*rules if tune else ()):
        found = report.findings(device, workloads, results)
    if tune:
        found["environment"]["auto table"] = str(out)
        typer.echo(f"To use the table: export {auto_table.OVERRIDE_VARIABLE}={out.resolve()}", err=True)
    if as_json:
        typer.echo(json.dumps(found))
    else:
        report.draw(found, Console())
    if not found["healthy"]:
        raise typer.Exit(1)
