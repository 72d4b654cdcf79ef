"""The convs, alone and after a norm. "eager" is the library at its best: nothing to cast, and channels-last."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.case import Case, OpCase, Trial, quantize_mode
from mmvto_fast.bench.cases.norm import NormCase
from mmvto_fast.bench.check import BACKWARD, BOTH, PASSES, Results
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.ops.conv.api import Convolution, norm_conv
from mmvto_fast.ops.conv.passes import CONV, quantized, select_conv, table_form
from mmvto_fast.ops.conv.reference import conv_formula, norm_conv_formula
from mmvto_fast.ops.conv.settings import Conv

GRADIENT_PASSES = {"input gradient": "x", "weight gradient": "conv_weight"}
_KERNELS = {"3x3": (3, 3), "1x1": (1, 1), "down": (2, 2), "up": (2, 2), "linear": ()}
_MATMULS = {BACKWARD: 2, BOTH: 3}  # any other pass is one


def _scaled(name: str, values: Tensor) -> Tensor:
    """A conv's weight keeps the variance of its input."""
    return values * values[0].numel() ** -0.5 if name == "conv_weight" else values


class _ByChannels(OpCase):
    """A conv's backend depends on its channels too."""

    @property
    def channels(self) -> Any:
        return self.shapes()["conv_weight"][:2]

    @property
    def table_form(self) -> str:
        return table_form(self.form, self.channels)

    def backend(self, requested: str, device: torch.device) -> str:
        return select_conv(requested, self.like(device), self.form, self.channels, self.dtype)


@dataclass(frozen=True)
class ConvCase(_ByChannels):
    """x of `shape` [N, C, H, W], or [B, L, C] for a linear layer, to as many channels. `kind` is the conv's form."""

    op = "conv"
    family = CONV
    passes = (*PASSES, *GRADIENT_PASSES)

    kind: str = "3x3"
    epilogue: bool = True  # a bias, and for a map a residual

    def __str__(self) -> str:
        return f"{self.kind} {super().__str__()}{', with an epilogue' * self.epilogue}"

    @property
    def form(self) -> str:
        return self.kind

    def shapes(self) -> dict[str, tuple[int, ...]]:
        channels = self.shape[-1 if self.form == "linear" else 1]
        shapes = {"x": self.shape, "conv_weight": (channels, channels, *_KERNELS[self.form])}
        if self.epilogue:
            shapes["conv_bias"] = (channels,)
        if self.epilogue and self.form != "linear":
            scale = {"down": 0.5, "up": 2}.get(self.form, 1)
            shapes["residual"] = (*self.shape[:2], *(int(scale * side) for side in self.shape[2:]))
        return shapes

    def stored(self, name: str, values: Tensor) -> Tensor:
        values = _scaled(name, values)
        return values.contiguous(memory_format=torch.channels_last) if values.dim() == 4 else values

    def formula(self, *inputs: Tensor) -> Tensor:
        return conv_formula(self.form, *inputs)

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        if (backend := self.backend(backend, inputs[0].device)) == "reference":
            return self.formula(*inputs)
        return Convolution.apply(*inputs, *[None] * (4 - len(inputs)), Conv(self.form, self.dtype, backend))[0]

    def work(self, passes: str) -> dict[str, float]:
        multiplies = math.prod(self.shape) * math.prod(self.shapes()["conv_weight"][1:])
        return {"flops": 2 * _MATMULS.get(passes, 1) * multiplies / (4 if self.form == "down" else 1)}

    def leaves(self, inputs: Results, passes: str) -> Results:
        return {name: x for name, x in inputs.items() if GRADIENT_PASSES.get(passes, name) == name}


@dataclass(frozen=True)
class NormConvCase(_ByChannels, NormCase):
    """The norm's case, then a conv with a bias and a residual. A peer runs in both memory formats."""

    op = "norm_conv"
    family = CONV

    out_channels: int | None = None
    kernel: int = 3
    quantize: str = "none"  # which its contender names

    def __post_init__(self) -> None:
        if len(self.shape) != 4 or self.kernel not in (1, 3) or not self.silu:
            raise ValueError("norm_conv takes a shape N×C×H×W and a kernel of 3 or 1, and always has its SiLU")
        super().__post_init__()

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.form} to {self.out_channels or self.shape[1]}"

    @property
    def form(self) -> str:
        return f"{self.kernel}x{self.kernel}"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        (samples, channels, *size), outputs = self.shape, self.out_channels or self.shape[1]
        conv = {"conv_weight": (outputs, channels, self.kernel, self.kernel), "conv_bias": (outputs,)}
        return {"x": self.shape, **conv, **super().shapes(), "residual": (samples, outputs, *size)}

    def stored(self, name: str, values: Tensor) -> Tensor:
        return super().stored(name, _scaled(name, values))

    def formula(self, *inputs: Any) -> Tensor:
        return norm_conv_formula(inputs[0], self.groups, *inputs[1:-1], residual=inputs[-1])

    def fused(self, backend: str, *inputs: Any) -> Tensor:
        return norm_conv(
            inputs[0], self.groups, *inputs[1:-1], residual=inputs[-1], quantize=self.quantize, backend=backend
        )

    def as_run_by(self, contender: str) -> Case:
        return replace(self, quantize=quantize_mode(contender))

    def backend(self, requested: str, device: torch.device) -> str:
        conv, weight = (
            Conv(self.form, self.dtype, super().backend(requested, device)),
            torch.empty(self.channels, device="meta"),
        )
        return (
            conv.backend
            if conv.backend == "reference"
            else quantized(conv, self.quantize, requested, self.like(device), weight).backend
        )

    def work(self, passes: str) -> dict[str, float]:
        multiplies = math.prod(self.shapes()["residual"]) * self.shape[1] * self.kernel**2
        return {"flops": 2 * _MATMULS.get(passes, 1) * multiplies}

    def start(self, contender: str, passes: str, device: torch.device) -> Iterator[Trial]:
        for channels_last in [self.channels_last] if is_ours(contender) else [False, True]:
            [trial] = OpCase.start(replace(self, channels_last=channels_last), contender, passes, device)
            trial.facts["memory_format"] = "channels-last" if channels_last else "contiguous"
            yield trial
