"""Sends the native conv's calls to the Hopper sources on the emulator, in place of the CPU kernel."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from mmvto_fast.ops.conv import native, passes
from tests.cuda.emulated import Emulated, stream_of
from tests.cuda.emulator.build import CSRC, EMULATOR

FUNCTIONS = ("conv", "conv_weight_gradient")
BACKEND = "cpu"  # the native backend that accepts the host tensors of these tests


class EmulatedConv(Emulated):
    SOURCES = (
        EMULATOR.parent / "conv_server.cpp",
        CSRC / "cuda/device.cu",
        CSRC / "conv/cuda_maps.cu",
        CSRC / "conv/cuda_weight_gradient.cu",
    )

    def __init__(self, monkeypatch, clients=None):
        super().__init__(monkeypatch, clients)
        self.gpu, served, launchers = "small H100", self.served(FUNCTIONS), native.Cuda()

        def on_gpu(launcher, *arguments):
            launcher(*tree_map_only(torch.Tensor, self.placed, arguments))

        launchers.refusal = native.Cpu.refusal
        launchers.run = lambda kernel, problem, _: served[kernel](problem, self.device, stream_of(self.device))
        for name in ("forward", "input_gradient", "weight_gradient"):
            setattr(launchers, name, partial(on_gpu, getattr(launchers, name)))
        monkeypatch.setitem(passes.CONV.backends, BACKEND, passes._Own(launchers))
