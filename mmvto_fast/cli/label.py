"""`mmvto-fast label train` and `mmvto-fast label write`."""

import json
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from mmvto_fast.cli import options
from mmvto_fast.data.errors import DataError
from mmvto_fast.formats import shortened
from mmvto_fast.labelling.fine_tuning import Settings, fine_tune_and_judge
from mmvto_fast.labelling.labeller import PREDICTION_BATCH
from mmvto_fast.labelling.samples import labelled_samples
from mmvto_fast.labelling.storage import load_labeller, save_labeller
from mmvto_fast.labelling.writing import write_labels
from mmvto_fast.publishing import claimed_folder

STEPS_A_LINE = 10
ROW_FATES = {
    "labelled": "labelled",
    "complete": "had every answer that their garment's photo can give",
    "no_top": "have no upper or full-body garment to label",
    "faulty": "not labelled, for the faults above",
}

label = typer.Typer(
    name="label", help="Fine-tune a vision-language model on layouts, and label photos with it.", no_args_is_help=True
)
Model = Annotated[str, typer.Option(help="A vision-language model's folder, or its name on the Hugging Face hub.")]
Precision = Annotated[
    str, typer.Option(help="Of the model's weights: bf16, fp32, or auto, which for a fine-tuned one is fp32.")
]


@label.command()
def train(
    model: Model,
    data: Annotated[str, typer.Option(help="A manifest with layouts, or 'procedural' for drawn figures.")],
    out: Annotated[Path, typer.Option(help="The fine-tuned model's folder: new or empty.")],
    resolution: Annotated[str | None, options.RESOLUTION] = None,
    steps: Annotated[int, options.STEPS] = Settings.steps,
    batch_size: Annotated[int, options.BATCH_SIZE] = Settings.batch_size,
    micro_batch: Annotated[int, options.MICRO_BATCH] = Settings.micro_batch,
    learning_rate: Annotated[float, typer.Option(help="After the warm-up.")] = Settings.learning_rate,
    training_samples: Annotated[int | None, typer.Option(min=1, help="The most photos to train on.")] = None,
    held_out_samples: Annotated[int, typer.Option(min=1, help="The most photos to measure accuracy on.")] = 500,
    precision: Precision = "auto",
    seed: Annotated[int, options.SEED] = Settings.seed,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune a model on layout captions, and report its held-out accuracy before and after.

    The resolution is 512x256, or the one that the model was last fine-tuned at.
    """
    size = None if resolution is None else options.parse_resolution(resolution)
    settings = Settings(steps, batch_size, micro_batch, learning_rate, seed)
    out, losses, faults = out.expanduser(), list[float](), set[str]()

    def on_fault(fault: DataError) -> None:
        if (text := shortened(str(fault))) not in faults:
            faults.add(text)
            typer.echo(f"warning: left out: {text}", err=True)

    def on_step(step: int, loss: float) -> None:
        losses.append(loss)
        if step % STEPS_A_LINE == 0:
            typer.echo(f"step {step} of {steps}: loss {fmean(losses[-STEPS_A_LINE:]):.3f}", err=True)

    with claimed_folder(out) as output:
        samples = labelled_samples(data, on_fault, held_out_samples, training_samples)
        labeller = load_labeller(model, size, precision)
        results = fine_tune_and_judge(labeller, samples, settings, on_step, on_fault)
        report = {"model": model, "data": data, **results, "faults": len(faults)}
        labeller.name = f"{labeller.name}, fine-tuned as {output.path.name}"
        output.publish(partial(save_labeller, labeller, report))
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    Console().print(_accuracy_table(report))
    typer.echo("saved in {}; it labels photos at height {}, width {}".format(out, *labeller.resolution))


@label.command()
def write(
    model: Model,
    data: Annotated[str, typer.Option(help="A manifest, or a VITON-HD or DressCode folder.")],
    out: Annotated[Path, typer.Option(help="The manifest to write: a new file, or --data itself.")],
    replace: Annotated[str, typer.Option(help="The existing answers to label again: none, model or all.")] = "none",
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in one forward pass.")] = PREDICTION_BATCH,
    precision: Precision = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Write a manifest with each row's unknown attributes read from its garment's photo, and marked as model-labelled.

    Exits with 1 if a row is faulty; the others are still labelled.
    """
    load, console = partial(load_labeller, model, precision=precision), Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("labelling", total=None)

        def on_rows(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        outcome = write_labels(data, out.expanduser(), load, replace, batch_size, on_rows)
    if as_json:
        faults = [{"path": file, "cause": cause} for file, cause in outcome.faults]
        rows = {fate: outcome.rows[fate] for fate in ROW_FATES}
        typer.echo(json.dumps({"manifest": str(out), "model": outcome.model, "rows": rows, "faults": faults}, indent=2))
    else:
        for file, cause in outcome.faults:
            typer.echo(shortened(f"{file!r}: {cause}"))
        for fate, count in outcome.rows.items():
            typer.echo(f"{count:,} rows {ROW_FATES[fate]}")
        typer.echo(f"wrote {out}; the new answers are marked as model-labelled by {outcome.model!r}")
    if outcome.faults:
        raise typer.Exit(1)


def _accuracy_table(report: dict[str, Any]) -> Table:
    table = Table("attribute", box=box.SIMPLE_HEAD, pad_edge=False)
    for header in ("held-out photos", *report["accuracy"]):
        table.add_column(header, justify="right")
    for question, count in report["held_out_photos"].items():
        shares = (
            "" if scores[question] is None else f"{scores[question]:.1%}" for scores in report["accuracy"].values()
        )
        table.add_row(question, str(count), *shares)
    return table
