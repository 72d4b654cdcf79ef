"""The `triton` backend: the launchers of `kernels/conv`."""

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import triton_launcher, triton_refusal
from mmvto_fast.ops.tensors import map_format

applies_norm, rebuilds_input = False, True  # SiLU at each of nine taps would cost more than the matmul
refusal = triton_refusal
forward = triton_launcher("conv.maps", "forward")
input_gradient = triton_launcher("conv.maps", "input_gradient")
weight_gradient = triton_launcher("conv.weight_gradient", "weight_gradient")


def prepare(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=map_format(weight.dim() == 4))
