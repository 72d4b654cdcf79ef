"""`film_group_norm` in plain PyTorch."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


def film_group_norm_formula(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    pre_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Literal["silu"] | None = "silu",
) -> Tensor:
    """It computes in x's dtype. In fp64 it is the oracle."""
    y = x if pre_bias is None else x + _per_pixel(pre_bias, x)
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)  # PyTorch's backward pass needs a weight beside a bias
    weight, bias = (None if affine is None else affine.to(x.dtype) for affine in (weight, bias))
    return film_silu_formula(torch.group_norm(y, num_groups, weight, bias, eps), scale, shift, activation)


def film_silu_formula(y: Tensor, scale: Tensor | None, shift: Tensor | None, activation: str | None = "silu") -> Tensor:
    if scale is not None:
        y = y * (1 + _per_pixel(scale, y))
    if shift is not None:
        y = y + _per_pixel(shift, y)
    return F.silu(y) if activation == "silu" else y


def _per_pixel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(values.numel() // x.shape[1], x.shape[1], *[1] * (x.dim() - 2))
