"""The `cpu` backend: passes addresses and sizes to `csrc/tokens`, as its `arguments.h` spells out."""

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import cpu_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, addresses, per_channel

refusal = cpu_refusal


def gelu(x: Tensor, grad_y: Tensor | None, y: Tensor | None, grad_x: Tensor | None) -> None:
    C.gelu_cpu(x.numel(), DTYPE_CODES[x.dtype], addresses(x, grad_y, y, grad_x), torch.get_num_threads())


def adaln_forward(
    x: Tensor, branch: Tensor | None, modulation: list[Tensor | None], eps: float, stream: Tensor | None, y: Tensor
) -> None:
    problem = *x.shape, y.shape[2], DTYPE_CODES[x.dtype], eps, per_channel(modulation), *addresses(branch, y)
    C.adaln_forward_cpu(problem, addresses(x, stream), torch.get_num_threads())


def adaln_backward(
    stream: Tensor,
    branch: Tensor | None,
    modulation: list[Tensor | None],
    eps: float,
    grad_y: Tensor,
    grad_stream: Tensor | None,
    grad_x: Tensor,
    grad_branch: Tensor | None,
    y: Tensor | None,
) -> Tensor:
    grad_modulation = stream.new_empty((stream.shape[0], 3, stream.shape[2]), dtype=torch.float32)
    dtype = DTYPE_CODES[stream.dtype]
    problem = *stream.shape, grad_y.shape[2], dtype, eps, per_channel(modulation), *addresses(branch, y)
    at = addresses(stream, grad_y, grad_stream, grad_x, grad_branch, grad_modulation)
    C.adaln_backward_cpu(problem, at, torch.get_num_threads())
    return grad_modulation


def head_norm_forward(x: Tensor, log_gain: Tensor | None, eps: float, out: Tensor, rstds: Tensor) -> None:
    C.head_norm_forward_cpu(_head_norm(out, rstds, log_gain), _heads(x), eps, torch.get_num_threads())


def head_norm_backward(
    out: Tensor, rstds: Tensor, log_gain: Tensor | None, grad_out: Tensor, grad_x: Tensor, dots: Tensor | None
) -> None:
    problem = _head_norm(out, rstds, log_gain)
    C.head_norm_backward_cpu(problem, _heads(grad_out), _heads(grad_x), addresses(dots)[0], torch.get_num_threads())


def _head_norm(out: Tensor, rstds: Tensor, log_gain: Tensor | None) -> tuple[object, ...]:
    return *out.shape, DTYPE_CODES[out.dtype], *per_channel([log_gain]), _heads(out), rstds.data_ptr()


def _heads(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *x.stride()[:3]
