"""The way of a saved map to 8 bits and back."""

import math
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.check import BOTH
from mmvto_fast.ops.quantize.api import QUANTIZE, RUN, from_eight_bits, to_eight_bits


class _RoundTrip(torch.autograd.Function):
    """Going forward it rounds to 8 bits and back, and going backward it does nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: str) -> Tensor:
        return from_eight_bits(*to_eight_bits(x, backend), x.dtype, backend)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
        return grad_y, None


class RoundTripCase(OpCase):
    """A channels-last map whose values lie on their runs' grids, and so must come back as they were."""

    op = "8-bit round trip"
    family = QUANTIZE
    passes = (BOTH,)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": self.shape}

    def stored(self, name: str, values: Tensor) -> Tensor:
        places = (32 * values).round().clamp(-128, 127).flatten(2)
        places[..., ::RUN], places[..., 1::RUN] = -128, 127
        steps = 2.0 ** -(torch.arange(self.shape[1], device=values.device) % 4 + 4)
        return (places * steps[:, None]).view(self.shape).contiguous(memory_format=torch.channels_last)

    def contenders(self, device: torch.device) -> list[str]:
        return ["ours", *(f"ours, {name}" for name in self.family.names)]

    def formula(self, *inputs: Tensor) -> Tensor:
        return inputs[0].clone()

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        return _RoundTrip.apply(inputs[0], QUANTIZE.select(backend, inputs[0]))

    def work(self, passes: str) -> dict[str, float]:
        return {"least_bytes": 2 * math.prod(self.shape) * (self.dtype.itemsize + 1)}
