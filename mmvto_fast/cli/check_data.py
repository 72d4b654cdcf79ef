"""`mmvto-fast check-data`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

from mmvto_fast.cli.options import AsJson, Resolution, parse_resolution
from mmvto_fast.data import collate, contact_sheet
from mmvto_fast.data.check import Findings, check_source
from mmvto_fast.data.sheet import claimed_sheet


def check_data(
    path: Annotated[str, typer.Argument(help="A VITON-HD or DressCode folder, a manifest, or 'procedural'.")],
    resolution: Resolution = "1024x512",
    out: Annotated[Path, typer.Option(help="The sheet. Only an earlier sheet is overwritten.")] = Path("sheet.png"),
    workers: Annotated[int, typer.Option(min=0, max=256, help="Processes that read; 0 reads in this one.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Read every sample, name each bad file, and draw what the model receives. Exits with 1 if a file is bad."""
    height, width = parse_resolution(resolution)
    out = out.expanduser()
    console = Console(stderr=True)
    columns = TextColumn("{task.completed:,} samples read"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with claimed_sheet(out) as save:
        with progress:
            task = progress.add_task("", total=None)
            findings = check_source(path, (height, width), workers, on_sample=lambda: progress.advance(task))
        _print(findings, out, height, width, as_json)  # first, so that a full disk does not cost the findings
        if findings.examples:
            save(contact_sheet(*collate(findings.examples).to("cpu")))
    if findings.faults:
        raise typer.Exit(1)


def _print(findings: Findings, out: Path, height: int, width: int, as_json: bool) -> None:
    if as_json:
        report = {
            "height": height,
            "width": width,
            "splits": {split: asdict(tally) for split, tally in findings.tallies.items()},
            "faults": [{"path": file, "cause": cause} for file, cause in findings.faults],
            "sheet": str(out) if findings.examples else None,
        }
        typer.echo(json.dumps(report, indent=2))
        return
    for file, cause in findings.faults:
        typer.echo(f"{file}: {cause}")
    for split, tally in findings.tallies.items():
        typer.echo(f"{split}: {tally.good:,} good, {tally.bad:,} bad")
    typer.echo(f"faults: {len(findings.faults):,}")
    if findings.examples:
        typer.echo(f"sheet: {out} (height {height}, width {width}); columns: target, agnostic, upper, lower, full-body")
