"""`mmvto-fast sample`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from torch import Tensor

from mmvto_fast.cli import options
from mmvto_fast.formats import check_count

MAX_VARIATIONS = 10_000
MAX_BATCH = 4096
MAX_DEFAULT_BATCH = 32
FAILURES_SHOWN = 20

_GARMENT = "A lay-flat photo, a photo of someone who wears it, or procedural:N."


def sample(
    context: typer.Context,
    checkpoint: Annotated[Path, options.CHECKPOINT],
    out: Annotated[Path, typer.Option(help="A new or empty folder, or that of the same job, unfinished.")],
    person: Annotated[str | None, options.PERSON] = None,
    parse_map: Annotated[Path | None, options.PARSE_MAP] = None,
    labels: Annotated[str | None, options.LABELS] = None,
    keypoints: Annotated[Path | None, options.KEYPOINTS] = None,
    upper: Annotated[str | None, typer.Option(help=f"A top. {_GARMENT}")] = None,
    lower: Annotated[str | None, typer.Option(help="A bottom, given in the same way.")] = None,
    full: Annotated[str | None, typer.Option(help="A dress, given in the same way.")] = None,
    data: Annotated[str | None, options.DATA] = None,
    split: Annotated[str, typer.Option(help="With --data: test, test_paired, test_triplets or train.")] = "test",
    count: Annotated[int | None, typer.Option(min=1, help="The first items of --data, or seeds for --person.")] = None,
    layout: Annotated[str | None, typer.Option(help='Such as "rolled sleeves, shirt tucked in".')] = None,
    person_features: Annotated[Path | None, typer.Option(help="A file from finetune.")] = None,
    sampler: Annotated[str, options.SAMPLER] = "ancestral",
    steps: Annotated[int | None, typer.Option(min=1, help="By default 256, or 50 for ddim and 20 for dpm++.")] = None,
    guidance: Annotated[float, options.GUIDANCE] = 2.0,
    seed: Annotated[int, typer.Option(min=0, help="Picture i takes its noise from this seed plus i.")] = 0,
    resolution: Annotated[str | None, options.RESOLUTION] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Pictures sampled at once.")] = None,
    backend: Annotated[str, options.BACKEND] = "auto",
    quantize: Annotated[str, typer.Option(help="none, or all to multiply in INT8: faster, and less exact.")] = "none",
    precision: Annotated[str, options.PRECISION] = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Try garments on a person, or sample a data set's list, to PNGs and a side-by-side sheet.

    The resolution is by default the one that the model was last trained at.
    """
    from rich.console import Console
    from rich.progress import Progress

    from mmvto_fast.bench.first_use import check_on_first_use
    from mmvto_fast.data import Batch, collate, open_dataset, parse_layout
    from mmvto_fast.data.results import DESCRIPTION_FILE, MAX_COUNT, ONE_PERSON
    from mmvto_fast.data.sources.opening import PROCEDURAL
    from mmvto_fast.diffusion.sampling import check_seeds
    from mmvto_fast.environment import environment
    from mmvto_fast.model.storage import training_data
    from mmvto_fast.training.recipe import default_micro_batch
    from mmvto_fast.tryon import PersonFeatures, Sampling, TryOnPipeline, output
    from mmvto_fast.tryon.learned import check_layout
    from mmvto_fast.tryon.pipeline import restyled

    garments = {"upper": upper, "lower": lower, "full": full}
    if (person is None) == (data is None) or (data and any([*garments.values(), parse_map, labels, keypoints])):
        raise ValueError("give either --person with any of --upper, --lower and --full, or --data")
    if person and (count or 1) > MAX_VARIATIONS:
        raise ValueError(f"--count with --person must be at most {MAX_VARIATIONS}, got {count}")
    check_count("--count", count or 1, MAX_COUNT)
    check_count("--batch-size", batch_size or 1, MAX_BATCH)
    sampling, wanted = Sampling(sampler, steps, guidance), None if layout is None else parse_layout(layout)
    features = PersonFeatures.load(person_features.expanduser()) if person_features else None
    size = options.parse_resolution(resolution) if resolution else None
    checkpoint, out = checkpoint.expanduser().resolve(), out.expanduser()
    context.with_resource(output.held_output(out))
    pipeline = TryOnPipeline.from_pretrained(checkpoint, size, backend=backend, quantize=quantize, precision=precision)
    if features:
        features.check_model(pipeline.fingerprint, pipeline.resolution)
    if wanted:
        check_layout(pipeline.model.trained_on, wanted)
    if data == PROCEDURAL == training_data(checkpoint):
        pipeline.model.trained_on = None  # its splits are drawn alike, so the list shows a short run's progress

    def check(batch: Batch) -> None:
        pipeline.check(restyled(batch.to("cpu")[1], wanted), features)

    def draw(batch: Batch, indices: Sequence[int]) -> Tensor:
        conditions, seeds = batch.to(pipeline.device)[1], [seed + index for index in indices]
        return pipeline(conditions, layout=wanted, person_features=features, seed=seeds, sampling=sampling)

    examples: output.Examples
    if person is None:
        examples = open_dataset(str(data), pipeline.resolution, split, check_files=False)
        source = {"data": data if data == PROCEDURAL else str(Path(str(data)).expanduser().resolve()), "split": split}
    else:
        subject = options.parse_person(person, parse_map, labels, keypoints)
        examples = [pipeline.example(subject, list(garments.values()), features)] * (count or 1)
        check(collate(examples[:1]))
        source = {"data": person, "split": ONE_PERSON, **{kind: name for kind, name in garments.items() if name}}
    count = min(count or len(examples), len(examples))
    check_count("--count, which is by default the list's length,", count, MAX_COUNT)
    check_seeds([seed + count - 1])
    description = {
        **source,
        **dict(zip(("height", "width"), pipeline.resolution, strict=True)),
        "count": count,
        "checkpoint": str(checkpoint),
        "fingerprint": pipeline.fingerprint,
        "sampler": sampler,
        "steps": sampling.step_count,
        "guidance": guidance,
        "seed": seed,
        "layout": layout,
        "person_features": person_features and str(person_features.expanduser().resolve()),
        "precision": pipeline.precision,
        **({"quantize": quantize} if quantize == "all" else {}),  # the other modes give the same pictures
        "backends": pipeline.backends(),
        "environment": environment(pipeline.device),
    }

    batch_size = batch_size or min(MAX_DEFAULT_BATCH, default_micro_batch(pipeline.resolution))
    console = Console(stderr=True)
    check_on_first_use(pipeline.model, pipeline.resolution, batch_size, pipeline.precision, console.print, trains=False)
    with Progress(console=console, transient=True, disable=not console.is_interactive) as progress:
        task = progress.add_task("sampling", total=count)
        failed = output.write_pictures(
            out,
            examples,
            description,
            check=check,
            draw=draw,
            batch_size=batch_size,
            on_progress=lambda done: progress.update(task, completed=done),
        )
    if as_json:
        typer.echo(json.dumps(output.with_failures(description, failed)))
    if failed:
        *earlier, last = [f"could not make item {index}: {cause}" for index, cause in failed.items()][:FAILURES_SHOWN]
        for line in earlier:
            typer.echo(line, err=True)
        if len(failed) == count:
            raise ValueError(f"{last}; none of the {count} pictures could be made")
        raise ValueError(
            f"{last}; wrote {count - len(failed)} of {count} pictures. {out / DESCRIPTION_FILE} lists the rest, "
            "and the same command makes them once they are mended"
        )
    if not as_json:
        summary = "{count} of height {height} and width {width}, by {steps} {sampler} steps".format_map(description)
        typer.echo(f"wrote {out / output.SHEET_FILE} and the pictures: {summary}")
