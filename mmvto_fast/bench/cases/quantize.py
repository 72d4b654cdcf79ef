"""The way of a saved map to 8 bits and back, and the INT8 convs."""

import math
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.cases.conv import ConvCase
from mmvto_fast.bench.check import BOTH
from mmvto_fast.ops.conv.api import Convolution
from mmvto_fast.ops.conv.settings import Conv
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


def _on_grid(values: Tensor) -> Tensor:
    """Integers, of which each row and each column along the last two axes reach both −127 and 127."""
    places = (32 * values).round().clamp(-127, 127)
    (rows, columns), period = (
        (torch.arange(size, device=values.device) for size in values.shape[-2:]),
        min(values.shape[-2:]),
    )
    diagonal = (rows[:, None] + columns) % period
    return places.masked_fill(diagonal == 0, 127).masked_fill(diagonal == 1, -127)


class Int8ConvCase(ConvCase):
    """The operands of all three passes lie on their grids, so INT8 must give the exact conv."""

    op = "INT8 conv"
    family = QUANTIZE

    def backend(self, requested: str, device: torch.device) -> str:
        return QUANTIZE.select(requested, self.like(device))

    def stored(self, name: str, values: Tensor) -> Tensor:
        if name == "conv_weight":
            values = _on_grid(values.movedim((0, 1), (-2, -1))).movedim((-2, -1), (0, 1)) / 2**11
        elif name == "x":
            values = self._map_on_grid(values)
        return values.contiguous(memory_format=torch.channels_last if values.dim() == 4 else torch.contiguous_format)

    def formula(self, *inputs: Tensor) -> Tensor:
        return self._with_gradient_on_grid(super().formula(*inputs))

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        conv = Conv(self.form, self.dtype, self.backend(backend, inputs[0].device), int8=True)
        return self._with_gradient_on_grid(Convolution.apply(*inputs, *[None] * (4 - len(inputs)), conv)[0])

    def _map_on_grid(self, values: Tensor) -> Tensor:
        return _on_grid(values.flatten(2)).view(values.shape) / 2**5

    def _with_gradient_on_grid(self, y: Tensor) -> Tensor:
        y.register_hook(self._map_on_grid)
        return y.clone()
