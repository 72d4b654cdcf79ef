"""One optimiser step, in two halves:

loss, norm = accumulate_gradients(model, [(1.0, lambda: diffusion_loss(model, images, conditions))], "bf16")
updated = update_if_finite(optimizer, norm.item())    # or, with no wait: update_if(optimizer, norm.isfinite())
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmvto_fast.diffusion.loss import LossSpace, diffusion_loss
from mmvto_fast.model.conditions import Conditions, Packed
from mmvto_fast.model.precision import autocast, exact_convs
from mmvto_fast.ops.conv.passes import accumulating_in_place
from mmvto_fast.ops.torch_internals import step_unless
from mmvto_fast.training.parallel import whole

# A micro-batch's share of this rank's samples, and a function that runs its forward pass and returns its mean loss.
MicroLoss = tuple[float, Callable[[], Tensor]]


class MicroBatch(NamedTuple):
    """With its random draws made."""

    images: Tensor
    conditions: Conditions | Packed
    t: Tensor
    noise: Tensor


def micro_batch_loss(model: nn.Module, space: LossSpace, batch: MicroBatch) -> Tensor:
    return diffusion_loss(model, batch.images, batch.conditions, space=space, t=batch.t, noise=batch.noise)


def accumulate_gradients(
    model: nn.Module, losses: Sequence[MicroLoss], precision: str, clip: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Replace the model's gradients with those of the mean loss over all ranks, clipped to the norm `clip`.

    Returns this rank's mean loss and the norm before clipping, both still on the device.
    """
    # Under DDP the gradients are views of its buckets. Dropping them would free nothing, and allocate a second set.
    model.zero_grad(set_to_none=not isinstance(model, DistributedDataParallel))
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for number, (share, forward) in enumerate(losses, 1):
        with _gradient_exchange(model, is_last=number == len(losses)), exact_convs(precision):
            with autocast(precision, device):
                loss = forward() * share
            with accumulating_in_place():
                loss.backward()
        total += loss.detach()
    return total, whole(nn.utils.clip_grad_norm_(model.parameters(), clip)).float()


def update_if_finite(optimizer: Optimizer, gradient_norm: float) -> bool:
    """Step, unless a gradient is NaN or infinite. Returns whether it did."""
    if not math.isfinite(gradient_norm):
        return False
    optimizer.step()
    return True


def update_if(optimizer: Optimizer, is_sound: Tensor) -> None:
    """Step if a bool on the device says so. A fused optimiser reads it there, so the host does not wait."""
    if optimizer.defaults.get("fused"):
        step_unless(optimizer, ~is_sound)
    elif is_sound:
        optimizer.step()


def _gradient_exchange(model: nn.Module, is_last: bool) -> contextlib.AbstractContextManager[Any]:
    """Replicas all-reduce once a step. Shards reduce-scatter every time, or each rank would hold whole gradients."""
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(is_last)
    return contextlib.nullcontext()
