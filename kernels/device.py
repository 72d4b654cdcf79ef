"""What a launcher needs to know of the GPU that its tensors are on."""

import contextlib
import functools

import torch
import triton
from torch import Tensor

_H100_MULTIPROCESSORS = 132


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device's current stream, whichever device the arguments are on."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def architecture(device: torch.device) -> int:
    """The compute capability to choose tiles for, such as 90. Meta tensors mean compiling for the driver's target."""
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return 10 * major + minor
    return triton.runtime.driver.active.get_current_target().arch if device.type == "meta" else 90


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    # The interpreter runs programs one by one; two are enough to exercise every split and merge.
    return _H100_MULTIPROCESSORS if device.type == "meta" else 2
