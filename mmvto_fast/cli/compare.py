"""`mmvto-fast compare`."""

import json
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from mmvto_fast.bench.rows import Row, appending_rows
from mmvto_fast.bench.tables import aligned, field_table, speed
from mmvto_fast.cli import options
from mmvto_fast.environment import default_device
from mmvto_fast.formats import check_count
from mmvto_fast.model.config import PRESETS, UDiTConfig
from mmvto_fast.model.precision import resolve_precision

MAX_STEPS = 1000
_HEADINGS = {"garments": "garments", "model": "model", "seconds": "step", "speed": "speed", "peak_bytes": "peak"}
_HEADINGS |= {"saved_bytes": "saved", "loss_gap": "loss gap", "gradient_gap": "grad gap"}


def compare(
    preset: Annotated[str | None, options.PRESET] = None,
    resolution: options.Resolution = "1024x512",
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one that warms up.")] = 3,
    batch_size: Annotated[int, options.BATCH_SIZE] = 1,
    backend: Annotated[str, options.BACKEND] = "auto",
    recompute: Annotated[str, options.RECOMPUTE] = "cheap",
    quantize: Annotated[str, options.QUANTIZE] = "none",
    precision: Annotated[str, options.PRECISION] = "auto",
    seed: Annotated[int, options.SEED] = 0,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Append the rows to this file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Train the reference and the fused model for a few steps on the same weights and batches, and compare them.

    The preset is small on a CPU, and the largest that fits on a GPU.
    """
    from mmvto_fast.training import comparison
    from mmvto_fast.training.plan import Setup

    check_count("steps", steps, MAX_STEPS)
    check_count("seed", seed, 2**63 - 1, least=0)
    device, (height, width) = default_device(), options.parse_resolution(resolution)
    precision = resolve_precision(precision, device)
    settings = {"backend": backend, "recompute": recompute, "quantize": quantize}
    settings |= {"precision": precision, "device_type": device.type}
    for name in [preset or "small"] if preset or device.type == "cpu" else PRESETS:
        setup = Setup(UDiTConfig.preset(name), (height, width), batch_size, batch_size, **settings)  # type: ignore[arg-type]
        if comparison.fits(setup, device):
            break
    else:
        raise ValueError(f"{name} at {height}x{width} and batch {batch_size} does not fit in {device}'s free memory")
    torch.backends.cudnn.benchmark = True
    facts: Row = {"preset": name, "height": height, "width": width, "batch_size": batch_size, "precision": precision}
    with appending_rows(out) as append, Console(stderr=True).status("training both models"):
        case = f"{name} {height}×{width} {precision}, batch {batch_size}"
        rows = [row | facts for row in comparison.compare(setup, steps, seed, device, case)]
        for row in rows:
            append(row)
    if as_json:
        typer.echo("\n".join(map(json.dumps, rows)))
        return
    reference, fused = rows[:2]
    typer.echo(
        "{preset}, height {height}, width {width}, batch {batch_size}, {precision}, on {hardware}".format(**fused)
    )
    shown = [row | {"speed": speed(row, rows[index // 2 * 2])} for index, row in enumerate(rows)]
    typer.echo(field_table(shown, _HEADINGS, aligned))
    typer.echo(f"reference: eager PyTorch, {reference['memory_format']}, its faster memory format here")
    chosen = fused["backends"] | {"recompute": recompute, "quantize": quantize}
    typer.echo(f"fused: {', '.join(map('='.join, chosen.items()))}")
    typer.echo(f"step: the median of {steps}, with clipping and Adam; memory: activations, from the allocator")
