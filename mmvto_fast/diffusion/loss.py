"""The training loss."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from mmvto_fast.diffusion.schedule import signal_and_noise, stratified_times
from mmvto_fast.model.conditions import Conditions, Features, Packed, fp32_or
from mmvto_fast.ops.tensors import check_tensor

LossSpace = Literal["epsilon", "v"]


def diffusion_loss(
    model: Callable[..., Tensor],
    images: Tensor,
    conditions: Conditions | Packed | Features,
    *,
    space: LossSpace = "epsilon",
    t: Tensor | None = None,
    noise: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean squared error of a v-predicting model, as an fp32 scalar.

    Args:
        model: a `UDiT`, or a wrapper round one such as DDP's.
        images: [B, 3, H, W] in [-1, 1].
        space: "epsilon", the paper's, measures the error in the noise that the prediction implies, which is α times the
            error in v. "v" weighs all times alike, and learns the noisy end sooner.
        t, noise: fp32 [B] and [B, 3, H, W]. By default they are drawn from `generator`, t stratified over the batch.
    """
    check_tensor("images", images, ("B", 3, "H", "W"))
    if space not in ("epsilon", "v"):
        raise ValueError(f"space must be 'epsilon' or 'v', got {space!r}")
    device = images.device
    if t is None:
        t = stratified_times(len(images), device, generator)
    if noise is None:
        source = generator.device if generator else device
        noise = torch.randn(images.shape, dtype=torch.float32, device=source, generator=generator).to(device)
    check_tensor("t", t, (len(images),), fp32_or(images.dtype), device)
    check_tensor("noise", noise, images.shape, device=device)

    t = t.float()
    alpha, sigma = signal_and_noise(t, (images.shape[2], images.shape[3]))
    prediction = model(torch.addcmul(alpha * images, sigma, noise), t, conditions)
    errors = (prediction - torch.addcmul(alpha * noise, -sigma, images)).square().mean((1, 2, 3))
    return (errors * alpha.flatten().square() if space == "epsilon" else errors).mean()
