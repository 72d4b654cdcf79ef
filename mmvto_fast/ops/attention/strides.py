"""What the kernels can read in place, and the strides of what they return."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mmvto_fast.ops.tensors import VECTOR_BYTES


def empty_as(x: Tensor) -> Tensor:
    """A dense tensor with the axes in x's order, so that a transposed view gets a result that transposes back."""
    result = torch.empty_like(x)
    return result if result.stride(-1) == 1 else x.new_empty(x.shape)


def empty_results(q: Tensor) -> tuple[Tensor, Tensor]:
    batch, queries, heads = q.shape[:3]
    return empty_as(q), q.new_empty((batch, heads, queries), dtype=torch.float32)


def empty_gradients(inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Of those that are given of q, k, v, k_cond and v_cond, which come first."""
    return [empty_as(x) for x in inputs[:5] if x is not None]


def with_strides_of(result: Tensor, x: Tensor) -> Tensor:
    """`result` with the dtype and strides of `empty_as(x)`. Copies only if it has others."""
    if result.dtype == x.dtype and result.is_contiguous() and x.is_contiguous():
        return result
    target = empty_as(x)
    axes = zip(x.shape, result.stride(), target.stride(), strict=True)
    if result.dtype == x.dtype and all(size == 1 or have == want for size, have, want in axes):
        return result
    return target.copy_(result)


def swapped(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """[B, L, H, D] to [B, H, L, D], and back."""
    return tuple([x.transpose(1, 2) for x in tensors])


def vector_aligned(x: Tensor) -> Tensor:
    """x, or a copy if a head's values are not consecutive or a GPU could not read them 16 bytes at a time."""
    whole_vectors = x.is_contiguous() or (
        x.stride(-1) == 1 and math.gcd(*x.stride()[:-1]) * x.element_size() % VECTOR_BYTES == 0
    )
    return x if whole_vectors and x.data_ptr() % VECTOR_BYTES == 0 else x.clone(memory_format=torch.contiguous_format)
