"""`mmvto-fast compare`."""

import json
from functools import partial
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from mmvto_fast.cli import options
from mmvto_fast.environment import default_device, environment
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.nn.execution import Execution


def compare(
    preset: Annotated[str | None, options.PRESET] = None,
    resolution: options.Resolution = "1024x512",
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one that warms up.")] = 3,
    batch_size: Annotated[int, options.BATCH_SIZE] = 1,
    backend: Annotated[str, options.BACKEND] = "auto",
    recompute: Annotated[str, options.RECOMPUTE] = "cheap",
    precision: Annotated[str, options.PRECISION] = "auto",
    seed: Annotated[int, options.SEED] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Train the reference and the fused model for a few steps on the same weights and batches, and compare them.

    The preset is small on a CPU, and the largest that fits on a GPU.
    """
    from mmvto_fast.training import comparison

    Execution(backend, recompute)  # a wrong name fails now, not after the reference has run
    device, size = default_device(), options.parse_resolution(resolution)
    precision = resolve_precision(precision, device)
    preset = preset or comparison.default_preset(device, size, batch_size, precision)
    config = UDiTConfig.preset(preset)
    config.check_resolution(*size)
    torch.backends.cudnn.benchmark = True
    facts = {"preset": preset, "height": size[0], "width": size[1], "batch_size": batch_size, "precision": precision}
    facts |= environment(device)

    outfits = {count: comparison.outfit_batches(count, size, batch_size, steps + 1, seed, device) for count in (2, 3)}
    build = partial(comparison.Contender, config, device, precision, seed=seed)
    rows = comparison.compare(build, {"backend": backend, "recompute": recompute}, outfits)
    if as_json:
        for row in rows:
            typer.echo(json.dumps(row | facts))
        return
    typer.echo(
        "{preset}, height {height}, width {width}, batch {batch_size}, {precision}, on {hardware}".format(**facts)
    )
    with Console(stderr=True).status("training both models"):
        finished = list(rows)
    Console().print(_table(finished))
    backends = ", ".join(f"{family}={name}" for family, name in finished[1]["backends"].items())
    typer.echo(f"reference: eager PyTorch, {finished[0]['memory_format']}, its faster layout here")
    typer.echo(f"fused: {backends}, recompute={recompute}")
    typer.echo(f"step: the fastest of {steps}, with clipping and Adam; memory: activations, from the allocator")


def _table(rows: list[dict[str, Any]]) -> Table:
    table = Table("garments", "model", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in ("step ms", "speed", "peak MiB", "saved MiB", "loss gap", "grad gap"):
        table.add_column(header, justify="right")
    for row in rows:
        speed, *gaps = ("1.00×", "", "")
        if row["model"] == "fused":
            speed, *gaps = f"{row['speed_up']:.2f}×", f"{row['loss_gap']:.1e}", f"{row['gradient_gap']:.1e}"
        memory = (f"{row[key] / 2**20:,.0f}" for key in ("peak_bytes", "saved_bytes"))
        table.add_row(str(row["garments"]), row["model"], f"{row['seconds'] * 1e3:,.0f}", speed, *memory, *gaps)
    return table
