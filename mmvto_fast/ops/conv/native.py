"""The `cpu` and `cuda` backends. Both take one description of a call, spelled out in `csrc/conv/arguments.h`."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.conv import triton
from mmvto_fast.ops.conv.settings import Rounding
from mmvto_fast.ops.dispatch import architecture_name, cpu_refusal, cuda_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, VECTOR_BYTES, addresses
from mmvto_fast.ops.torch_internals import TRACING_TENSORS, current_stream_handle


class Native(abc.ABC):
    applies_norm = True

    @abc.abstractmethod
    def run(self, kernel: str, problem: tuple[Any, ...], device: torch.device) -> None: ...

    def readable(self, x: Any) -> Any:
        """A map or weight, or the copy of it that the kernels can read."""
        return x

    def forward(
        self,
        form: str,
        dtype: torch.dtype,
        x: Tensor,
        coefficients: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        y: Tensor,
        moments: Tensor | None,
    ) -> None:
        x, residual, weight = map(self.readable, (x, residual, _dense(weight)))
        maps, bias = (
            (_map(x, coefficients), _map(y), _map(residual), _map(), _map()),
            None if bias is None else bias.float(),
        )
        problem = DTYPE_CODES[dtype], form == "up", _weight(weight), maps, *addresses(bias, moments)
        self.run("conv", problem, x.device)

    def input_gradient(
        self,
        form: str,
        dtype: torch.dtype,
        grad_y: Tensor,
        weight: Tensor,
        x: Tensor | None,
        coefficients: Tensor | None,
        grad: Tensor,
        sums: Tensor | None,
        activated: Tensor | None,
    ) -> None:
        grad_y, x, weight = map(self.readable, (grad_y, x, _dense(weight)))
        maps = _map(grad_y), _map(grad), _map(), _map(x, coefficients), _map(activated)
        problem = DTYPE_CODES[dtype], form != "up", _weight(weight), maps, *addresses(None, sums)
        self.run("conv", problem, grad.device)

    def weight_gradient(
        self,
        form: str,
        dtype: torch.dtype,
        grad_y: Tensor,
        x: Tensor,
        coefficients: Tensor | None,
        grad_weight: Tensor,
        adds: bool,
    ) -> None:
        grad_y, x = self.readable(grad_y), self.readable(x)
        # `up` is the transpose of `down`, so its maps change places.
        maps = (_map(grad_y), _map(x)) if form == "up" else (_map(x, coefficients), _map(grad_y))
        self.run("conv_weight_gradient", (DTYPE_CODES[dtype], _weight(grad_weight), *maps, adds), x.device)


class Cpu(Native):
    rebuilds_input = False
    refusal = staticmethod(cpu_refusal)

    def __init__(self, rounding: Rounding | None = None) -> None:
        grids = 0 if rounding is None or rounding.grids is None else rounding.grids.shape[1]
        self.rounding = *addresses(*rounding or (None,) * 3), grids

    def prepare(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The kernels round a weight as they pack it."""
        return weight

    def run(self, kernel: str, problem: tuple[Any, ...], device: torch.device) -> None:
        getattr(C, f"{kernel}_cpu")(problem, self.rounding, torch.get_num_threads(), _allocator(device))


class CpuInt8:
    """The launchers of `int8_reference`. The kernels round each operand as they pack it."""

    def weight_codes(self, *_: Any) -> list[Tensor]:
        return []

    def forward(self, rounding: Rounding, _codes: Any, *operands: Any) -> None:
        Cpu(rounding).forward("", torch.int8, *operands)

    def input_gradient(self, rounding: Rounding, _codes: Any, *operands: Any) -> None:
        Cpu(rounding).input_gradient("", torch.int8, *operands, None)  # type: ignore[call-arg]

    def weight_gradient(self, rounding: Rounding, *operands: Any) -> None:
        Cpu(rounding).weight_gradient("", torch.int8, *operands)


class Cuda(Native):
    rebuilds_input = True  # its weight gradient has no bandwidth in shared memory to spare for the norm
    prepare = staticmethod(triton.prepare)

    def refusal(self, like: Tensor) -> str | None:
        if not like.is_cuda:
            return None if like.is_meta or type(like) in TRACING_TENSORS else cuda_refusal(like)
        if (arch := architecture_name(like.device)) != "sm_90":
            return f"its convs need an sm_90 GPU, got {arch}"
        return None if _HAS_HOPPER_KERNELS else "mmvto_fast was built without its CUDA kernels for sm_90"

    def readable(self, x: Any) -> Any:
        return x if x is None or x.data_ptr() % VECTOR_BYTES == 0 else x.clone()

    def run(self, kernel: str, problem: tuple[Any, ...], device: torch.device) -> None:
        getattr(C, f"{kernel}_cuda")(problem, device.index, current_stream_handle(device.index), _allocator(device))


_HAS_HOPPER_KERNELS = hasattr(C, "conv_cuda")


def _allocator(device: torch.device) -> Callable[[int], int]:
    """Its workspace lasts as long as it does. On a GPU the current stream owns that, so it may go at once."""
    workspace = []

    def allocate(floats: int) -> int:
        workspace.append(torch.empty(floats, dtype=torch.float32, device=device))  # on a cache line
        return workspace[-1].data_ptr()

    return allocate


def _map(x: Tensor | None = None, coefficients: Tensor | None = None) -> tuple[Any, ...]:
    if x is None:
        return 0, 0, (0, 0, 0, 0), 0
    return x.data_ptr(), DTYPE_CODES[x.dtype], x.shape, 0 if coefficients is None else coefficients.data_ptr()


def _dense(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous(memory_format=torch.channels_last) else weight.contiguous()


def _weight(weight: Tensor) -> tuple[Any, ...]:
    return weight.data_ptr(), DTYPE_CODES[weight.dtype], weight.shape, not weight.is_contiguous()
