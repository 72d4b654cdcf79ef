"""`mmvto-fast annotate`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from mmvto_fast.annotation.models import CLASSIFIER, EMBEDDER, POSE_MODEL, SEGMENTER, Models
from mmvto_fast.cli import options


def annotate(
    source: Annotated[Path, typer.Argument(help="A manifest whose rows lack annotations, or a folder of photos.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder, or that of an earlier run on the same source.")],
    segmenter: Annotated[
        str, typer.Option(help="SAM 2 or a clothes parser: a folder, or a name on the hub.")
    ] = SEGMENTER,
    pose_model: Annotated[str, typer.Option(help="A ViTPose model, for photos with no keypoints.")] = POSE_MODEL,
    embedder: Annotated[str, typer.Option(help="A DINOv2 model, which matches worn pairs.")] = EMBEDDER,
    classifier: Annotated[
        str, typer.Option(help="A SmolVLM model, which tells worn photos from lay-flat ones.")
    ] = CLASSIFIER,
    known_pairs: Annotated[
        bool, typer.Option("--known-pairs", help="Take each pair to show the same garment.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Add keypoints, parse maps and masks to plain photos, match worn pairs, and write OUT/manifest.jsonl.

    A row with a photo that a model is unsure of is named and left out. Exits with 1 if a file is bad.
    """
    from mmvto_fast.annotation import writing

    out, console = out.expanduser(), Console(stderr=True)
    models = Models(segmenter, pose_model, embedder, classifier)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("annotating", total=None)
        outcome = writing.annotate(
            source.expanduser(),
            out,
            models,
            known_pairs,
            lambda done, total: progress.update(task, completed=done, total=total),
        )
    listed = {
        name: [{"path": path, "cause": cause} for path, cause in getattr(outcome, name)]
        for name in ("unsure", "faults")
    }
    if as_json:
        typer.echo(json.dumps(vars(outcome) | listed, indent=2))
    else:
        for heading, found in (("unsure", outcome.unsure), ("error", outcome.faults)):
            for path, cause in found:
                typer.echo(f"{heading}: {path}: {cause}")
        typer.echo(f"wrote {outcome.rows:,} rows to {out / writing.MANIFEST_FILE}; look at {out / writing.SHEET_FILE}")
        if outcome.unmatched:
            typer.echo(f"{outcome.unmatched:,} of them share no garment with their pair, and training passes them over")
        if outcome.left_out:
            typer.echo(f"left out {outcome.left_out:,} rows, which are in {out / writing.LEFT_OUT_FILE}")
    if outcome.faults:
        raise typer.Exit(1)
