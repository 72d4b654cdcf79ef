"""The DiT's memory-bound ops, each with all that the model fuses into it."""

import math
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.check import BACKWARD, BOTH, FORWARD
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.tokens.api import TOKENS, AdaLNLinear, GeluLinear, SplitHeads
from mmvto_fast.ops.tokens.reference import EPS, adaln_formula, split_heads_formula


class _TokenCase(OpCase):
    family = TOKENS
    least_passes: ClassVar[tuple[float, float]]  # over the first input, forward and backward

    def work(self, passes: str) -> dict[str, float]:
        forward, backward = self.least_passes
        least = {FORWARD: forward, BACKWARD: backward, BOTH: forward + backward}[passes]
        return {"least_bytes": math.prod(self.shape) * self.dtype.itemsize * least}


class AdaLNCase(_TokenCase):
    """Tokens of `shape` [B, L, W]."""

    op = "gated residual and adaLN"
    least_passes = 4, 6

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": self.shape, "branch": self.shape} | dict.fromkeys(("gate", "scale", "shift"), self.shape[::2])

    def formula(self, *inputs: Tensor) -> Any:
        x, branch, gate, scale, shift = inputs
        stream = x + gate[:, None] * branch
        return adaln_formula(stream, scale, shift), stream

    def fused(self, backend: str, *inputs: Tensor) -> Any:
        return AdaLNLinear.apply(*inputs, None, None, None, None, TOKENS.select(backend, inputs[0]), EPS)


class GeluCase(_TokenCase):
    """Tokens of `shape` [B, L, W]. The linear layer, which the op cannot do without, has only 8 outputs."""

    op = "GELU"
    least_passes = 3, 6

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": self.shape, "weight": (8, self.shape[2])}

    def formula(self, *inputs: Tensor) -> Tensor:
        return F.linear(F.gelu(inputs[0], approximate="tanh"), inputs[1])

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        return GeluLinear.apply(*inputs, None, Conv("linear", self.dtype, "library"), TOKENS.select(backend, inputs[0]))


class HeadNormCase(_TokenCase):
    """A projection of `shape` [B, L, 3, H, D], and six conditioning tokens."""

    op = "q/k norm"
    least_passes = 2, 8 / 3

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"packed": self.shape, "extra": (self.shape[0], 6, 2, *self.shape[3:]), "log_gain": self.shape[3:4]}

    def stored(self, name: str, values: Tensor) -> Tensor:
        """Gains near 1, so that no one head's error stands for all."""
        return values / 8 if name == "log_gain" else values

    def formula(self, *inputs: Tensor) -> Any:
        return split_heads_formula(inputs[0], inputs[1], inputs[2])

    def fused(self, backend: str, *inputs: Tensor) -> Any:
        return SplitHeads.apply(*inputs, TOKENS.select(backend, inputs[0]), EPS)
