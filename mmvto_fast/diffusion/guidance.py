"""Classifier-free guidance, with nothing computed twice."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from mmvto_fast.diffusion.replay import ReplayedPredictions
from mmvto_fast.model.conditions import MISSING_POINT, NUM_KEYPOINTS, Conditions, Features
from mmvto_fast.model.udit import UDiT

Velocity = Callable[[Tensor, Tensor], Tensor]  # from z_t and t to an fp32 v


def guided(conditional: Tensor, unconditional: Tensor, guidance: float) -> Tensor:
    return unconditional.float().lerp(conditional.float(), guidance)


def guided_velocity(
    model: UDiT, features: Features, guidance: float, replayed: ReplayedPredictions | None = None
) -> Velocity:
    """Projects the garments' K and V now. A call then runs the noisy image's encoder once for both branches, and the
    unconditional one has no cross-attention. Guidance 1 is the conditional branch alone."""
    branches = [model.prepare(features)]
    if guidance != 1:
        branches.append(model.prepare(_null_features(model, features)))
    predict = replayed.under(branches) if replayed else functools.partial(model.predict, branches=branches)

    def velocity(z_t: Tensor, t: Tensor) -> Tensor:
        conditional, *unconditional = predict(z_t, t)
        return (
            guided(conditional, unconditional[0], guidance)
            if unconditional
            else conditional.to(torch.float32, copy=True)
        )

    return velocity


def called_velocity(model: UDiT, conditions: Conditions | Features, null: Conditions, guidance: float) -> Velocity:
    """For a model whose own `forward` is hooked, patched or wrapped: each branch is one call of it."""
    if guidance == 1:
        return lambda z_t, t: model(z_t, t, conditions).float()
    return lambda z_t, t: guided(model(z_t, t, conditions), model(z_t, t, null), guidance)


def _null_features(model: UDiT, like: Features) -> Features:
    """`model.encode(conditions.drop(1))`. All samples have the same, so one blank person is encoded."""
    blank = torch.zeros(1, 3, *like.resolution, device=like.person.device)
    person = model.person_encoder(blank, blank.new_full((1, NUM_KEYPOINTS, 2), MISSING_POINT))
    return Features(
        person.expand_as(like.person).contiguous(),
        like.garments[:0],
        torch.full_like(like.slots, -1),
        torch.zeros_like(like.layout),
        like.resolution,
    )
