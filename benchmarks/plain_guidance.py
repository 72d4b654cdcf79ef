"""Guidance as it is usually written, for the sampler to be checked and timed against: both branches in one batch."""

import torch
from torch import Tensor

from mmvto_fast.diffusion.guidance import Velocity, guided
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.udit import UDiT


def plain_velocity(model: UDiT, conditions: Conditions, guidance: float, encode_once: bool = False) -> Velocity:
    """Unless told to `encode_once`, every call runs the whole model."""
    both = Conditions(*map(torch.cat, zip(conditions, conditions.drop(1.0), strict=True)))
    given = model.encode(both) if encode_once else both

    def velocity(z_t: Tensor, t: Tensor) -> Tensor:
        conditional, unconditional = model(torch.cat([z_t, z_t]), torch.cat([t, t]), given).chunk(2)
        return guided(conditional, unconditional, guidance)

    return velocity
