"""The same training steps on the reference and on the fused model."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.rows import Row, contests, stamped
from mmvto_fast.bench.timing import seconds_per_call, summary
from mmvto_fast.data import Procedural, collate
from mmvto_fast.diffusion.schedule import stratified_times
from mmvto_fast.environment import free_bytes
from mmvto_fast.model.conditions import GARMENT_KINDS, Conditions
from mmvto_fast.model.precision import autocast
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training.graphed import GraphedPasses
from mmvto_fast.training.optimizer import make_optimizer
from mmvto_fast.training.plan import Setup, plan_step
from mmvto_fast.training.step import MicroBatch, accumulate_gradients, micro_batch_loss, update_if

MEMORY_FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
_LEARNING_RATE = 1e-5
_MOST_BATCHES = 4

Batch = tuple[Tensor, Conditions]


class TrainingStep:
    """Each call trains the model on the next batch, with clipping and Adam. The same seed gives the same noise.

    On a GPU the fused model's passes are CUDA graphs, as in the trainer, from the second call on.
    """

    def __init__(
        self, model: UDiT, batches: Sequence[Batch], precision: str, seed: int = 0, cuda_graphs: bool = True
    ) -> None:
        self.model, self.precision, self.device = model, precision, batches[0][0].device
        self.optimizer = make_optimizer(model.parameters(), "adam", _LEARNING_RATE)
        self.losses: list[Tensor] = []
        self._batches, self._generator = itertools.cycle(batches), torch.Generator(self.device).manual_seed(seed)
        samples, _, height, width = batches[0][0].shape
        with autocast(precision, self.device):
            self.backends = model.backends((height, width), samples)
        self.graphed = None
        if cuda_graphs and self.device.type == "cuda" and model.execution.is_fused:
            self.graphed = GraphedPasses(model, "epsilon", precision, warnings.warn)

    def __call__(self) -> None:
        if self.graphed:
            loss, norm = self.graphed.accumulate([(1.0, self._next_batch)], clip=1.0)
        else:
            loss, norm = accumulate_gradients(self.model, [(1.0, self.loss)], self.precision)
        update_if(self.optimizer, norm.isfinite())
        self.losses.append(loss)

    def _next_batch(self) -> MicroBatch:
        images, conditions = next(self._batches)
        t = stratified_times(len(images), self.device, self._generator)
        return MicroBatch(
            images, conditions, t, torch.randn(images.shape, device=self.device, generator=self._generator)
        )

    def loss(self) -> Tensor:
        with autocast(self.precision, self.device):
            return micro_batch_loss(self.model, "epsilon", self._next_batch())


def outfit_batches(
    garments: int, resolution: tuple[int, int], batch_size: int, count: int, seed: int, device: torch.device
) -> list[Batch]:
    dataset = Procedural(resolution, seed=seed, kinds=GARMENT_KINDS[:garments])
    return [collate([dataset[step * batch_size + i] for i in range(batch_size)]).to(device) for step in range(count)]


def fits(setup: Setup, device: torch.device) -> bool:
    """Whether the reference's step fits in the free memory, beside the other model's weights, gradients and Adam."""
    plan = plan_step(replace(setup, backend="reference", recompute="none", ema="off", cuda_graphs=False))
    needed = plan.needed if device.type == "cuda" else plan.peak
    return needed + 5 * plan.memory["weights"] + _MOST_BATCHES * plan.memory["batch"] <= free_bytes(device)


def compare(setup: Setup, steps: int, seed: int, device: torch.device, name: str) -> list[Row]:
    """For two garments and for three, a row for the reference and one for the fused model, which step in turn.

    `loss_gap` is the largest relative difference over the steps, and `gradient_gap` is ‖fused − reference‖ /
    ‖reference‖ over all parameters at the first step, which also warms up.
    """

    def started(garments: int, backend: str, recompute: str, memory_format: str) -> TrainingStep:
        torch.manual_seed(seed)
        with device:
            model = UDiT(setup.config, backend, recompute, setup.quantize)
        randomize(model, seed)
        model.to(memory_format=MEMORY_FORMATS[memory_format])
        step = TrainingStep(model, batches[garments], setup.precision, seed)
        step()
        return step

    def rows(garments: int) -> Iterator[Row]:
        reference = started(garments, "reference", "none", faster_format)
        fused = started(garments, setup.backend, setup.recompute, "contiguous")
        gaps = {"gradient_gap": _gradient_gap(fused.model, reference.model)}
        rounds = [{step: seconds_per_call(step, device) for step in (reference, fused)} for _ in range(steps)]
        gaps["loss_gap"] = (torch.stack(fused.losses) / torch.stack(reference.losses) - 1).abs().max().item()
        names = {"op": "compare", "case": f"{name}, {garments} garments", "passes": "one step", "garments": garments}
        for step, own in (
            (reference, {"contender": "eager", "model": "reference", "memory_format": faster_format}),
            (
                fused,
                {
                    "contender": "ours" if setup.quantize == "none" else f"ours, {setup.quantize}",
                    "model": "fused",
                    "recompute": setup.recompute,
                    "quantize": setup.quantize,
                    **gaps,
                },
            ),
        ):
            measured = summary([times[step] for times in rounds]) | measure_pass(step.loss, device).facts()
            yield stamped(names | own | measured | {"backends": step.backends}, device)

    count = min(steps + 1, _MOST_BATCHES)
    batches = {n: outfit_batches(n, setup.resolution, setup.batch_size, count, seed, device) for n in (2, 3)}
    faster_format = min(
        MEMORY_FORMATS, key=lambda name: seconds_per_call(started(2, "reference", "none", name), device)
    )
    compared = []
    for contest in contests([*rows(2), *rows(3)]).values():
        reference, fused = contest.values()
        compared += [reference, fused | {"speed_up": reference["seconds"] / fused["seconds"]}]
    return compared


def _gradient_gap(model: UDiT, reference: UDiT) -> float:
    grads = ([p.grad for p in each.parameters() if p.grad is not None] for each in (model, reference))
    norms = torch.stack([torch.stack([(got - want).norm(), want.norm()]) for got, want in zip(*grads, strict=True)])
    difference, size = norms.norm(dim=0).tolist()
    return difference / size
