"""Sends the calls of attention's `cuda` backend to its sources on the emulator."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from mmvto_fast.ops.attention import cuda
from tests.cuda.emulated import Emulated
from tests.cuda.emulator.build import CSRC, EMULATOR

FUNCTIONS = ("attention_forward_cuda", "attention_backward_cuda", "attention_workspace_floats")
CONSTANTS = ("ATTENTION_HOST_SELECTION_ENTRIES", "ATTENTION_MOST_TOKEN_STRIDE")


class EmulatedAttention(Emulated):
    SOURCES = (
        EMULATOR.parent / "attention_server.cpp",
        CSRC / "cuda/device.cu",
        CSRC / "attention/cuda_tiling.cpp",
        CSRC / "attention/cuda_forward.cu",
        CSRC / "attention/cuda_backward.cu",
    )

    def __init__(self, monkeypatch, clients=None):
        super().__init__(monkeypatch, clients)
        self.selection_place = "cpu"

        def place(tensor):
            return self.placed(tensor, "gpu" if tensor.is_floating_point() else self.selection_place)

        def on_gpu(launcher, *arguments):
            results = launcher(*tree_map_only(torch.Tensor, place, arguments))
            return tree_map_only(torch.Tensor, lambda x: x.as_subclass(torch.Tensor), results)

        module = self.served(FUNCTIONS + CONSTANTS)
        module |= {name: module[name]() for name in CONSTANTS}
        monkeypatch.setattr(cuda, "C", SimpleNamespace(**module))
        monkeypatch.setattr(cuda, "cuda_refusal", lambda q: None)
        for name in ("forward", "backward"):
            monkeypatch.setattr(cuda, name, partial(on_gpu, getattr(cuda, name)))

    @staticmethod
    def is_in_place():
        return isinstance(cuda.C, SimpleNamespace)
