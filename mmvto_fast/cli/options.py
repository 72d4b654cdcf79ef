"""Options that mean the same in every command."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmvto_fast.diffusion.samplers import SAMPLERS
from mmvto_fast.formats import brief
from mmvto_fast.model.config import MAX_SIDE, PRESETS
from mmvto_fast.model.precision import PRECISIONS
from mmvto_fast.nn.execution import MODEL_BACKENDS, RECOMPUTE_LEVELS

if TYPE_CHECKING:
    from mmvto_fast.data.sources.subjects import Person


def parse_resolution(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX×]\s*([1-9]\d*)\s*", text)):
        raise ValueError(f"resolution must be HEIGHTxWIDTH, such as 1024x512, got {brief(text)}")
    if max(map(float, match.groups())) > MAX_SIDE:
        raise ValueError(f"resolution must have a height and width of at most {MAX_SIDE}, got {brief(text)}")
    return int(match[1]), int(match[2])


def parse_memory(text: str) -> int:
    """In bytes. GB means 2^30 here, as it does on a card's box."""
    if not (match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([GM])(?:i?B)?\s*", text, re.IGNORECASE)):
        raise ValueError(f"memory must be a size such as 24GB, 79.5GiB or 8000MiB, got {brief(text)}")
    return int(float(match[1]) * (2**30 if match[2] in "gG" else 2**20))


def parse_person(person: str, parse_map: Path | None, labels: str | None, keypoints: Path | None) -> "Person":
    from mmvto_fast.data.records import PersonFiles, PlainPhoto

    if parse_map and labels and keypoints:
        image, parts, points = (str(Path(path).expanduser()) for path in (person, parse_map, keypoints))
        return PersonFiles(image, parts, labels, points)
    if parse_map or labels:
        raise ValueError("give all of --parse-map, --labels and --keypoints, or --keypoints alone, or none")
    return PlainPhoto(str(Path(person).expanduser()), str(keypoints.expanduser())) if keypoints else person


PRESET = typer.Option(help=f"The model's size: {', '.join(PRESETS)}.")
DATA = typer.Option(help="A data set's folder, a manifest, or 'procedural' for drawn figures.")
RESOLUTION = typer.Option(metavar="HxW", help="Height by width, such as 1024x512.")
STEPS = typer.Option(min=1, help="Optimiser steps.")
BATCH_SIZE = typer.Option(min=1, help="Samples in one optimiser step, over all ranks.")
MICRO_BATCH = typer.Option(min=1, help="Samples in one forward pass on one rank.")
BACKEND = typer.Option(help=f"One of {', '.join(MODEL_BACKENDS)}.")
RECOMPUTE = typer.Option(help=f"What the backward pass computes again to save memory: {', '.join(RECOMPUTE_LEVELS)}.")
QUANTIZE = typer.Option(
    help="none; saved keeps activations in 8 bits for the backward pass; all also multiplies in INT8."
)
PRECISION = typer.Option(help=f"One of {', '.join(PRECISIONS)}; auto is bf16 autocast where the hardware has bf16.")
OPTIMIZER = typer.Option(help="adam; adam8bit, from torchao; or adam8bit-bf16, which also keeps the weights in bf16.")
EMA = typer.Option(help="Where the weights' average lives: device, host or off.")
CUDA_GRAPHS = typer.Option(help="On a GPU, replay each pass as a CUDA graph.")
PARALLEL = typer.Option(help="With several ranks: ddp or fsdp.")
MEMORY = typer.Option(help="One device's memory, such as 24GB: choose the fastest settings that fit, bar those given.")
SEED = typer.Option(min=0, help="Fixes the weights, the data order and the noise.")
CHECKPOINT = typer.Option(metavar="DIR", help="A run's folder, or a saved model's.")
PERSON = typer.Option(
    help="A photo or procedural:N. Models make what neither its data set nor the next three options give."
)
PARSE_MAP = typer.Option(help="The person's parse map.")
LABELS = typer.Option(help="What the parse map's labels mean: cihp, viton_hd or dress_code.")
KEYPOINTS = typer.Option(help="The person's keypoints, as OpenPose's, DWPose's or DressCode's JSON.")
SAMPLER = typer.Option(help=f"One of {', '.join(SAMPLERS)}.")
GUIDANCE = typer.Option(help="Classifier-free guidance; 1 is none.")

Resolution = Annotated[str, RESOLUTION]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
