"""`mmvto-fast evaluate`"""

import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from mmvto_fast.cli import options
from mmvto_fast.data.batch import SPLITS
from mmvto_fast.data.errors import NAMES_SHOWN
from mmvto_fast.evaluation.pairs import Pairs
from mmvto_fast.evaluation.scoring import DEFAULT_METRICS, METRICS, SCORES_FILE, SCORES_FORMAT, claimed_scores, score


def evaluate(
    folder: Annotated[Path, typer.Argument(help="What `sample --data` wrote, or another method's pictures.")],
    metrics: Annotated[
        str | None,
        typer.Option(
            help=f"Some of {', '.join(METRICS)}. By default those of {', '.join(DEFAULT_METRICS)} that apply."
        ),
    ] = None,
    data: Annotated[str | None, options.DATA] = None,
    split: Annotated[str | None, typer.Option(help=f"One of {', '.join(SPLITS)}.")] = None,
    resolution: Annotated[str | None, options.RESOLUTION] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Score only this many items, from the first.")] = None,
    inception_weights: Annotated[Path | None, typer.Option(help="For FID and KID; by default downloaded.")] = None,
    lpips_weights: Annotated[Path | None, typer.Option(help="torchvision's AlexNet; by default downloaded.")] = None,
    squeezenet_weights: Annotated[Path | None, typer.Option(help="For lpips_squeeze; by default downloaded.")] = None,
    custom_weights: Annotated[
        bool,
        typer.Option("--custom-weights", help="Accept other files than the published ones, and rename the scores."),
    ] = False,
    batch_size: Annotated[int, typer.Option(min=1, max=4096, help="Pictures in one forward pass.")] = 8,
    workers: Annotated[int, typer.Option(min=0, max=256, help="Processes that read; 0 reads in this one.")] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes KID's subsets.")] = 0,
    out: Annotated[Path | None, typer.Option(help=f"By default FOLDER/{SCORES_FILE}. Replaces earlier scores.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Score try-on pictures by FID, KID (×1000), SSIM and LPIPS, and save the protocol beside the scores.

    The data, split, resolution and count are those in FOLDER/sampling.json, unless they are given.
    Items whose pictures are missing or unreadable are named, and left out of the scores.
    """
    folder = folder.expanduser()
    pairs = Pairs(folder, data, split, None if resolution is None else options.parse_resolution(resolution), count)
    out = out.expanduser() if out else folder / SCORES_FILE
    console = Console(stderr=True)
    with claimed_scores(out) as output:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("scoring", total=len(pairs))
            report = score(
                pairs,
                None if metrics is None else re.findall(r"[^,\s]+", metrics.lower()),
                inception_weights=inception_weights,
                lpips_weights=lpips_weights,
                squeezenet_weights=squeezenet_weights,
                custom_weights=custom_weights,
                seed=seed,
                batch_size=batch_size,
                workers=workers,
                on_pictures=lambda done: progress.advance(task, done),
            )
        text = SCORES_FORMAT.text(report)
        typer.echo(text if as_json else _summary(report), nl=not as_json)  # first, in case the disk is full
        output.publish(lambda draft: draft.write_text(text))
    if not as_json:
        typer.echo(f"scores and protocol: {out}")


def _summary(report: dict[str, Any]) -> str:
    lines = ["{count:,} pictures of {data}, {split}, height {height}, width {width}".format(**report["protocol"])]
    for name, value in report["scores"].items():
        lines.append(f"{name}: {value:.4f}{' (×1000)' if name.startswith('kid') else ''}")
    lines += [f"note: {note}" for note in report["notes"]]
    lines += ["missing: item {item}: {cause}".format(**gap) for gap in report["missing"][:NAMES_SHOWN]]
    return "\n".join(lines)
