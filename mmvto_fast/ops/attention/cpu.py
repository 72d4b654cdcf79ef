"""The `cpu` backend: passes addresses and strides to the dense flash kernel of `csrc/attention`."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.attention.dense import DenseKernel, from_heads_first
from mmvto_fast.ops.attention.strides import empty_as, swapped
from mmvto_fast.ops.dispatch import cpu_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES

refusal = cpu_refusal


def choose_kernel(q: Tensor, k: Tensor, v: Tensor) -> DenseKernel:
    return KERNEL


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    shape, threads, parts, workspace = _partition(q, k, backward=False)
    out, lse = empty_as(q), q.new_empty((shape[0], shape[3], shape[1]), dtype=torch.float32)
    problem = shape, scale, _views(q, k, v, out), lse.data_ptr(), parts
    C.attention_forward_cpu(problem, threads, workspace.data_ptr())
    return out, lse


def _backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    grad_out, out, q, k, v = swapped((grad_out, out, q, k, v))
    shape, threads, parts, workspace = _partition(q, k, backward=True)
    shares = empty_as(q) if parts == 1 else lse.new_empty((parts * q.shape[0], *q.shape[1:]))
    grad_k, grad_v = empty_as(k), empty_as(v)
    problem = shape, scale, _views(q, k, v, out), lse.data_ptr(), parts
    C.attention_backward_cpu(problem, _views(grad_out, shares, grad_k, grad_v), threads, workspace.data_ptr())
    return swapped((shares if parts == 1 else shares.unflatten(0, (parts, -1)).sum(0), grad_k, grad_v))


def _partition(q: Tensor, k: Tensor, backward: bool) -> tuple[tuple[int, ...], int, int, Tensor]:
    """The shape, the threads, the parts that a head is cut into, and the workspace, for [B, H, L, D] tensors."""
    samples, heads, queries, head_size = q.shape
    shape = samples, queries, k.shape[2], heads, head_size
    threads, parts, floats = C.attention_partition_cpu(shape, DTYPE_CODES[q.dtype], backward, torch.get_num_threads())
    # PyTorch aligns it to a cache line, as the kernel needs.
    return shape, threads, parts, q.new_empty(floats, dtype=torch.float32)


def _views(*tensors: Tensor) -> list[tuple[Any, ...]]:
    return [(x.data_ptr(), DTYPE_CODES[x.dtype], x.stride()) for x in tensors]


KERNEL = from_heads_first(_forward, _backward)
