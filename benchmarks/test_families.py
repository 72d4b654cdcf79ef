"""A training pass of other families' models through `torch.compile(backend="mmvto_fast")`, which is "ours"."""

from dataclasses import dataclass

import pytest
import torch

from benchmarks.families import FAMILIES
from benchmarks.model_case import ModelCase, compiled_for, precision_for, training_pass
from benchmarks.suite import DEVICE, ON_GPU, PRECISION, suite
from mmvto_fast.bench.check import BOTH
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.model.precision import autocast

pytest.importorskip("diffusers")
WIDTH, BATCH, SCALE = (128, 8, 2) if ON_GPU else (64, 1, 1)
SIDES = dict.fromkeys(FAMILIES, 64) | {
    "ADM UNet": 128,
    "LDM autoencoder": 128,
    "CogVideoX VAE": 32,
    "HunyuanVideo VAE": 32,
}


def model_of(family):
    model, inputs = FAMILIES[family](WIDTH)
    model.draw_inputs = inputs
    return model


@dataclass(frozen=True)
class FamilyCase(ModelCase):
    op, names, rounds = "compile backend", ("ours", "eager", "torch.compile"), 5

    family: str
    side: int

    def __str__(self):
        return f"{self.family} {self.side}×{self.side} {PRECISION}, batch {BATCH}"

    def architecture(self):
        return model_of, self.family

    def memory_formats(self, contender):
        return ("channels-last",) if is_ours(contender) else super().memory_formats(contender)

    def allowance(self, contender):
        """These models cast to fp32 inside, so they have no fp64 oracle. In fp32, ours is held to eager's results."""
        return max(super().allowance(contender), 1e-4)

    def run(self, model, contender, passes, memory_format):
        torch.manual_seed(0)
        with DEVICE:
            inputs = model.draw_inputs(BATCH, self.side)
        model.float()
        if is_ours(contender):
            model.compile(backend="mmvto_fast", dynamic=False)
        compiled_for(contender, model)

        @autocast(precision_for(contender), DEVICE)
        def forward():
            result = model(**inputs)
            return getattr(result, "sample", result)

        return training_pass(model, forward, {})


test_training_pass = suite(
    [FamilyCase(family, SCALE * side) for family, side in SIDES.items()],
    [BOTH],
    lambda case, contender, passes: case.family == "ADM UNet" and contender != "torch.compile",
)
