"""The memory that a real forward and backward pass takes, read from the device's allocator."""

import os
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

from mmvto_fast.ops.torch_internals import raw_events

_MARK = "mmvto_fast: forward done"


class PassMemory(NamedTuple):
    """Bytes beyond those in use before the pass. Run one pass first, so that the gradients are among those."""

    saved: int  # held between the forward and the backward pass
    peak: int

    def facts(self) -> dict[str, int]:
        return {"peak_bytes": self.peak, "saved_bytes": self.saved}


def measure_pass(forward: Callable[[], Tensor], device: torch.device) -> PassMemory:
    """Run `forward().backward()`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        loss = forward()
        saved = torch.cuda.memory_allocated(device) - before
        loss.backward()
        return PassMemory(saved, torch.cuda.max_memory_allocated(device) - before)

    # The CPU allocator keeps no totals, but it tells the profiler of every block.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=False) as profiler:
        loss = forward()
        with record_function(_MARK):
            pass
        loss.backward()
    events = sorted(raw_events(profiler), key=lambda event: event.start_ns())
    live = list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))
    return PassMemory(live[[event.name() for event in events].index(_MARK)], max(live))
