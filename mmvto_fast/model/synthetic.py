"""Random weights and batches, for measuring and for parity checks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmvto_fast.model.conditions import GARMENT_KINDS, LAYOUT_ANSWER_COUNTS, NUM_KEYPOINTS, Conditions


def randomize(model: nn.Module, seed: int = 0) -> None:
    """Move every parameter off its initial value. Zero gates and heads would make any two models agree."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            spread = 0.1 if parameter.dim() == 1 else 0.5 / math.sqrt(parameter[0].numel())
            parameter.add_(torch.empty_like(parameter).normal_(0, spread, generator=generator))


def random_batch(
    garment_counts: Sequence[int], resolution: tuple[int, int], device: torch.device | str = "cpu"
) -> tuple[Tensor, Conditions]:
    """Images and conditions with one sample for each count. Absent slots hold noise too: nothing may read them."""
    batch, kinds = len(garment_counts), len(GARMENT_KINDS)
    present = [
        [(slot - sample) % kinds < count for slot in range(kinds)] for sample, count in enumerate(garment_counts)
    ]

    def uniform(*shape: int, low: float = -1.0) -> Tensor:
        return torch.empty((batch, *shape), device=device).uniform_(low, 1)

    return uniform(3, *resolution), Conditions(
        agnostic=uniform(3, *resolution),
        person_pose=uniform(NUM_KEYPOINTS, 2, low=0),
        garments=uniform(kinds, 3, *resolution),
        garment_poses=uniform(kinds, NUM_KEYPOINTS, 2, low=0),
        present=torch.tensor(present, dtype=torch.bool).view(batch, kinds),
        layout=torch.randint(min(LAYOUT_ANSWER_COUNTS), (batch, len(LAYOUT_ANSWER_COUNTS)), device=device),
    )
