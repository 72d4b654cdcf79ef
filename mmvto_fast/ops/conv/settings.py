"""What is fixed about one call of a conv or linear layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rounding(NamedTuple):
    """How the operands of one pass become INT8. `int8_reference` has the formulas."""

    input_peaks: Tensor
    output_peaks: Tensor
    grids: Any = None


class Conv(NamedTuple):
    """`form` is one of:

    3x3, 1x1   stride 1, padded to keep the size    weight [out, in, k, k]
    down       2×2 at stride 2                      weight [out, in, 2, 2]
    up         2×2 at stride 2, transposed          weight [in, out, 2, 2]
    linear     on [..., in] tokens                  weight [out, in]
    """

    form: str
    dtype: torch.dtype  # of the matmul's operands
    backend: str
    norm_backend: str = "reference"  # of the norms beside it
    keeps_operands: bool = False  # for the backward pass, which otherwise rebuilds the input and casts the weight again
    channels_last: bool = True  # the format that a library convolves in; our kernels know only this one
    quantizer: str | None = None  # the backend that keeps its inputs in 8 bits for the backward pass
    int8: bool = False  # whether it multiplies in INT8, in which case `backend` is one of the quantize family's
    rounded_weight: list[Tensor] | None = None  # of a frozen layer: its first INT8 call fills this list


def conv_flops(x: Tensor, y: Tensor, weight: Tensor, form: str) -> int:
    """Each weight meets each pixel of the smaller map."""
    return 2 * (x if form == "up" else y).numel() // weight.shape[0] * weight.numel()
