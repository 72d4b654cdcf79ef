"""A step's forward and backward passes as CUDA graphs, one for each *bucket* of micro-batches.

The host loads, draws and packs. What is left is a pure function of tensors on the device: forward, loss, backward and
accumulation. One sample has a bucket for each garment count. Several have their garments padded to a multiple of a
quarter of their number, and our attention kernel reads the outfits on the device.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmvto_fast import graphs
from mmvto_fast.diffusion.loss import LossSpace
from mmvto_fast.formats import shortened
from mmvto_fast.model import fused
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.precision import autocast, exact_convs
from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops.conv.passes import accumulating_in_place
from mmvto_fast.ops.torch_internals import norm_each
from mmvto_fast.training.step import MicroBatch, micro_batch_loss

_BUCKETS_PER_GARMENT = 4
_ALIGNMENT = 64  # elements, so that every gradient can be read in whole vectors
# Between a replay's and a plain pass's loss and gradient norms: relative, and as a share of the largest of them. The
# libraries' backward passes add in no fixed order.
_RELATIVE_GAP, _ABSOLUTE_GAP = 2e-2, 1e-4


def garment_multiple(samples: int) -> int:
    return max(1, samples // _BUCKETS_PER_GARMENT)


@dataclass
class _Bucket:
    inputs: tuple[MicroBatch, Tensor]  # and its share of the step
    replay: Callable[[], Tensor] | None = None


class GraphedPasses:
    """Keeps the model's gradients in one buffer, and sums that over the ranks once a step.

    A new bucket is launched plainly. At the start of the next step, when the gradients are free to use, it is captured
    and its replay is checked. If either fails, that is said once, and everything is launched plainly from then on.
    """

    def __init__(
        self, model: UDiT, space: LossSpace, precision: str, say: Callable[[str], None], ranks: int = 1
    ) -> None:
        self._model, self._space, self._precision, self._say, self._ranks = model, space, precision, say, ranks
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._device = self._parameters[0].device
        self._flat, self._gradients = _one_buffer(self._parameters)
        self._buckets: dict[Hashable, _Bucket] = {}
        self._resolution: tuple[int, ...] = ()
        self._has_failed = self._is_paused = False

    @property
    def graph_count(self) -> int:
        return sum(bucket.replay is not None for bucket in self._buckets.values())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The same kernels, launched plainly, for a profiler to see the modules."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def accumulate(
        self, batches: Sequence[tuple[float, Callable[[], MicroBatch]]], clip: float
    ) -> tuple[Tensor, Tensor]:
        """As `step.accumulate_gradients`, for each micro-batch's share and a function that fetches it."""
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        self._capture_new_buckets()
        self._flat.zero_()
        total = self._flat.new_zeros((), dtype=torch.float32)
        for share, fetch in batches:
            total += self._add_gradients(fetch(), total.new_full((), share / self._ranks))
        if self._ranks > 1:
            dist.all_reduce(self._flat)
        norm = torch.linalg.vector_norm(torch.stack(norm_each(self._flat.split(2**24))).float())
        self._flat.mul_((clip / (norm + 1e-6)).clamp(max=1))  # as `clip_grad_norm_`
        return total * self._ranks, norm

    def _add_gradients(self, batch: MicroBatch, share: Tensor) -> Tensor:
        if self._has_failed:
            return self._pass(batch, share)
        if batch.images.shape[2:] != self._resolution:  # a new stage, which has no use for the old pool
            self._buckets.clear()
            self._resolution, self._recorder = batch.images.shape[2:], graphs.Recorder(self._device)
        inputs = self._packed(batch), share
        key = graphs.signature(inputs, self._device)
        if bucket := self._buckets.get(key):
            graphs.refill(bucket.inputs, inputs)
        else:
            bucket = self._buckets[key] = _Bucket(graphs.own_copy(inputs))
        if bucket.replay is None or self._is_paused:
            return self._recorder.launch(functools.partial(self._pass, *bucket.inputs))
        return bucket.replay()

    def _packed(self, batch: MicroBatch) -> MicroBatch:
        conditions, samples = batch.conditions, len(batch.images)
        assert isinstance(conditions, Conditions)
        if not self._model.execution.is_fused:  # the reference does the same work for any outfit
            present = conditions.present.to(self._device, non_blocking=True)
            return batch._replace(conditions=conditions._replace(present=present))
        packed = conditions.packed(garment_multiple(samples))
        slots = packed.slots.gather(1, (packed.slots < 0).argsort(dim=1, stable=True))  # any kinds, one bucket
        with autocast(self._precision, self._device):
            if samples > 1 or fused.reads_slots_on_device(self._model, batch.images.shape[2:], samples):
                slots = slots.to(self._device, non_blocking=True)
        return batch._replace(conditions=packed._replace(slots=slots))

    def _pass(self, batch: MicroBatch, share: Tensor) -> Tensor:
        with exact_convs(self._precision), accumulating_in_place():
            with autocast(self._precision, self._device):
                loss = micro_batch_loss(self._model, self._space, batch) * share
            loss.backward()
        return loss.detach()

    def _capture_new_buckets(self) -> None:
        for bucket in [bucket for bucket in self._buckets.values() if bucket.replay is None]:
            if fault := self._capture(bucket):
                self._say(f"warning: launching without CUDA graphs from here on, which is slower: {fault}")
                self._has_failed = True
                self._buckets.clear()
                del self._recorder
                return

    def _capture(self, bucket: _Bucket) -> str | None:
        """Returns what went wrong, if anything did."""
        run = functools.partial(self._pass, *bucket.inputs)
        plain = self._outcome(functools.partial(self._recorder.launch, run))
        try:
            replay = self._recorder.capture(run)
        except (RuntimeError, ValueError) as error:
            return f"a capture failed: {shortened(str(error))}"
        largest = plain.nan_to_num(0, 0, 0).max().item()
        replayed = self._outcome(replay)
        if plain.isfinite().all() and not torch.allclose(replayed, plain, _RELATIVE_GAP, _ABSOLUTE_GAP * largest):
            return "a graph's gradients differ from those of plain launches"
        bucket.replay = replay if plain.isfinite().all() else None  # or it is checked again, on a later batch
        return None

    def _outcome(self, run: Callable[[], Tensor]) -> Tensor:
        self._flat.zero_()
        return torch.stack([run(), *norm_each(self._gradients)])


def _one_buffer(parameters: Sequence[nn.Parameter]) -> tuple[Tensor, list[Any]]:
    """And a view of it for each parameter, with that one's strides."""
    *starts, end = accumulate((-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters), initial=0)
    flat = parameters[0].new_zeros(end)
    return flat, [flat.as_strided(p.shape, p.stride(), start) for p, start in zip(parameters, starts, strict=True)]
