"""The state that training changes: the weights, the optimiser and the moving average."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmvto_fast.model import storage
from mmvto_fast.model.conditions import GARMENT_KINDS, LAYOUT_ANSWER_COUNTS
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import autocast
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training import draws
from mmvto_fast.training.ema import MovingAverage
from mmvto_fast.training.graphed import GraphedPasses
from mmvto_fast.training.loader import Loaded
from mmvto_fast.training.optimizer import make_optimizer, optimizer_tensors, set_learning_rate, weight_dtype
from mmvto_fast.training.parallel import compile_blocks, distribute, stand_in_batch, whole
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import Recipe
from mmvto_fast.training.step import MicroBatch, accumulate_gradients, micro_batch_loss, update_if
from mmvto_fast.training.watching import say

# The targets are of the order of 1, and so is an untrained model's loss. Above this, the weights are ruined.
MAX_LOSS = 1e4


def is_sound(loss: Tensor, gradient_norm: Tensor) -> Tensor:
    return (loss <= MAX_LOSS) & gradient_norm.isfinite()


def replays_graphs(recipe: Recipe, ranks: Ranks) -> bool:
    """FSDP2 frees and gathers the weights in every pass, which a graph cannot follow."""
    is_sharded = recipe.parallel == "fsdp" and ranks.store is not None
    return recipe.cuda_graphs and ranks.device.type == "cuda" and not (is_sharded or recipe.compile)


class Gradients(NamedTuple):
    """What one rank knows after a step's backward passes. The tensors are on the device."""

    loss: Tensor
    norm: Tensor
    seen: Tensor  # 1 for each garment kind, then each question's answers, that the model was given
    faults: list[str]  # of the samples that were replaced
    failure: str | None  # why the loader gave no batch, in which case the gradients mean nothing
    garments: int  # that the model was given
    data_wait_seconds: float


def as_trained_on(seen: Tensor) -> TrainedOn:
    kinds, *answers = (
        part.nonzero()[:, 0].tolist() for part in seen.split([len(GARMENT_KINDS), *LAYOUT_ANSWER_COUNTS])
    )
    return TrainedOn(frozenset(GARMENT_KINDS[kind] for kind in kinds), tuple(map(frozenset, answers)))


class Learner:
    """`initial_weights` is a model's folder. Without one, the weights are drawn from the seed, alike on all ranks."""

    def __init__(self, config: UDiTConfig, recipe: Recipe, ranks: Ranks, initial_weights: str | None) -> None:
        self._recipe, self._ranks = recipe, ranks
        torch.manual_seed(draws.hashed(recipe.seed, "weights"))
        self.udit = UDiT(config, recipe.backend, recipe.recompute, recipe.quantize)
        if initial_weights is not None:
            self.udit.load_state_dict(storage.read_weights(initial_weights, self.udit.state_dict(), "cpu"))
        self.udit.to(weight_dtype(recipe.optimizer))
        self._graphed = None
        if replays_graphs(recipe, ranks):
            self.model: nn.Module = self.udit.to(ranks.device)
            self._graphed = GraphedPasses(self.udit, recipe.loss, recipe.precision, say, ranks.count)
        else:
            self.model = distribute(self.udit, recipe.parallel, ranks, recipe.precision)
        if recipe.compile:
            compile_blocks(self.udit)
        self._parameters = dict(self.udit.named_parameters())
        self._optimizer = make_optimizer(self._parameters.values(), recipe.optimizer, recipe.learning_rate)
        self._average = None
        if recipe.ema != "off":
            self._average = MovingAverage(self._parameters, recipe.ema_decay, on_host=recipe.ema == "host")
        self._latest: tuple[range, Loaded] | None = None
        self._seen_offsets = torch.tensor([len(GARMENT_KINDS), *LAYOUT_ANSWER_COUNTS[:-1]]).cumsum(0).to(ranks.device)

    def gradients(self, step: int, micro_batches: list[range], loaded: Iterator[Loaded]) -> Gradients:
        recipe, device = self._recipe, self._ranks.device
        faults: list[str] = []
        failures: list[str] = []
        seen = torch.zeros(len(GARMENT_KINDS) + sum(LAYOUT_ANSWER_COUNTS), device=device)
        garments, waited = 0, 0.0

        def fetch(positions: range) -> MicroBatch:
            nonlocal garments, waited
            start = time.perf_counter()
            batch, new_faults = item = next(loaded)
            waited += time.perf_counter() - start
            if batch is None:  # a pass on noise, by which this rank still takes part in the collectives
                failures.extend(new_faults)
                images, conditions = stand_in_batch(self.udit.config, device)
                return MicroBatch(images, conditions, images.new_zeros(1), images)
            faults.extend(new_faults)
            self._latest = positions, item
            images, conditions = batch.to(device)
            layout = draws.hidden_answers(recipe.seed, step, positions, conditions.layout, recipe.layout_dropout)
            conditions = conditions._replace(layout=layout)
            conditions = draws.dropped(recipe.seed, step, positions, conditions, recipe.condition_dropout)
            seen.index_fill_(0, conditions.present.any(0).nonzero()[:, 0].to(device, non_blocking=True), 1)
            seen.index_fill_(0, (conditions.layout + self._seen_offsets).flatten(), 1)
            garments += int(conditions.present.sum())
            t = draws.times(recipe.seed, step, positions, recipe.batch_size, recipe.time_shift)
            noise = draws.noise(recipe.seed, step, positions, images)
            return MicroBatch(images, conditions, t.to(device, non_blocking=True), noise)

        def loss(positions: range) -> Tensor:
            return micro_batch_loss(self.model, recipe.loss, fetch(positions))

        samples = sum(map(len, micro_batches))
        shares = [(len(positions) / samples, positions) for positions in micro_batches]
        if self._graphed:
            total, norm = self._graphed.accumulate([(share, partial(fetch, at)) for share, at in shares], recipe.clip)
        else:
            losses = [(share, partial(loss, at)) for share, at in shares]
            total, norm = accumulate_gradients(self.model, losses, recipe.precision, recipe.clip)
        return Gradients(total, norm, seen, faults, failures[0] if failures else None, garments, waited)

    def launching_plainly(self) -> contextlib.AbstractContextManager[Any]:
        return self._graphed.paused() if self._graphed else contextlib.nullcontext()

    def passes_trial(self, step: int) -> bool:
        """Whether the latest micro-batch, with the noise of `step`, is sound on every rank. No weight changes."""
        assert self._latest is not None
        positions, item = self._latest
        trial = self.gradients(step, [positions], iter([item]))
        return bool(is_sound(*self._ranks.gather(torch.stack([trial.loss, trial.norm])).mean(0)))

    def update(self, step: int, is_sound: Tensor) -> None:
        set_learning_rate(self._optimizer, self._recipe.learning_rate_at(step))
        if weight_dtype(self._recipe.optimizer) != torch.float32:  # every rank, and a resumed run, must round alike
            torch.manual_seed(draws.hashed(self._recipe.seed, "rounding", step))
        update_if(self._optimizer, is_sound)

    def update_average(self, step: int) -> None:
        if self._average:
            self._average.update(step)

    def tensors(self) -> dict[str, Tensor]:
        """All of the state by name, to save or to load into."""
        parts = {
            "model": {name: parameter.detach() for name, parameter in self._parameters.items()},
            "optimizer": optimizer_tensors(self._optimizer, self._parameters),
            "ema": self._average.tensors if self._average else {},
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def exported_weights(self) -> dict[str, Tensor]:
        """The average if there is one, whole and on the leader's host. Every rank calls it; the others get nothing."""
        weights = {}
        for name, tensor in (self._average.tensors if self._average else self._parameters).items():
            gathered = whole(tensor.detach())
            if self._ranks.is_leader:
                weights[name] = gathered.to("cpu", torch.float32)
        return weights

    def backends(self, resolution: tuple[int, int], micro_batch: int) -> dict[str, str]:
        with autocast(self._recipe.precision, self._ranks.device):
            return self.udit.backends(resolution, micro_batch)
