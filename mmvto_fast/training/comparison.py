"""The same training steps on the reference and on the fused model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.timing import seconds_per_call
from mmvto_fast.data import Procedural, collate
from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.conditions import GARMENT_KINDS, Conditions
from mmvto_fast.model.config import PRESETS, UDiTConfig
from mmvto_fast.model.precision import autocast
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training.optimizer import make_optimizer
from mmvto_fast.training.plan import Setup, plan_step
from mmvto_fast.training.step import accumulate_gradients, update_if_finite

LEARNING_RATE = 1e-5
MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}

Batch = tuple[Tensor, Conditions]


class Contender:
    """A model with randomised weights and its optimiser. The same seed gives the same weights and the same noise."""

    def __init__(
        self,
        config: UDiTConfig,
        device: torch.device,
        precision: str,
        backend: str,
        recompute: str,
        memory_format: str = "contiguous",
        seed: int = 0,
    ) -> None:
        torch.manual_seed(seed)
        with device:
            self.model = UDiT(config, backend, recompute)
        randomize(self.model, seed)
        self.model.to(memory_format=MEMORY_FORMATS[memory_format])
        self.device, self.precision = device, precision
        self.optimizer = make_optimizer(self.model.parameters(), "adam", LEARNING_RATE)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.losses: list[Tensor] = []

    def step(self, batch: Batch) -> None:
        loss, norm = accumulate_gradients(self.model, [(1.0, partial(self.loss, batch))], self.precision)
        update_if_finite(self.optimizer, norm.item())
        self.losses.append(loss)

    def timed_step(self, batch: Batch) -> float:
        return seconds_per_call(partial(self.step, batch), self.device)

    def memory(self, batch: Batch) -> dict[str, int]:
        """Of the activations. Call it after a step, whose gradients it adds to."""
        saved, peak = measure_pass(autocast(self.precision, self.device)(partial(self.loss, batch)), self.device)
        return {"peak_bytes": peak, "saved_bytes": saved}

    def backends(self, batch: Batch) -> dict[str, str]:
        samples, _, height, width = batch[0].shape
        with autocast(self.precision, self.device):
            return self.model.backends((height, width), samples)

    def loss(self, batch: Batch) -> Tensor:
        return diffusion_loss(self.model, *batch, generator=self.generator)


def faster_memory_format(build: Callable[..., Contender], batch: Batch) -> str:
    """Which layout suits the reference here. Each gets a step to warm up and a step to be timed."""

    def seconds(name: str) -> float:
        contender = build(memory_format=name)
        contender.step(batch)
        return contender.timed_step(batch)

    return min(MEMORY_FORMATS, key=seconds)


def default_preset(device: torch.device, resolution: tuple[int, int], batch_size: int, precision: str) -> str:
    """`small` on a CPU; on a GPU, the largest whose reference fits in the free memory."""
    if device.type == "cpu":
        return "small"
    free = torch.cuda.mem_get_info(device)[0]
    for name, config in PRESETS.items():
        setup = Setup(config, resolution, batch_size, batch_size, backend="reference", precision=precision, ema="off")
        plan = plan_step(setup)
        if plan.needed + plan.memory["weights"] <= free:  # memory is measured with every gradient held
            return name
    raise ValueError(f"no preset's reference fits in the {free / 2**30:.1f} GiB that are free on {device}")


def outfit_batches(
    garments: int, resolution: tuple[int, int], batch_size: int, count: int, seed: int, device: torch.device
) -> list[Batch]:
    dataset = Procedural(resolution, seed=seed, kinds=GARMENT_KINDS[:garments])
    return [collate([dataset[step * batch_size + i] for i in range(batch_size)]).to(device) for step in range(count)]


@dataclass(frozen=True)
class _Trial:
    facts: dict[str, Any]
    losses: Tensor
    first_gradients: list[Tensor]  # on the CPU


def _trial(contender: Contender, batches: Sequence[Batch]) -> _Trial:
    """The first step warms up and gives the gradients; of the others, the fastest has the least noise in it."""
    contender.step(batches[0])
    gradients = [p.grad.to("cpu", copy=True) for p in contender.model.parameters() if p.grad is not None]
    seconds = min(contender.timed_step(batch) for batch in batches[1:])
    facts = {"seconds": seconds, **contender.memory(batches[0]), "backends": contender.backends(batches[0])}
    return _Trial(facts, torch.stack(contender.losses), gradients)


def compare(
    build: Callable[..., Contender], fused: dict[str, str], outfits: dict[int, list[Batch]]
) -> Iterator[dict[str, Any]]:
    """For each garment count, a row for the reference and a row for the model that `build(**fused)` makes.

    `loss_gap` is the largest relative difference over the steps, and `gradient_gap` is ‖fused − reference‖ /
    ‖reference‖ over all parameters at the first step.
    """
    build_reference = partial(build, backend="reference", recompute="none")
    memory_format = faster_memory_format(build_reference, next(iter(outfits.values()))[0])
    for garments, batches in outfits.items():
        reference = _trial(build_reference(memory_format=memory_format), batches)
        yield {"garments": garments, "model": "reference", "memory_format": memory_format, **reference.facts}
        ours = _trial(build(**fused), batches)
        pairs = zip(ours.first_gradients, reference.first_gradients, strict=True)
        squares = torch.stack([torch.stack([(got - want).square().sum(), want.square().sum()]) for got, want in pairs])
        difference, size = squares.sum(0).sqrt().tolist()
        yield {
            "garments": garments,
            "model": "fused",
            "recompute": fused["recompute"],
            **ours.facts,
            "speed_up": reference.facts["seconds"] / ours.facts["seconds"],
            "loss_gap": (ours.losses / reference.losses - 1).abs().max().item(),
            "gradient_gap": difference / size,
        }
