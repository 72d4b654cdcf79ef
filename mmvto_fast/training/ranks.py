"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mmvto_fast.environment import default_device

Result = TypeVar("Result")

PATIENCE = timedelta(minutes=30)  # for the slowest rank, which may be compiling or writing to a busy file system


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1
    per_node: int = 1

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def gather(self, values: Tensor) -> Tensor:
        """Every rank's vector, as the rows of a table on the host. Waits for the device."""
        table = values.new_zeros(self.count, len(values))
        table[self.index] = values
        if self.count > 1:
            dist.all_reduce(table)  # a tree, where an all-gather of a few bytes would go round a ring
        return table.cpu()

    def on_leader(self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone. Every rank gets its result or raises its error, so none is left waiting."""
        if self.count == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_leader:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]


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
        dist.init_process_group("nccl", timeout=PATIENCE, device_id=default_device())
    else:
        dist.init_process_group("gloo", timeout=PATIENCE)
    yield Ranks(default_device(), dist.get_rank(), dist.get_world_size(), per_node)
    # Not after an error: NCCL would wait for collectives that this rank never joins, and torchrun for this rank.
    dist.destroy_process_group()
