"""The `cpu` and `cuda` backends. Both take one description of a call, spelled out in `csrc/norm/arguments.h`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import cpu_refusal, cuda_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, addresses, per_channel
from mmvto_fast.ops.torch_internals import current_stream_handle

_Problem = tuple[Any, ...]  # the shape comes first


@dataclass(frozen=True)
class Native:
    refusal: Callable[[Tensor], str | None]
    run_forward: Callable[[_Problem, Tensor], None]
    run_backward: Callable[[_Problem, Tensor], None]
    add: Callable[..., None] | None

    def forward(
        self,
        x: Tensor,
        channels_last: bool,
        groups: int,
        parameters: Sequence[Tensor | None],
        silu: bool,
        eps: float,
        moments: Tensor | None,
        y: Tensor | None,
        coefficients: Tensor,
    ) -> None:
        maps = addresses(x, moments, y, coefficients)
        self.run_forward((_shape(x, channels_last, groups), per_channel(parameters), silu, eps, maps), x)

    def backward(
        self,
        x: Tensor,
        channels_last: bool,
        groups: int,
        parameters: Sequence[Tensor | None],
        silu: bool,
        coefficients: Tensor,
        grad_y: Tensor,
        grad_residual: Tensor | None,
        sums: Tensor | None,
        grad_x: Tensor | None,
        y: Tensor | None,
        grads: Sequence[Tensor | None],
    ) -> None:
        maps = addresses(x, coefficients, grad_y, grad_residual, sums, grad_x, y)
        problem = _shape(x, channels_last, groups), per_channel(parameters), silu, maps, per_channel(grads)
        self.run_backward(problem, x)


def _shape(x: Tensor, channels_last: bool, groups: int) -> tuple[int, ...]:
    samples, channels = x.shape[:2]
    return samples, channels, x.numel() // (samples * channels), groups, channels_last, DTYPE_CODES[x.dtype]


def _add_on_cpu(
    x: Tensor, channels_last: bool, other: Tensor, bias: Tensor | None, total: Tensor, moments: Tensor
) -> None:
    problem = _shape(x, channels_last, 1), *per_channel([bias]), addresses(x, other, total, moments)
    C.norm_add_cpu(problem, torch.get_num_threads())


@functools.lru_cache(maxsize=1024)
def _workspace_bytes(shape: tuple[int, ...], device: int) -> int:
    return C.norm_workspace_bytes(shape, device)


def _enqueue(launch: Callable[[_Problem, int, int, int], None], problem: _Problem, x: Tensor) -> None:
    """Launch on the current stream of x's device. That stream owns the workspace, so it may be freed at once."""
    device = x.get_device()
    workspace = x.new_empty(_workspace_bytes(problem[0], device), dtype=torch.uint8)
    launch(problem, workspace.data_ptr(), device, current_stream_handle(device))


CPU = Native(
    cpu_refusal,
    lambda problem, _: C.norm_forward_cpu(problem, torch.get_num_threads()),
    lambda problem, _: C.norm_backward_cpu(problem, torch.get_num_threads()),
    _add_on_cpu,
)
CUDA = Native(
    cuda_refusal,
    lambda problem, x: _enqueue(C.norm_forward_cuda, problem, x),
    lambda problem, x: _enqueue(C.norm_backward_cuda, problem, x),
    add=None,
)
