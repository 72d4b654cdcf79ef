"""The loss on samples that training never sees, with the same noise at the same levels every time."""

import math

import torch
from torch.distributed.fsdp import FSDPModule

from mmvto_fast.data import ExampleDataset
from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.precision import autocast, exact_convs
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training import draws
from mmvto_fast.training.loader import Request, load
from mmvto_fast.training.parallel import stand_in_loss
from mmvto_fast.training.ranks import Ranks

HELD_OUT_TIMES = (0.1, 0.3, 0.5, 0.7, 0.9)


@torch.no_grad()
def held_out_loss(
    model: UDiT, dataset: ExampleDataset, samples: int, precision: str, ranks: Ranks
) -> tuple[list[float], list[str]]:
    """The mean squared error in v at each of `HELD_OUT_TIMES`, and the faults of the samples that this rank replaced.

    The samples are spread evenly over the data set. Neither they nor their noise depend on the run's seed.
    The errors are NaN if any sample could not be read or run.
    """
    samples = min(samples, len(dataset))
    # FSDP needs as many forward passes on every rank, so the last ranks may take a sample that does not count.
    numbers = range(ranks.index, math.ceil(samples / ranks.count) * ranks.count, ranks.count)
    requests = [[Request(number % samples * len(dataset) // samples, number)] for number in numbers]
    totals, all_faults = torch.zeros(len(HELD_OUT_TIMES), device=ranks.device), []
    for number, (batch, faults) in zip(numbers, load(dataset, requests, 0, ranks.device), strict=False):
        all_faults += faults
        try:
            with autocast(precision, ranks.device), exact_convs(precision):
                if batch is None:
                    losses = [stand_in_loss(model, model.config, ranks.device) * math.nan for _ in HELD_OUT_TIMES]
                else:
                    images, conditions = batch.to(ranks.device)
                    noise = draws.noise(0, 0, range(number, number + 1), images)
                    losses = [
                        diffusion_loss(model, images, conditions, space="v", t=images.new_full((1,), t), noise=noise)
                        for t in HELD_OUT_TIMES
                    ]
        except Exception as error:
            if isinstance(model, FSDPModule):  # the other ranks are waiting inside their pass
                raise
            totals.fill_(math.nan)
            all_faults.append(f"the held-out pass failed: {error}")
            break
        if number < samples:
            totals += torch.stack(losses)
    return (ranks.gather(totals).sum(0) / samples).tolist(), all_faults
