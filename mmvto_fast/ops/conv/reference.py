"""The conv family in plain PyTorch. In fp64 these are the oracles."""

import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.norm.reference import film_group_norm_formula


def conv_formula(
    form: str, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    if form == "linear":
        y = F.linear(x, weight, bias)
    elif form == "up":
        y = F.conv_transpose2d(x, weight, bias, stride=2)
    else:
        y = F.conv2d(x, weight, bias, stride=2 if form == "down" else 1, padding=1 if form == "3x3" else 0)
    return y if residual is None else y + residual


def norm_conv_formula(
    x: Tensor,
    num_groups: int,
    conv_weight: Tensor,
    conv_bias: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    activated = film_group_norm_formula(x, num_groups, weight, bias, scale, shift, eps=eps)
    return conv_formula("3x3" if conv_weight.shape[2] == 3 else "1x1", activated, conv_weight, conv_bias, residual)
