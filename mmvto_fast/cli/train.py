"""`mmvto-fast train`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from mmvto_fast.cli import options
from mmvto_fast.formats import brief

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """In seconds."""
    if match := re.fullmatch(r"(\d{1,9}):([0-5]\d):([0-5]\d)", text):
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    if match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([smhd]?)", text):
        return float(match[1]) * _UNIT_SECONDS[match[2]]
    raise ValueError(f"--max-time must be like 90s, 45m, 3.5h, 2d or 3:30:00, got {brief(text)}")


def train(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The run's folder: new or empty, unless --resume is given.")],
    recipe: Annotated[str | None, typer.Option(help="A TOML file, paper, one-card, tiny or tiny-long.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint, if any.")] = False,
    preset: Annotated[str | None, options.PRESET] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="DIR", help="Start from this model's weights.")] = None,
    data: Annotated[str | None, options.DATA] = None,
    resolution: Annotated[list[str] | None, options.RESOLUTION] = None,
    steps: Annotated[list[int] | None, options.STEPS] = None,
    batch_size: Annotated[int | None, options.BATCH_SIZE] = None,
    seed: Annotated[int | None, options.SEED] = None,
    loss: Annotated[str | None, typer.Option(help="The space of the error: epsilon, the paper's, or v.")] = None,
    time_shift: Annotated[float | None, typer.Option(help="Above 1, train more on noisy images.")] = None,
    condition_dropout: Annotated[float | None, typer.Option(help="The share of samples with no condition.")] = None,
    layout_dropout: Annotated[float | None, typer.Option(help="The share whose layout is partly unknown.")] = None,
    optimizer: Annotated[str | None, options.OPTIMIZER] = None,
    learning_rate: Annotated[float | None, typer.Option(help="After the warm-up.")] = None,
    warmup_steps: Annotated[int | None, typer.Option(help="By default a tenth of the run, up to 10,000.")] = None,
    warmup_each_stage: Annotated[bool | None, typer.Option(help="Warm up anew in every stage.")] = None,
    clip: Annotated[float | None, typer.Option(help="The largest norm of the gradients.")] = None,
    ema: Annotated[str | None, options.EMA] = None,
    ema_decay: Annotated[float | None, typer.Option(help="The average's decay a step.")] = None,
    micro_batch: Annotated[int | None, options.MICRO_BATCH] = None,
    backend: Annotated[str | None, options.BACKEND] = None,
    recompute: Annotated[str | None, options.RECOMPUTE] = None,
    quantize: Annotated[str | None, options.QUANTIZE] = None,
    precision: Annotated[str | None, options.PRECISION] = None,
    parallel: Annotated[str | None, options.PARALLEL] = None,
    memory: Annotated[str | None, options.MEMORY] = None,
    compile: Annotated[bool | None, typer.Option(help="Run each block through torch.compile.")] = None,
    cuda_graphs: Annotated[bool | None, options.CUDA_GRAPHS] = None,
    deterministic: Annotated[bool | None, typer.Option(help="Repeat bit for bit on a GPU too.")] = None,
    workers: Annotated[int | None, typer.Option(help="Loader processes for each rank.")] = None,
    save_every: Annotated[int | None, typer.Option(help="Steps between checkpoints.")] = None,
    save_minutes: Annotated[float | None, typer.Option(help="The longest time between checkpoints.")] = None,
    keep: Annotated[int | None, typer.Option(help="How many checkpoints stay on disk.")] = None,
    max_skipped_steps: Annotated[int | None, typer.Option(help="Non-finite steps in a row that end a run.")] = None,
    held_out_every: Annotated[int | None, typer.Option(help="Steps between held-out losses.")] = None,
    held_out_samples: Annotated[int | None, typer.Option(help="Samples in the held-out loss; 0 for none.")] = None,
    sheet_every: Annotated[int | None, typer.Option(help="Steps between sample sheets in OUT/samples.")] = None,
    sheet_samples: Annotated[int | None, typer.Option(help="Rows of a sample sheet; 0 for none.")] = None,
    tensorboard: Annotated[bool | None, typer.Option(help="Write events to OUT/tensorboard.")] = None,
    max_time: Annotated[str | None, typer.Option(help="Save and stop after this long, such as 45m or 3:30:00.")] = None,
    stop_at: Annotated[int | None, typer.Option(min=1, help="Save and stop after this step.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Trace one step, and print its top kernels.")] = False,
) -> None:
    """Train a UDiT, in one process or under torchrun.

    Flags override the recipe, and the recipe the defaults, which suit the machine at hand. Give --resolution and
    --steps once for each stage.
    """
    from mmvto_fast.training import loop, plan, run_folder, settings
    from mmvto_fast.training.ranks import join_ranks

    max_seconds = math.inf if max_time is None else parse_duration(max_time)
    resolutions = [options.parse_resolution(text) for text in resolution or ()]
    flags = {key: value for key, value in context.params.items() if key in settings.RECIPE_KEYS}
    out = out.expanduser()
    stored = run_folder.stored_settings(out) if resume else {}
    base = settings.read_recipe(recipe, stored) if recipe else stored
    with join_ranks() as ranks:
        chosen = settings.make_recipe(ranks.device, base, flags, resolutions, steps or ())
        if memory is not None:
            # A run cannot change its optimiser.
            fixed = {key for key, value in flags.items() if value is not None} | ({"optimizer"} if stored else set())
            chosen = plan.fit_recipe(chosen, ranks, options.parse_memory(memory), fixed)
        outcome = loop.train(
            chosen, out, ranks, resume=resume, max_seconds=max_seconds, stop_at=stop_at, profile=profile
        )
    if outcome.step < chosen.steps and ranks.is_leader:
        typer.echo(f"{outcome.step} of {chosen.steps} steps are done; pass --resume to continue")
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)
