"""Guided sampling: one step, and whole pictures through the pipeline, with their set-up.

The peers run the reference model with both branches in one batch, its weights cast once and in its faster memory
format. "plain" runs all of it in every step, and "encoded once" only what depends on t.
"""

import functools
import itertools
from dataclasses import dataclass

import pytest
import torch

from benchmarks.modes import by_mode
from benchmarks.plain_guidance import plain_velocity
from mmvto_fast.bench.check import judge, relative_error, require_accuracy
from mmvto_fast.bench.timing import seconds_per_call
from mmvto_fast.bench.trials import PEER_ERROR_LIMIT
from mmvto_fast.diffusion.sampling import sample_images
from mmvto_fast.environment import default_device
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training.comparison import MEMORY_FORMATS, outfit_batches
from mmvto_fast.tryon import Sampling, TryOnPipeline

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
PRECISION = resolve_precision("auto", DEVICE)
SAMPLING = Sampling("dpm++")
STEP, PICTURE = "one guided step", f"a picture, {SAMPLING.step_count} steps"
PEERS = ["plain", "encoded once", "encoded once, bf16 scores", "torch.compile, encoded once"]
CONTENDERS = ["ours", *["ours, no graph"] * ON_GPU, *PEERS]


@dataclass(frozen=True)
class Case:
    preset: str
    resolution: tuple[int, int]
    batch: int
    garments: int

    def __str__(self):
        size = "×".join(map(str, self.resolution))
        return f"{self.preset} {size} {PRECISION}, batch {self.batch}, {self.garments} garments"


LARGE = "paper" if ON_GPU else "small"
HEADLINE, SMALL = Case(LARGE, (1024, 512), 1, 2), Case("tiny", (64, 32), 4, 2)
CASES = [HEADLINE, SMALL, Case(LARGE, (1024, 512), 1, 3), Case(LARGE, (1024, 512), 1, 1), Case(LARGE, (384, 288), 3, 2)]


def model_for(case, backend):
    torch.manual_seed(0)
    with DEVICE:
        model = UDiT(PRESETS[case.preset], backend)
    randomize(model)
    return model


def pipeline_for(case, contender, memory_format="channels-last"):
    model = model_for(case, "auto" if contender.startswith("ours") else "reference")
    pipeline = TryOnPipeline(model, case.resolution, cuda_graphs=contender == "ours")
    pipeline.model.to(memory_format=MEMORY_FORMATS[memory_format])
    if "compile" in contender:
        pipeline.model.compile(dynamic=False)
    return pipeline


def velocity_for(pipeline, contender, conditions):
    if contender.startswith("ours"):
        return pipeline.velocity(conditions, SAMPLING.guidance)
    return plain_velocity(pipeline.model, conditions, SAMPLING.guidance, encode_once=contender != "plain")


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def baseline(case):
    """The inputs, the reference's faster memory format, its v in its more accurate one, and the truth."""
    images, conditions = outfit_batches(case.garments, case.resolution, case.batch, 1, 0, DEVICE)[0]
    inputs = 0.7 * (images + torch.randn_like(images)), images.new_full((case.batch,), 0.5)
    truth = plain_velocity(model_for(case, "reference").double(), conditions, SAMPLING.guidance)(*inputs)
    results, seconds = {}, {}
    for name in MEMORY_FORMATS:
        pipeline = pipeline_for(case, "encoded once", name)
        with pipeline.autocast():
            step = functools.partial(velocity_for(pipeline, "encoded once", conditions), *inputs)
            results[name], seconds[name] = step(), seconds_per_call(step, DEVICE)
    return conditions, inputs, min(seconds, key=seconds.get), results["contiguous"], truth


def is_quick(case, contender, passes):
    if "compile" in contender or case not in (HEADLINE, SMALL):
        return False
    return ON_GPU or passes == (STEP if case == HEADLINE else PICTURE)


TRIALS = itertools.product(CASES, CONTENDERS, (STEP, PICTURE))


@pytest.mark.parametrize(("case", "contender", "passes"), by_mode(TRIALS, is_quick))
@torch.no_grad()
def test_sampling(measure, use_bf16_scores, case, contender, passes):
    conditions, inputs, faster_format, plain, truth = baseline(case)
    if contender.endswith("bf16 scores"):
        use_bf16_scores()
    is_ours = contender.startswith("ours")
    memory_format = "channels-last" if is_ours else faster_format
    pipeline = pipeline_for(case, contender, memory_format)

    def picture():
        if is_ours:
            return pipeline(conditions, sampling=SAMPLING)
        velocity = velocity_for(pipeline, contender, conditions)
        return sample_images(velocity, [0] * case.batch, case.resolution, DEVICE, SAMPLING)

    with pipeline.autocast():
        step = functools.partial(velocity_for(pipeline, contender, conditions), *inputs)
        for _ in range(3 if ON_GPU else 1):  # plain launches, the capture, and a replay
            v = step()
        if is_ours:
            dtype = torch.bfloat16 if PRECISION == "bf16" else torch.float32
            require_accuracy([judge("v", v, plain, truth, dtype, ordinary=False)])
        else:
            assert relative_error(v, truth) <= PEER_ERROR_LIMIT
        facts = {"backends": pipeline.backends(case.batch), "memory_format": memory_format, "samples": case.batch}
        call = step if passes == STEP else picture
        measure(call, op="sampling", case=str(case), passes=passes, contender=contender, warm=True, **facts)
