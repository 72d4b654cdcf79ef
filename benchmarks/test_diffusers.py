"""A training pass of diffusers' models after `accelerate`. "ours, contiguous" is what the one line gives by itself."""

from dataclasses import dataclass

import pytest
import torch

from benchmarks.diffusers_models import MODELS, build, inputs_for
from benchmarks.model_case import ModelCase, compiled_for, precision_for, training_pass
from benchmarks.suite import DEVICE, ON_GPU, PRECISION, suite
from mmvto_fast import accelerate
from mmvto_fast.bench.check import BOTH
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.model.precision import autocast
from mmvto_fast.ops.norm.api import NORM

pytest.importorskip("diffusers")
# A sample for each 4 GiB of the card, rounded down to a power of two: 16 on an 80 GB card.
BATCH = 2 ** max(0, torch.cuda.mem_get_info()[1].bit_length() - 33) if ON_GPU else 1


def named_model(name):
    return build(*MODELS[name])


@dataclass(frozen=True)
class DiffusersCase(ModelCase):
    op, names = "diffusers", ("ours", "ours, contiguous", "eager", "torch.compile")
    our_formats = ("contiguous", "channels-last")

    model: str
    size: int

    def __str__(self):
        return f"{self.model} {self.size}×{self.size} {PRECISION}, batch {BATCH}"

    def architecture(self):
        return named_model, self.model

    def memory_formats(self, contender):
        return ("contiguous",) if contender == "ours, contiguous" else super().memory_formats(contender)

    def run(self, model, contender, passes, memory_format):
        torch.manual_seed(0)
        x, *others = inputs_for(model, BATCH, self.size)
        x = x.contiguous(memory_format=memory_format)
        model = accelerate(model) if is_ours(contender) else compiled_for(contender, model)

        forward = autocast(precision_for(contender), DEVICE)(lambda: model(x, *others).sample)

        # The first conv's gradient has come through every block.
        trial = training_pass(model, forward, {"the first conv": next(model.parameters())})
        return trial._replace(facts={"backend": NORM.select("auto", x)} if is_ours(contender) else {})


REAL = [("DDPM", 256), ("SD UNet", 64 if ON_GPU else 32), ("SD VAE", 256 if ON_GPU else 128)]
QUICK = REAL if ON_GPU else REAL[:1] if PRECISION == "bf16" else [("DDPM", 64)]
test_training_pass = suite(
    [DiffusersCase(*each) for each in QUICK + REAL],
    [BOTH],
    lambda case, contender, passes: (case.model, case.size) in QUICK and contender != "torch.compile",
)
