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


class Int8:
    """The launchers of `int8_reference`."""

    weight_codes = staticmethod(triton_launcher("conv.rounding", "weight_codes"))
    forward = staticmethod(triton_launcher("conv.maps", "int8_forward"))
    input_gradient = staticmethod(triton_launcher("conv.maps", "int8_input_gradient"))
    weight_gradient = staticmethod(triton_launcher("conv.weight_gradient", "int8_weight_gradient"))
