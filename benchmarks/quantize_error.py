"""`python -m benchmarks.quantize_error PHOTOS`: how far each `quantize` mode moves the gradients of trained models.

Random weights have no outliers, so these are downloaded. Everything else is in fp32, and the error is
‖8-bit − exact‖ / ‖exact‖ over all parameters, and over each layer's weight.
"""

import functools
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from torch import Tensor, nn

import mmvto_fast as mf
from benchmarks.command import run
from mmvto_fast.bench.check import relative_error
from mmvto_fast.bench.rows import stamped
from mmvto_fast.environment import default_device
from mmvto_fast.ops.quantize.api import QUANTIZE_MODES

DDPM, VAE = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"
_DDPM_SIZES, _DDPM_TIMES, _VAE_SIZES = ((64, 48), (256, 128)), (30, 300, 800), ((64, 48), (128, 96))
_PHOTOS = 2


def photo_paths(folder: Path, least: int) -> list[Path]:
    if len(paths := sorted(folder.glob("*.jpg"))) < least:
        raise ValueError(f"{folder} must have at least {least} .jpg files, and has {len(paths)}")
    return paths


def read_photos(paths: list[Path], size: tuple[int, int]) -> Tensor:
    pixels = np.stack([Image.open(path).convert("RGB").resize(size[::-1]) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def gradients(model: nn.Module, loss: Callable[[int], Tensor], quantize: str, seed: int) -> dict[str, Tensor]:
    mf.accelerate(model, quantize=quantize).zero_grad()
    loss(seed).backward()
    return {name: parameter.grad.flatten() for name, parameter in model.named_parameters()}


def errors(model: nn.Module, loss: Callable[[int], Tensor]) -> Iterator[dict[str, float | str]]:
    """For each mode. `noise_error` is what another draw of the loss's noise does to the exact gradient."""
    exact, redrawn = (gradients(model, loss, "none", seed) for seed in (0, 1))
    for mode in QUANTIZE_MODES[1:]:
        rounded = gradients(model, loss, mode, 0)
        whole = [torch.cat(list(grads.values())) for grads in (exact, rounded, redrawn)]
        by_layer = {name: relative_error(rounded[name], exact[name]) for name in exact if name.endswith("weight")}
        worst = max(by_layer, key=by_layer.__getitem__)
        yield {
            "contender": f"ours, {mode}",
            "error": relative_error(whole[1], whole[0]),
            "median_layer_error": statistics.median(by_layer.values()),
            "worst_layer_error": by_layer[worst],
            "worst_layer": worst.removesuffix(".weight"),
            "noise_error": relative_error(whole[2], whole[0]),
        }


def main(
    photos: Annotated[Path, typer.Argument(help="A folder of JPEG photos, of which the first two are used.")],
) -> None:
    from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel

    device, paths = default_device(), photo_paths(photos, least=1)[:_PHOTOS]
    unet, vae = UNet2DModel.from_pretrained(DDPM).to(device), AutoencoderKL.from_pretrained(VAE).to(device)
    scheduler = DDPMScheduler.from_pretrained(DDPM)

    def images(size: tuple[int, int]) -> Tensor:
        return read_photos(paths, size).to(device)

    def denoising(x: Tensor, t: Tensor, seed: int) -> Tensor:
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).to(device)
        return F.mse_loss(unet(scheduler.add_noise(x, noise, t), t).sample, noise)

    def reconstruction(x: Tensor, seed: int) -> Tensor:
        return F.mse_loss(vae(x, sample_posterior=True, generator=torch.Generator().manual_seed(seed)).sample, x)

    cases = {
        f"DDPM {size[0]}×{size[1]}, t = {t}": (unet, functools.partial(denoising, images(size), torch.tensor([t])))
        for size in _DDPM_SIZES
        for t in _DDPM_TIMES
    }
    cases |= {f"SD VAE {h}×{w}": (vae, functools.partial(reconstruction, images((h, w)))) for h, w in _VAE_SIZES}
    for case, (model, loss) in cases.items():
        for row in errors(model, loss):
            print(json.dumps(stamped({"op": "gradient error", "case": case} | row, device)), flush=True)


if __name__ == "__main__":
    run(main)
