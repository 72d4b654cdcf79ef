"""Turns running out of memory into a list of what to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import Recipe, Stage


@contextmanager
def advising_on_memory(recipe: Recipe, stage: Stage, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ValueError(
            f"out of memory on {ranks.device} at {stage.height}x{stage.width}. "
            f"Try, in this order: {'; '.join(_remedies(recipe, stage, ranks))}. "
            "Or let --memory with the device's size, such as --memory 24GB, choose"
        ) from error


def _remedies(recipe: Recipe, stage: Stage, ranks: Ranks) -> Iterator[str]:
    """Those that leave the result as it is come first."""
    micro_batch = min(recipe.micro_batch_in(stage), recipe.batch_size // ranks.count)
    if recipe.backend == "reference":
        yield "--backend auto"
    if micro_batch > 1:
        yield f"--micro-batch {micro_batch // 2}"
    for level in RECOMPUTE_LEVELS[RECOMPUTE_LEVELS.index(recipe.recompute) + 1 :]:
        yield f"--recompute {level}"
    if recipe.parallel != "fsdp":
        if ranks.per_node > 1:
            yield "--parallel fsdp"
        if recipe.ema == "device" and ranks.device.type != "cpu":
            yield "--ema host"
        if recipe.optimizer == "adam":
            yield "--optimizer adam8bit"
    if recipe.quantize == "none":
        yield "--quantize saved"
    if recipe.parallel != "fsdp" and recipe.optimizer != "adam8bit-bf16":
        yield "--optimizer adam8bit-bf16"
    yield "a smaller --preset or --resolution"
