"""One optimiser step, in two halves with its only wait for the device between them:

loss, norm = accumulate_gradients(model, [(1.0, lambda: diffusion_loss(model, images, conditions))], "bf16")
updated = update_if_finite(optimizer, norm.item())
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from mmvto_fast.model.precision import autocast
from mmvto_fast.ops.conv.passes import accumulating_in_place
from mmvto_fast.training.parallel import whole

# A micro-batch's share of this rank's samples, and a function that runs its forward pass and returns its mean loss.
MicroLoss = tuple[float, Callable[[], Tensor]]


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
        with _gradient_exchange(model, is_last=number == len(losses)):
            with autocast(precision, device):
                loss = forward() * share
            with accumulating_in_place():
                loss.backward()
        total += loss.detach()
    return total, whole(nn.utils.clip_grad_norm_(model.parameters(), clip))


def update_if_finite(optimizer: Optimizer, gradient_norm: float) -> bool:
    """Step, unless a gradient is NaN or infinite. Returns whether it did."""
    if not math.isfinite(gradient_norm):
        return False
    optimizer.step()
    return True


def _gradient_exchange(model: nn.Module, is_last: bool) -> contextlib.AbstractContextManager[Any]:
    """Replicas all-reduce once a step. Shards reduce-scatter every time, or each rank would hold whole gradients."""
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    if isinstance(model, FSDPModule):
        model.set_requires_all_reduce(is_last)
    return contextlib.nullcontext()
