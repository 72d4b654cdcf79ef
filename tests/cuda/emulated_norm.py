"""Sends the native norm's calls to the CUDA sources on the emulator, in place of the CPU kernel."""

import re
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from mmvto_fast.ops.norm import native
from mmvto_fast.ops.norm.api import NORM
from tests.cuda.emulated import Emulated
from tests.cuda.emulator.build import CSRC, EMULATOR

FUNCTIONS = ("norm_forward_cuda", "norm_backward_cuda", "norm_workspace_bytes")
BACKEND = "cpu"  # the native backend that accepts the host tensors of these tests
THREE_LAUNCHES = ["reduce", "finalize", "apply"]


class EmulatedNorm(Emulated):
    SOURCES = (
        EMULATOR.parent / "norm_server.cpp",
        CSRC / "cuda/device.cu",
        CSRC / "norm/cuda_tiling.cpp",
        CSRC / "norm/cuda_forward.cu",
        CSRC / "norm/cuda_backward.cu",
    )

    def __init__(self, monkeypatch, clients=None):
        super().__init__(monkeypatch, clients)

        def on_gpu(launcher, *arguments):
            launcher(*tree_map_only(torch.Tensor, self.placed, arguments))

        monkeypatch.setattr(native, "C", SimpleNamespace(**self.served(FUNCTIONS)))
        monkeypatch.setattr(native, "_workspace_bytes", native._workspace_bytes.__wrapped__)
        launchers = {name: partial(on_gpu, getattr(native.CUDA, name)) for name in ("forward", "backward")}
        monkeypatch.setitem(NORM.backends, BACKEND, SimpleNamespace(refusal=native.CPU.refusal, add=None, **launchers))

    @property
    def widths(self):
        """The elements in one access, of each launch that sweeps the map."""
        return [int(width) for launch in self.launches for width in re.findall(r"Li(\d+)E", launch.kernel)]
