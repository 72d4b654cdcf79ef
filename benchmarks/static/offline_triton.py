"""Compiles Triton launchers for a card that is not there: launches are recorded instead of run."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

# The most shared memory that one block may ask for, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY_LIMITS = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


class AbsentCard:
    """The part of Triton's driver interface that a launch touches."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.utils = SimpleNamespace(
            # Triton's own check is waived, so that the report can say by how much a kernel is over the limit.
            get_device_properties=lambda device: {"max_shared_mem": 2**30},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self) -> int:
        return self.arch  # Triton keeps one cache of compiled kernels for each device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *_: None


def compile_launches(launch: Callable[[], object], arch: int) -> list[Any]:
    """The distinct compiled kernels that `launch()`, given meta tensors, would start on `sm_<arch>`."""
    kernels: dict[str, Any] = {}
    compiled_kernel = triton.compiler.CompiledKernel
    launch_metadata = compiled_kernel.launch_metadata
    compiled_kernel.launch_metadata = lambda kernel, *_: kernels.update({kernel.hash: kernel})
    triton.runtime.driver.set_active(AbsentCard(arch))
    try:
        launch()
    finally:
        compiled_kernel.launch_metadata = launch_metadata
    return list(kernels.values())
