"""The peak memory and the FLOPs of a training step, and the fastest settings that fit a card. Needs no GPU."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from mmvto_fast.bench.counting import PassCount, count_pass
from mmvto_fast.formats import check_count
from mmvto_fast.model.conditions import GARMENT_KINDS
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.model.udit import UDiT
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from mmvto_fast.training.graphed import garment_multiple
from mmvto_fast.training.optimizer import OPTIMIZERS, weight_dtype
from mmvto_fast.training.parallel import PARALLEL_MODES, shard_units
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import MAX_BATCH, Recipe, check_setting, default_micro_batch
from mmvto_fast.training.settings import model_config

GIB = 2**30
# What counting cannot see: the CUDA context, cuDNN's and cuBLAS's workspaces, and gaps between the allocator's blocks.
# An allowance, not yet measured on a GPU.
_FIXED_ROOM, _ROOM_PER_ACTIVATION_BYTE = GIB, 0.1
# The graphs share one pool, which keeps the blocks of every bucket's sizes, and each has its own copy of a batch.
_POOL_PER_ACTIVATION_BYTE = 0.25
# The image, the agnostic image and three garments in fp32, before and after condition dropout.
_BATCH_BYTES_PER_PIXEL = 2 * 5 * 3 * 4
# torchao keeps one fp32 scale for each block of values, and leaves small or ragged tensors as the weights are.
_QUANTIZED_BLOCK, _LEAST_QUANTIZED = 256, 4096
# Under FSDP2 one unit's weights and gradients are whole at a time, each with a copy in a collective's buffer, and the
# next unit's weights are on their way.
_GATHERED_COPIES = 5
_MOST_COUNTED_SAMPLES = 16  # at the `max` level, counting takes time for each
_RECIPE_SETTINGS = "batch_size", "backend", "recompute", "quantize", "optimizer", "ema", "parallel", "cuda_graphs"


@dataclass(frozen=True)
class Setup:
    """What decides a step's memory. The names are the recipe's."""

    config: UDiTConfig
    resolution: tuple[int, int]
    batch_size: int = 1
    micro_batch: int = 1
    ranks: int = 1
    ranks_per_node: int = 8
    garments: int = len(GARMENT_KINDS)
    backend: str = "auto"
    recompute: str = "cheap"
    quantize: str = "none"
    precision: str = "bf16"
    optimizer: str = "adam"
    ema: str = "device"
    parallel: str = "ddp"
    cuda_graphs: bool = True
    device_type: str = "cuda"  # whose backends and autocast rules are counted

    def __post_init__(self) -> None:
        self.config.check_resolution(*self.resolution)
        for name in ("ranks", "ranks_per_node"):
            check_count(name, getattr(self, name), MAX_BATCH)
        for name in (*_RECIPE_SETTINGS, "micro_batch", "precision"):
            check_setting(name, getattr(self, name))
        if self.batch_size % self.ranks:
            raise ValueError(f"the batch size must be a multiple of the {self.ranks} ranks, got {self.batch_size}")

    @property
    def samples_per_rank(self) -> int:
        return self.batch_size // self.ranks

    @property
    def approximations(self) -> int:
        """bf16 weights count as more than the other two together."""
        return {"adam": 0, "adam8bit": 1, "adam8bit-bf16": 3}[self.optimizer] + (self.quantize != "none")

    @property
    def replays_graphs(self) -> bool:
        return self.cuda_graphs and self.device_type == "cuda" and (self.parallel == "ddp" or self.ranks == 1)

    def count(self, samples: int) -> PassCount:
        precision = "all bf16" if weight_dtype(self.optimizer) == torch.bfloat16 else self.precision
        settings = self.backend, self.recompute, precision, self.device_type, self.quantize
        return count_pass(self.config, self.resolution, (self.garments,) * samples, *settings)


@dataclass(frozen=True)
class Plan:
    memory: dict[str, int]  # bytes on one rank's device at the peak of a step, by what they hold
    room: int  # for workspaces
    saved: int  # of the activations, those held between a micro-batch's forward and backward pass
    flops: int  # of a whole step, over all ranks
    traffic: int  # bytes that its passes read and write outside convs, matmuls and attention

    @property
    def peak(self) -> int:
        return sum(self.memory.values())

    @property
    def needed(self) -> int:
        return self.peak + self.room


def plan_step(setup: Setup) -> Plan:
    """Of any step but the first, which has no optimiser state yet."""
    samples = min(setup.micro_batch, setup.samples_per_rank)
    counted = samples if samples <= _MOST_COUNTED_SAMPLES else 1
    return _plan(setup, setup.count(counted), counted, samples)


def _plan(setup: Setup, count: PassCount, counted_samples: int, samples: int) -> Plan:
    """A count scaled up to more samples is an upper bound: it also scales what does not grow."""
    scale = samples // counted_samples
    sizes, largest_unit = _parameter_sizes(setup.config)
    shards = min(setup.ranks, setup.ranks_per_node) if setup.parallel == "fsdp" else 1
    itemsize = weight_dtype(setup.optimizer).itemsize
    weights = itemsize * sum(sizes) // shards
    # Without graphs, accumulation or other ranks, the gradients appear only as the activations go.
    holds_gradients = setup.replays_graphs or setup.ranks > 1 or setup.samples_per_rank > samples
    memory = {
        "weights": weights,
        "gradients": weights if holds_gradients else count.peak_with_gradients - count.peak,
        "optimizer": 2 * weights
        if setup.optimizer == "adam"
        else 2 * sum(_quantized_bytes(n, itemsize) for n in sizes),
        "ema": 4 * sum(sizes) // shards if setup.ema == "device" else 0,
        "gathered": _GATHERED_COPIES * 4 * largest_unit if shards > 1 else 0,
        "batch": samples * math.prod(setup.resolution) * _BATCH_BYTES_PER_PIXEL,
        "activations": count.peak * scale,
    }
    if setup.replays_graphs:
        buckets = len(GARMENT_KINDS) * samples // garment_multiple(samples) + 1
        memory["graphs"] = buckets * memory["batch"] // 2 + int(_POOL_PER_ACTIVATION_BYTE * memory["activations"])
    room = _FIXED_ROOM + int(_ROOM_PER_ACTIVATION_BYTE * memory["activations"])
    work = (total * setup.batch_size // counted_samples for total in (count.flops, count.traffic.total()))
    return Plan(memory, room, count.saved * scale, *work)


def fit(setup: Setup, budget: int, fixed: Collection[str] = ()) -> Setup:
    """The fastest settings that need at most `budget` bytes, changing none that is named in `fixed`.

    Recomputation is paid for every sample, and sharding or an EMA on the host less often, so those are tried before a
    higher level. Without CUDA graphs the host sets the pace, which costs more than any level. 8-bit Adam and 8-bit
    activations change the result, so one of them comes after all else, then both, and bf16 weights last. A
    micro-batch too small to fill a card is worse than a higher level.
    """
    choices = {
        "cuda_graphs": (True, False) if setup.cuda_graphs and setup.device_type == "cuda" else (setup.cuda_graphs,),
        "recompute": RECOMPUTE_LEVELS,
        "parallel": PARALLEL_MODES if setup.ranks > 1 else PARALLEL_MODES[:1],
        "ema": ("off",) if setup.ema == "off" else ("device", "host"),
        "quantize": ("none", "saved"),  # "all" takes no less memory
        "optimizer": OPTIMIZERS if setup.precision == "bf16" else OPTIMIZERS[:-1],
    }
    values: list[Sequence[Any]] = [
        (getattr(setup, name),) if name in fixed else options for name, options in choices.items()
    ]
    candidates = [replace(setup, **dict(zip(choices, chosen, strict=True))) for chosen in itertools.product(*values)]
    candidates = [one for one in candidates if one.parallel == "ddp" or (one.optimizer == "adam" and one.ema != "host")]
    if not candidates:
        raise ValueError("fsdp divides the optimiser's state and the EMA itself: use --optimizer adam --ema device")
    filling = min(setup.samples_per_rank, default_micro_batch(setup.resolution))
    sizes = [min(setup.micro_batch, setup.samples_per_rank)] if "micro_batch" in fixed else [filling, 1]
    for approximations, size in itertools.product(sorted({one.approximations for one in candidates}), sizes):
        for candidate in candidates:
            if candidate.approximations == approximations and _needed(candidate, size) <= budget:
                return (
                    candidate
                    if "micro_batch" in fixed
                    else replace(candidate, micro_batch=_micro_batch(candidate, budget))
                )
    least = min(_needed(candidate, sizes[-1]) for candidate in candidates)
    raise ValueError(
        f"no settings fit in {budget / GIB:.1f} GiB: the leanest need {least / GIB:.1f} GiB; "
        "use more ranks, or a smaller preset or resolution"
    )


def fit_recipe(recipe: Recipe, ranks: Ranks, budget: int, fixed: Collection[str]) -> Recipe:
    """`fit` for the recipe's largest stage and three garments, then the micro-batch of each stage."""
    largest = max(recipe.stages, key=lambda stage: stage.height * stage.width)
    setup = Setup(
        model_config(recipe.preset, recipe.checkpoint),
        largest.resolution,
        micro_batch=recipe.micro_batch_in(largest),
        ranks=ranks.count,
        ranks_per_node=ranks.per_node,
        precision=resolve_precision(recipe.precision, ranks.device),
        device_type=ranks.device.type,
        **{name: getattr(recipe, name) for name in _RECIPE_SETTINGS},
    )
    if ranks.device.type == "cpu" and recipe.ema != "off":  # the host is the device, so moving the EMA frees nothing
        setup, fixed = replace(setup, ema="device"), {*fixed, "ema"}
    setup = fit(setup, budget, fixed)
    stages = recipe.stages
    if "micro_batch" not in fixed:
        stages = tuple(
            replace(stage, micro_batch=_micro_batch(replace(setup, resolution=stage.resolution), budget))
            for stage in stages
        )
    if weight_dtype(setup.optimizer) == torch.bfloat16:
        recipe = replace(recipe, precision="bf16")
    return replace(recipe, stages=stages, **{name: getattr(setup, name) for name in _RECIPE_SETTINGS})


def _needed(setup: Setup, samples: int) -> int:
    return _plan(setup, setup.count(1), 1, samples).needed


def _micro_batch(setup: Setup, budget: int) -> int:
    """The fewest passes a step that fit, made as even as they can be."""
    samples = setup.samples_per_rank
    sizes = dict.fromkeys(math.ceil(samples / passes) for passes in range(1, samples + 1))
    return next((size for size in sizes if _needed(setup, size) <= budget), 1)


@functools.cache
def _parameter_sizes(config: UDiTConfig) -> tuple[tuple[int, ...], int]:
    """Each parameter's element count, and the total of the largest unit that FSDP2 gathers."""
    with torch.device("meta"):
        model = UDiT(config)
    units = [sum(parameter.numel() for parameter in unit.parameters()) for unit in shard_units(model)]
    return tuple(parameter.numel() for parameter in model.parameters()), max(units)


def _quantized_bytes(size: int, itemsize: int) -> int:
    quantized = size >= _LEAST_QUANTIZED and size % _QUANTIZED_BLOCK == 0
    return size + 4 * size // _QUANTIZED_BLOCK if quantized else itemsize * size
