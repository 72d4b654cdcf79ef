"""`python -m benchmarks.quantize_training PHOTOS OUT`: whether a model learns as well in 8 bits.

It trains a recipe, and fine-tunes a trained DDPM on crops of the photos, in each mode and from each seed. Each run
gives a row with its held-out losses. The recipe's runs are kept in OUT, and the same command resumes them.
"""

import functools
import itertools
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

import mmvto_fast as mf
from benchmarks.command import run
from benchmarks.quantize_error import DDPM, photo_paths, read_photos
from mmvto_fast.bench.rows import stamped
from mmvto_fast.environment import default_device
from mmvto_fast.model.precision import autocast, resolve_precision

Curve = list[tuple[int, float]]  # steps, and the held-out loss after them

_PHOTO_SIZE, _CROP = (128, 96), 32
_STEPS, _BATCH, _LEARNING_RATE = 200, 2, 2e-5
_HELD_OUT_PHOTOS, _HELD_OUT_CROPS, _HELD_OUT_EVERY = 2, 16, 50


def trained(recipe: str, out: Path, mode: str, seed: int) -> Curve:
    folder = out / f"{Path(recipe).stem}-{mode}-{seed}"
    flags = f"--quantize={mode}", f"--seed={seed}", f"--out={folder}", "--sheet-samples=0", "--resume"
    command = [sys.executable, "-m", "mmvto_fast", "train", "--recipe", recipe, *flags]
    subprocess.run(command, check=True, stdout=sys.stderr)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["held_out_loss"]) for row in rows if "held_out_loss" in row]


def fine_tuned(photos: Tensor, mode: str, seed: int) -> Curve:
    from diffusers import DDPMScheduler, UNet2DModel

    unet = mf.accelerate(UNet2DModel.from_pretrained(DDPM).to(photos.device), quantize=mode)
    scheduler, adam = (
        DDPMScheduler.from_pretrained(DDPM),
        torch.optim.Adam(unet.parameters(), _LEARNING_RATE, fused=True),
    )
    crops = photos.unfold(2, _CROP, 1).unfold(3, _CROP, 1).permute(0, 2, 3, 1, 4, 5)

    def loss(source: Tensor, count: int, generator: torch.Generator) -> Tensor:
        x = source[tuple(torch.randint(size, (count,), generator=generator) for size in source.shape[:3])]
        t = (1000 * (torch.arange(count) + torch.rand(count, generator=generator)) / count).long().to(x.device)
        noise = torch.randn(x.shape, generator=generator).to(x.device)
        with autocast("auto", x.device):
            return F.mse_loss(unet(scheduler.add_noise(x, noise, t), t).sample.float(), noise)

    curve, generator = [], torch.Generator().manual_seed(1 + seed)
    for step in range(_STEPS + 1):
        if step:
            adam.zero_grad()
            loss(crops[_HELD_OUT_PHOTOS:], _BATCH, generator).backward()
            adam.step()
        if step % _HELD_OUT_EVERY == 0:
            with torch.no_grad():
                held_out = loss(crops[:_HELD_OUT_PHOTOS], _HELD_OUT_CROPS, torch.Generator().manual_seed(0))
            curve.append((step, held_out.item()))
    return curve


def main(
    photos: Annotated[Path, typer.Argument(help="A folder of JPEG photos, of which the first two are held out.")],
    out: Annotated[Path, typer.Argument(help="A folder for the recipe's runs.")],
    recipe: Annotated[str, typer.Option(help="As `train` takes it.")] = "tiny-long",
    mode: Annotated[list[str] | None, typer.Option(help="By default none and all.")] = None,
    seeds: Annotated[int, typer.Option(min=1)] = 2,
) -> None:
    device = default_device()
    images = read_photos(photo_paths(photos, least=_HELD_OUT_PHOTOS + 1), _PHOTO_SIZE).to(device)
    cases = {recipe: functools.partial(trained, recipe, out), "DDPM fine-tuning": functools.partial(fine_tuned, images)}
    for (case, train), seed, quantize in itertools.product(cases.items(), range(seeds), mode or ("none", "all")):
        curve = [(step, float(f"{loss:.4g}")) for step, loss in train(quantize, seed)]
        row = {"op": "training in 8 bits", "case": case, "quantize": quantize, "seed": seed, "steps": curve[-1][0]}
        row |= {"held_out_loss": curve[-1][1], "curve": curve, "precision": resolve_precision("auto", device)}
        print(json.dumps(stamped(row, device)), flush=True)


if __name__ == "__main__":
    run(main)
