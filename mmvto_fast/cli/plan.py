"""`mmvto-fast plan`."""

import json
from dataclasses import asdict, replace
from typing import Annotated

import typer

from mmvto_fast.bench.tables import aligned
from mmvto_fast.cli import options
from mmvto_fast.model.config import UDiTConfig

_LABELS = {"optimizer": "optimiser state", "ema": "EMA", "gathered": "gathered by FSDP2"}
_LABELS |= {"saved": "  of which saved for backward", "room": "room for workspaces"}
_TOTALS = ("saved", "peak", "room", "needed")


def plan(
    preset: Annotated[str, options.PRESET] = "paper",
    resolution: options.Resolution = "1024x512",
    batch_size: Annotated[int | None, options.BATCH_SIZE] = None,
    micro_batch: Annotated[int | None, options.MICRO_BATCH] = None,
    ranks: Annotated[int, typer.Option(min=1, help="Processes, one for each GPU.")] = 1,
    ranks_per_node: Annotated[int, typer.Option(min=1, help="FSDP2 shards within a node.")] = 8,
    garments: Annotated[int, typer.Option(min=0, max=3, help="Present in each sample.")] = 3,
    backend: Annotated[str, options.BACKEND] = "auto",
    recompute: Annotated[str | None, options.RECOMPUTE] = None,
    quantize: Annotated[str | None, options.QUANTIZE] = None,
    precision: Annotated[str, typer.Option(help="bf16 autocast or fp32.")] = "bf16",
    optimizer: Annotated[str | None, options.OPTIMIZER] = None,
    ema: Annotated[str | None, options.EMA] = None,
    parallel: Annotated[str | None, options.PARALLEL] = None,
    cuda_graphs: Annotated[bool | None, options.CUDA_GRAPHS] = None,
    memory: Annotated[str | None, options.MEMORY] = None,
    as_json: options.AsJson = False,
) -> None:
    """Count the peak memory and the FLOPs of a training step on a GPU, without one.

    The batch is one micro-batch a rank unless --batch-size says otherwise.
    """
    from mmvto_fast.training.plan import GIB, Setup, fit, plan_step

    given = {
        "micro_batch": micro_batch,
        "recompute": recompute,
        "optimizer": optimizer,
        "ema": ema,
        "parallel": parallel,
        "quantize": quantize,
    }
    chosen = {name: value for name, value in given.items() if value is not None}
    chosen |= {} if cuda_graphs is None else {"cuda_graphs": cuda_graphs}
    setup = Setup(
        UDiTConfig.preset(preset),
        options.parse_resolution(resolution),
        batch_size or ranks * (micro_batch or 1),
        ranks=ranks,
        ranks_per_node=ranks_per_node,
        garments=garments,
        backend=backend,
        precision="bf16" if precision == "auto" else precision,
        **chosen,  # type: ignore[arg-type]
    )
    if memory is not None:
        setup = fit(setup, options.parse_memory(memory), chosen)
    plans = {
        "fused": plan_step(setup),
        "reference": plan_step(replace(setup, backend="reference", recompute="none", cuda_graphs=False)),
    }

    if as_json:
        results = {name: asdict(one) | {"peak": one.peak, "needed": one.needed} for name, one in plans.items()}
        typer.echo(json.dumps({"setup": asdict(setup), **results}))
        return
    sizes = {
        _LABELS.get(part, part): [one.memory.get(part, 0) for one in plans.values()] for part in plans["fused"].memory
    }
    sizes |= {_LABELS.get(total, total): [getattr(one, total) for one in plans.values()] for total in _TOTALS}
    lines = [
        ["counted, GiB on each rank", f"fused, {setup.recompute}", "reference"],
        *([label, *(f"{size / GIB:.2f}" for size in both)] for label, both in sizes.items() if any(both)),
        ["TFLOP a step, all ranks", *(f"{one.flops / 1e12:,.2f}" for one in plans.values())],
        ["GB moved by memory-bound ops", *(f"{one.traffic / 1e9:,.1f}" for one in plans.values())],
    ]
    height, width = setup.resolution
    typer.echo(
        f"{preset}, height {height}, width {width}, {setup.precision}, {garments} garments, "
        f"batch {setup.batch_size} on {ranks} rank{'s' * (ranks > 1)}"
    )
    typer.echo(aligned(lines))
    typer.echo(
        " ".join(f"--{name.replace('_', '-')} {getattr(setup, name)}" for name in given)
        + " --no-cuda-graphs" * (not setup.cuda_graphs)
    )
