"""Calls a program built on `server.h` with the arguments that mmvto_fast._C would get."""

import ctypes
import os
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    multiprocessors: int
    most_grid_blocks: int = 2**31 - 1
    most_block_threads: int = 1024
    has_clusters: bool = False
    code_architecture: int = 80
    multiprocessor_shared_bytes: int = 164 * 1024


# A GPU's device number is its place here. Few multiprocessors give a small map many iterations, and several waves.
GPUS = {
    "no clusters": Gpu(2),
    "clusters": Gpu(4, has_clusters=True, code_architecture=90),
    "short grids": Gpu(4, most_grid_blocks=5, has_clusters=True, code_architecture=90),
    "small blocks": Gpu(2, most_block_threads=64),
    "A100": Gpu(108),
    "H100": Gpu(132, has_clusters=True, code_architecture=90),
    "H100 on sm_80 PTX": Gpu(132, has_clusters=True),
    "RTX 4090": Gpu(128, multiprocessor_shared_bytes=100 * 1024),
    "small H100": Gpu(2, has_clusters=True, code_architecture=90, multiprocessor_shared_bytes=228 * 1024),
    "little shared memory": Gpu(2, multiprocessor_shared_bytes=64 * 1024),
}
ORDERS = ("ascending", "descending", "shuffled")
_HUGE_BYTES, _TAIL_BYTES = 24 * 2**20, 2**20  # of a huge tensor only the tail is sent


class Launch(NamedTuple):
    kernel: str  # mangled
    blocks: int
    cluster_blocks: int
    device: int
    stream: int
    mmas: int  # this and the next two count whole warps' instructions
    shared_accesses: int
    bank_conflicts: int


class Address(int):
    """A tensor's address, which knows how many bytes lie behind it."""

    def __new__(cls, tensor: torch.Tensor) -> "Address":
        self = super().__new__(cls, torch.Tensor.data_ptr(tensor))
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.bytes = (last + 1) * tensor.element_size() if tensor.numel() else 0
        self.sent = self.bytes if self.bytes < _HUGE_BYTES else _TAIL_BYTES
        self.tail = self + self.bytes - self.sent
        return self


class Reply(NamedTuple):
    result: int
    error: str
    current_device: int
    launches: list[Launch]
    buffers: list[tuple[Address, bytes]]

    def write_back(self) -> None:
        for address, data in self.buffers:
            ctypes.memmove(address.tail, data, len(data))


class SanitizerError(Exception):
    pass


def _flatten(value: object) -> Iterator[object]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _flatten(part)
    else:
        yield value


def _encode(value: object) -> bytes:
    if isinstance(value, Address) and not value.bytes:
        return _encode(0)
    if isinstance(value, Address):
        return struct.pack("3q", value.bytes, value.sent, value % 16) + ctypes.string_at(value.tail, value.sent)
    return struct.pack("d" if isinstance(value, float) else "q", value)


class Client:
    def __init__(self, program: Path) -> None:
        self.program = program
        self._start()

    def _start(self) -> None:
        self._report = tempfile.TemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([self.program], stdin=pipe, stdout=pipe, stderr=self._report, env=environment)
        self._send([len(GPUS), *GPUS.values()])

    def close(self) -> None:
        self._process.communicate()
        self._report.close()

    def call(self, function: int, arguments: tuple[object, ...], order: str, edge_blocks: int) -> Reply:
        """Runs only `edge_blocks` at each end of a grid, unless that is negative."""
        if self._process.poll() is not None:  # a sanitizer's report ended it, which must fail one test only
            self.close()
            self._start()
        self._send([ORDERS.index(order), edge_blocks, function, arguments])
        output = self._process.stdout
        if not (header := output.readline().decode()):
            status = self._process.wait()
            self._report.seek(0)
            raise SanitizerError(f"the emulator ended with status {status}:\n{self._report.read()}")
        result, device, count, error = header.split(" ", 3)
        lines = [output.readline().decode().split() for _ in range(int(count))]
        launches = [Launch(kernel, *map(int, numbers)) for kernel, *numbers in lines]
        buffers = [(value, output.read(value.sent)) for value in _flatten(arguments) if isinstance(value, Address)]
        return Reply(int(result), error.strip(), int(device), launches, buffers)

    def _send(self, values: list[object]) -> None:
        self._process.stdin.write(b"".join(map(_encode, _flatten(values))))
        self._process.stdin.flush()
