"""`mmvto-fast finetune`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from mmvto_fast.cli import options
from mmvto_fast.publishing import claimed_file


def finetune(
    context: typer.Context,
    checkpoint: Annotated[Path, options.CHECKPOINT],
    person: Annotated[str, options.PERSON],
    data: Annotated[str, typer.Option(help="The other people: a data set's folder, a manifest or 'procedural'.")],
    out: Annotated[Path, typer.Option(help="A new .safetensors file, for sample --person-features.")],
    parse_map: Annotated[Path | None, options.PARSE_MAP] = None,
    labels: Annotated[str | None, options.LABELS] = None,
    keypoints: Annotated[Path | None, options.KEYPOINTS] = None,
    split: Annotated[str, typer.Option(help="Of --data.")] = "train",
    garment: Annotated[list[str] | None, typer.Option(help="upper, lower or full: hide only these.")] = None,
    layout: Annotated[str | None, typer.Option(help='How the person is dressed, such as "short sleeves".')] = None,
    pairs: Annotated[int | None, typer.Option(help="Synthetic pairs; the paper's 150 by default.")] = None,
    dye: Annotated[float | None, typer.Option(help="How far the pairs' garments are recoloured, 0 to 1.")] = None,
    steps: Annotated[int | None, options.STEPS] = None,
    batch_size: Annotated[int | None, options.BATCH_SIZE] = None,
    micro_batch: Annotated[int | None, options.MICRO_BATCH] = None,
    learning_rate: Annotated[float | None, typer.Option(help="As a share of the features' size.")] = None,
    loss: Annotated[str | None, typer.Option(help="The space of the error: v or epsilon.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Fixes the other people and the noise.")] = None,
    sampler: Annotated[str, options.SAMPLER] = "dpm++",
    sampler_steps: Annotated[int | None, typer.Option(min=1, help="For each synthetic pair.")] = None,
    guidance: Annotated[float, options.GUIDANCE] = 2.0,
    resolution: Annotated[str | None, options.RESOLUTION] = None,
    backend: Annotated[str, options.BACKEND] = "auto",
    recompute: Annotated[str, options.RECOMPUTE] = "cheap",
    quantize: Annotated[str, options.QUANTIZE] = "none",
    precision: Annotated[str, options.PRECISION] = "auto",
) -> None:
    """Learn what the agnostic image hides of one person, such as their build, with the model frozen.

    The person's garments are tried on other people, and the person features learn to turn those back into the photo.
    """
    from mmvto_fast.bench.first_use import check_on_first_use
    from mmvto_fast.data import Layout, open_dataset, parse_layout
    from mmvto_fast.training.finetune import Tuning, finetune_person
    from mmvto_fast.training.watching import say
    from mmvto_fast.tryon import Sampling, TryOnPipeline

    out = out.expanduser()
    if out.exists() or out.suffix != ".safetensors":
        raise ValueError(f"--out must be a .safetensors file that does not exist yet, got {out}")
    given = {field.name: value for field in fields(Tuning) if (value := context.params.get(field.name)) is not None}
    tuning = Tuning(**given, sampling=Sampling(sampler, sampler_steps, guidance))
    subject = options.parse_person(person, parse_map, labels, keypoints)
    worn_as = Layout() if layout is None else parse_layout(layout)
    size = options.parse_resolution(resolution) if resolution else None
    output = context.with_resource(claimed_file(out))
    pipeline = TryOnPipeline.from_pretrained(checkpoint.expanduser(), size, backend=backend, precision=precision)
    pipeline.model.configure(recompute=recompute, quantize=quantize)
    others = open_dataset(data, pipeline.resolution, split, check_files=False)
    check_on_first_use(pipeline.model, pipeline.resolution, 1, pipeline.precision, say)

    features = finetune_person(pipeline, subject, others, kinds=garment, layout=worn_as, tuning=tuning, say=say)
    output.publish(features.write)
    height, width = pipeline.resolution
    say(f"wrote {out} ({out.stat().st_size / 2**20:.2f} MiB), for height {height} and width {width}")
