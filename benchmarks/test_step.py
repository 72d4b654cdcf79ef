"""A whole training step at 1024×512: time against memory, for each recompute level and each way to run the reference.

The preset is `compare`'s: `small` on a CPU, and the largest whose reference fits on a GPU.
"""

import functools
import gc
import itertools

import pytest
import torch

from benchmarks.modes import by_mode
from mmvto_fast.bench.check import ERROR_LIMITS
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from mmvto_fast.training import comparison

RESOLUTION = (1024, 512)
ON_GPU = torch.cuda.is_available()
CONTENDERS = {
    **{f"ours, {level}": ("auto", level) for level in sorted(RECOMPUTE_LEVELS, key=lambda level: level != "cheap")},
    "eager": ("reference", "none"),
    "eager, bf16 scores": ("reference", "none"),
    "eager, checkpointed": ("reference", "block"),
    "torch.compile": ("reference", "none"),
    "torch.compile, checkpointed": ("reference", "block"),
}


@functools.cache
def setting(device):
    """The preset, a function that builds a contender, and the reference's faster memory format."""
    precision = resolve_precision("auto", device)
    preset = comparison.default_preset(device, RESOLUTION, 1, precision)
    build = functools.partial(comparison.Contender, PRESETS[preset], device, precision)
    reference = functools.partial(build, "reference", "none")
    return preset, build, comparison.faster_memory_format(reference, batch_of(1, 3, device))


def batch_of(samples, garments, device):
    return comparison.outfit_batches(garments, RESOLUTION, samples, 1, 0, device)[0]


@functools.cache
@torch.no_grad()
def oracle_loss(garments, device):
    """In fp64: on maps this large, PyTorch's own fp32 norm is further from the truth than ours may be."""
    contender = setting(device)[1]("reference", "none")
    contender.model.double()
    return contender.loss(batch_of(1, garments, device)).item()


def is_quick(name, garments):
    """A step takes seconds on a CPU, and compiling the model minutes."""
    return garments > 1 if ON_GPU else garments == 2 and name in ("ours, cheap", "eager", "torch.compile")


@pytest.mark.parametrize(("name", "garments"), by_mode(itertools.product(CONTENDERS, (3, 2, 1)), is_quick))
@pytest.mark.parametrize("largest_batch", [False, *[pytest.param(True, marks=pytest.mark.full)] * ON_GPU])
def test_training_step(measure, use_bf16_scores, device, name, garments, largest_batch):
    preset, build, memory_format = setting(device)
    want, batch = oracle_loss(garments, device), batch_of(1, garments, device)
    if name.endswith("bf16 scores"):
        use_bf16_scores()
    gc.collect()
    is_ours = name.startswith("ours")
    contender = build(*CONTENDERS[name], "contiguous" if is_ours else memory_format)
    if "compile" in name:
        contender.model.compile(dynamic=False)
    contender.step(batch)
    dtype = torch.bfloat16 if contender.precision == "bf16" else torch.float32
    assert contender.losses[0].item() == pytest.approx(want, rel=ERROR_LIMITS[dtype] if is_ours else 1e-2)

    memory = contender.memory(batch)
    if largest_batch:
        torch.cuda.empty_cache()
        batch = batch_of(
            max(1, int(0.85 * torch.cuda.mem_get_info(device)[0] / memory["peak_bytes"])), garments, device
        )
        contender.step(batch)
        memory = contender.memory(batch)
    samples = len(batch[0])
    size = "largest batch" if largest_batch else "batch 1"
    measure(
        functools.partial(contender.step, batch),
        op="training step",
        case=f"{preset} 1024×512 {contender.precision}, {size}, {garments} garments",
        passes="one sample's share",
        contender=name,
        rounds=7,
        warm=True,
        samples=samples,
        backends=contender.backends(batch),
        **memory,
    )
