"""Guided sampling: one step, and whole pictures through the pipeline, with their set-up.

The peers run the reference model with both branches in one batch and its weights cast once. "plain" runs all of it in
every step, and "encoded once" only what depends on t.
"""

import functools
from dataclasses import dataclass

import torch

from benchmarks.model_case import ModelCase, compiled_for, precision_for
from benchmarks.plain_guidance import plain_velocity
from benchmarks.suite import DEVICE, ON_GPU, PRECISION, suite
from mmvto_fast import UDiT, UDiTConfig
from mmvto_fast.bench.case import Trial
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.diffusion.sampling import sample_images
from mmvto_fast.training.comparison import outfit_batches
from mmvto_fast.tryon import Sampling, TryOnPipeline

SAMPLING = Sampling("dpm++")
STEP, PICTURE = "one guided step", f"a picture, {SAMPLING.step_count} steps"


@dataclass(frozen=True)
class SamplingCase(ModelCase):
    op, our_formats = "sampling", ("channels-last",)
    names = ("ours", "ours, all", *["ours, no graph"] * ON_GPU, "plain", "encoded once")
    names += ("encoded once, bf16 scores", "torch.compile, encoded once")

    preset: str
    resolution: tuple[int, int]
    batch: int
    garments: int

    def __str__(self):
        size = "×".join(map(str, self.resolution))
        return f"{self.preset} {size} {PRECISION}, batch {self.batch}, {self.garments} garments"

    def architecture(self):
        return UDiT, UDiTConfig.preset(self.preset)

    def pipeline(self, model, contender, memory_format):
        pipeline = TryOnPipeline(
            model, self.resolution, precision=precision_for(contender), cuda_graphs=contender in ("ours", "ours, all")
        )
        oracles = {"dtype": torch.float64} if model.garment_kinds.dtype == torch.float64 else {}
        compiled_for(contender, pipeline.model.to(**oracles, memory_format=memory_format))
        return pipeline

    def run(self, model, contender, passes, memory_format):
        pipeline = self.pipeline(model, contender, memory_format)
        images, conditions = outfit_batches(self.garments, self.resolution, self.batch, 1, 0, DEVICE)[0]
        torch.manual_seed(0)
        inputs = 0.7 * (images + torch.randn_like(images)), images.new_full((self.batch,), 0.5)

        def sampling(function):
            return torch.no_grad()(pipeline.autocast()(function))

        def velocity():
            if is_ours(contender):
                return pipeline.velocity(conditions, SAMPLING.guidance)
            return plain_velocity(pipeline.model, conditions, SAMPLING.guidance, encode_once=contender != "plain")

        def picture():
            if is_ours(contender):
                return pipeline(conditions, sampling=SAMPLING)
            return sample_images(velocity(), [0] * self.batch, self.resolution, DEVICE, SAMPLING)

        step = sampling(functools.partial(sampling(velocity)(), *inputs))
        *_, v = (step() for _ in range(3 if ON_GPU else 1))  # plain launches, the capture, and a replay
        facts = {"backends": pipeline.backends(self.batch), "samples": self.batch}
        return Trial(sampling(picture) if passes == PICTURE else step, {"v": v}, facts)


LARGE = "paper" if ON_GPU else "small"
HEADLINE, SMALL = (LARGE, (1024, 512), 1, 2), ("tiny", (64, 32), 4, 2)
OTHERS = [(LARGE, (1024, 512), 1, 3), (LARGE, (1024, 512), 1, 1), (LARGE, (384, 288), 3, 2), ("base", (512, 256), 1, 2)]
CASES = [SamplingCase(*each) for each in (HEADLINE, SMALL, *OTHERS)]


def is_quick(case, contender, passes):
    if "compile" in contender or case not in CASES[:2]:
        return False
    return ON_GPU or passes == (STEP if case == CASES[0] else PICTURE)


test_sampling = suite(CASES, (STEP, PICTURE), is_quick)
