"""film_group_norm beside eager PyTorch, torch.compile and, on a GPU, apex and Liger."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from mmvto_fast.bench.case import Case, OpCase, optional_module
from mmvto_fast.bench.check import BACKWARD, BOTH, FORWARD, Function, Results
from mmvto_fast.ops.norm.api import NORM, film_group_norm
from mmvto_fast.ops.norm.reference import film_group_norm_formula, film_silu_formula

_APEX = "apex, no FiLM"  # so its rows do less work than the others
_LEAST_PASSES = {FORWARD: 3, BACKWARD: 5, BOTH: 8}  # over the map
# With fewer, x's gradient is a difference of nearly equal terms, which no contender could be checked on.
_LEAST_GROUP_SIZE = 4


@dataclass(frozen=True)
class NormCase(OpCase):
    """x of `shape` [N, C, *spatial], with a weight and a bias, and with a scale and a shift for each sample."""

    op = "film_group_norm"
    family = NORM

    channels_last: bool = True
    groups: int = 32
    film: bool = True
    silu: bool = True

    def __post_init__(self) -> None:
        if len(self.shape) < 2:
            raise ValueError(f"the shape must be N×C and then the spatial sizes, got {list(self.shape)}")
        if self.shape[1] % self.groups:
            raise ValueError(f"{self.groups} groups do not divide the {self.shape[1]} channels of {list(self.shape)}")
        if (size := math.prod(self.shape[1:]) // self.groups) < _LEAST_GROUP_SIZE:
            raise ValueError(f"a group needs at least {_LEAST_GROUP_SIZE} values to be checked, got {size}")

    def __str__(self) -> str:
        unusual = {f"{self.groups} groups": self.groups != 32, "no FiLM": not self.film, "no SiLU": not self.silu}
        name = f"{super().__str__()} {'channels-last' if self.channels_last else 'contiguous'}"
        return ", ".join([name, *filter(unusual.get, unusual)])

    @property
    def activation(self) -> Any:
        return "silu" if self.silu else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        film = {"scale": self.shape[:2], "shift": self.shape[:2]} if self.film else {}
        return {"x": self.shape, "weight": self.shape[1:2], "bias": self.shape[1:2], **film}

    def stored(self, name: str, values: Tensor) -> Tensor:
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if self.channels_last and values.dim() > 2 else values

    def formula(self, *inputs: Tensor) -> Tensor:
        return film_group_norm_formula(inputs[0], self.groups, *inputs[1:], activation=self.activation)

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        return film_group_norm(inputs[0], self.groups, *inputs[1:], activation=self.activation, backend=backend)

    def work(self, passes: str) -> dict[str, float]:
        return {"least_bytes": math.prod(self.shape) * self.dtype.itemsize * _LEAST_PASSES[passes]}

    def contenders(self, device: torch.device) -> list[str]:
        return super().contenders(device) + [_APEX, "Liger"] * (device.type == "cuda" and self.family is NORM)

    def as_run_by(self, contender: str) -> Case:
        return replace(self, film=False) if contender == _APEX else self

    def leaves(self, inputs: Results, passes: str) -> Results:
        inputs |= {name: nn.Parameter(inputs[name]) for name in ("weight", "bias")}  # for a library's module to hold
        return inputs

    def peer(self, contender: str, inputs: Results) -> Function:
        """A library's module on our weight and bias, then in eager PyTorch whatever it does not fuse."""
        channels, activation = self.shape[1], self.activation
        if contender == _APEX:
            module = optional_module("apex.contrib.group_norm").GroupNorm(self.groups, channels, act=activation or "")
            activation = None
        elif contender == "Liger":
            module = optional_module("liger_kernel.transformers").LigerGroupNorm(channels, self.groups, 1e-5, bias=True)
        else:
            return super().peer(contender, inputs)
        module.weight, module.bias = inputs["weight"], inputs["bias"]
        return lambda x, *_: film_silu_formula(module(x), inputs.get("scale"), inputs.get("shift"), activation)
