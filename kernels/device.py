"""How a launcher starts a kernel, and what it needs to know of the GPU that its tensors are on."""

import contextlib
import functools
from typing import Any

import torch
import triton
from torch import Tensor

_H100_MULTIPROCESSORS = 132


def run_kernel(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """The grid is 1-D, because y and z stop at 65,535. Triton 3.10 fuses multiply-adds only if asked."""
    kernel[(programs,)](*arguments, **options, enable_fp_fusion=True)


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device's current stream, whichever device the arguments are on."""
    is_elsewhere = tensor.is_cuda and tensor.device.index != torch.cuda.current_device()
    return torch.cuda.device(tensor.device) if is_elsewhere else contextlib.nullcontext()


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
