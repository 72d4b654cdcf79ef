"""Stands in for `mmvto_fast._C` and a GPU. Everything above `_C` is the package's own code."""

import contextlib
import re
from functools import partial

import torch

from tests.cuda.emulator.build import server
from tests.cuda.emulator.client import GPUS, Address, Client


def stream_of(device):
    return 2**40 + device


class Emulated:
    """Each call goes to every client, which maps to the order it runs blocks in. All must give the same bits."""

    SOURCES = ()

    def __init__(self, monkeypatch, clients=None):
        self.clients = clients or {server(self.SOURCES, "address"): "shuffled"}
        self.gpu = "clusters"
        self.edge_blocks = -1
        self.launches = []
        self.current_device = 0
        emulated = self

        class OnHost(torch.Tensor):
            def data_ptr(self):
                return Address(self)

        class OnGpu(OnHost):
            is_cpu = False

            def get_device(self):
                return emulated.device

            def new_empty(self, size, dtype=None):
                dtype = dtype or self.dtype
                fill = torch.nan if dtype.is_floating_point else 255  # NaN too, when read as floats
                return self.new_full(size if isinstance(size, tuple) else (size,), fill, dtype=dtype)

        self._places = {"cpu": OnHost, "gpu": OnGpu}
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream_of, raising=False)

    @property
    def device(self):
        return list(GPUS).index(self.gpu)

    @property
    def kernels(self):
        return [re.search(r"\d([a-z_]+)_kernel", launch.kernel).group(1) for launch in self.launches]

    def race(self, address_order, thread_order):
        """From now on, run every call under ASan and again under TSan."""
        self.clients = {server(self.SOURCES, "address"): address_order, server(self.SOURCES, "thread"): thread_order}

    def also_run(self, order):
        """From now on, run every call in a second process of the first client's program too. Close the result."""
        second = Client(next(iter(self.clients)).program)
        self.clients[second] = order
        return contextlib.closing(second)

    def placed(self, tensor, place="gpu"):
        """The same memory, in a tensor that claims to be there."""
        return tensor.detach().as_subclass(self._places[place])

    def served(self, names):
        """The server's functions, which are numbered in this order."""
        return {name: partial(self._call, number) for number, name in enumerate(names)}

    def _call(self, function, *arguments):
        reply, *others = (
            client.call(function, arguments, order, self.edge_blocks) for client, order in self.clients.items()
        )
        same = all(other == reply for other in others)
        assert same, "the result depends on the order of the blocks"
        self.launches += reply.launches
        self.current_device = reply.current_device
        if reply.error:
            raise RuntimeError(reply.error)
        reply.write_back()
        return reply.result
