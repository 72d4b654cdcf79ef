"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from mmvto_fast.environment import default_device

PATIENCE = timedelta(minutes=30)  # for the slowest rank, which may be compiling or writing to a busy file system


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1
    per_node: int = 1
    store: Any = None  # the rendezvous store, whose class torch's annotations do not export
    group: dist.ProcessGroup | None = None  # in place of the default one

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's vector, as the rows of a table on the host. Waits for the device."""
        return self.pooled(values).cpu()

    def pooled(self, values: Tensor) -> Tensor:
        """The same table, left on the device."""
        table = values.new_zeros(self.count, len(values))
        table[self.index] = values
        if self.count > 1:
            dist.all_reduce(table, group=self.group)  # a tree, where an all-gather of a few bytes would go round a ring
        return table

    def on_leader[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone. Every rank gets its result or raises its error, so none is left waiting."""
        if self.count == 1:
            return action()
        outcomes = [_attempt(action) if self.is_leader else None]
        dist.broadcast_object_list(outcomes, group=self.group)
        return _results(outcomes)[0]

    def on_each[Result](self, action: Callable[[], Result]) -> list[Result]:
        """Run `action` on every rank. Every rank gets all the results, or raises the first error."""
        if self.count == 1:
            return [action()]
        outcomes: list[object] = [None] * self.count
        dist.all_gather_object(outcomes, _attempt(action), group=self.group)
        return _results(outcomes)


def _attempt(action: Callable[[], object]) -> object:
    try:
        return action()
    except (ValueError, OSError) as error:
        return error


def _results(outcomes: list[Any]) -> list[Any]:
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


@contextmanager
def join_ranks() -> Iterator[Ranks]:
    """Join the process group that `torchrun`'s environment describes, if it started this process."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        yield Ranks(default_device())
        return
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    if torch.cuda.is_available():
        if per_node > torch.cuda.device_count():
            raise ValueError(f"--nproc-per-node is {per_node}, and this node has {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store, index, count = next(rendezvous("env://", timeout=PATIENCE))
    device = default_device()
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, timeout=PATIENCE, world_size=count, rank=index, store=store, device_id=device_id)
    yield Ranks(device, index, count, per_node, store)
    # Not after an error: NCCL would wait for collectives that this rank never joins, and torchrun for this rank.
    dist.destroy_process_group()
