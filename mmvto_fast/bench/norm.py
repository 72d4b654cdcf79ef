"""film_group_norm beside eager PyTorch, torch.compile and, on a GPU, apex and Liger.

The least traffic is 3 passes over the map going forward and 5 going backward; GB/s is that over the time.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.bench import trials
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.ops.norm.api import NORM, film_group_norm
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from mmvto_fast.ops.tensors import dtype_name

_APEX = "apex, no FiLM"  # so its rows do less work than the others
_LEAST_PASSES = {trials.FORWARD: 3, trials.BACKWARD: 5, trials.BOTH: 8}
# With fewer, x's gradient is a difference of nearly equal terms, which no contender could be checked on.
_LEAST_GROUP_SIZE = 4


@dataclass(frozen=True)
class NormCase(trials.Case):
    """x of `shape` [N, C, *spatial], with a weight and a bias, and with a scale and a shift for each sample."""

    op = "film_group_norm"
    family = "norm"

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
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
        layout = "channels-last" if self.channels_last else "contiguous"
        unusual = {f"{self.groups} groups": self.groups != 32, "no FiLM": not self.film, "no SiLU": not self.silu}
        name = f"{'×'.join(map(str, self.shape))} {dtype_name(self.dtype)} {layout}"
        return ", ".join([name, *filter(unusual.get, unusual)])

    @property
    def activation(self) -> Literal["silu"] | None:
        return "silu" if self.silu else None

    def other_contenders(self, device: torch.device) -> list[str]:
        return ["eager", "torch.compile", *([_APEX, "Liger"] if device.type == "cuda" else [])]

    def bytes_needed(self, contender: str) -> int:
        """The oracle's maps are the peak: it saves five, and its backward pass holds five more."""
        return math.prod(self.shape) * (10 * trials.oracle_dtype(self.dtype).itemsize + 2 * self.dtype.itemsize)

    def checked_call(self, contender: str, passes: str, device: torch.device) -> trials.Trial:
        inputs, truth = _inputs_and_truth(replace(self, film=False) if contender == _APEX else self, device)
        facts: dict[str, Any] = {"least_bytes": inputs[0].nbytes * _LEAST_PASSES[passes]}
        if is_ours(contender):
            facts["backend"] = trials.named_backend(contender, lambda name: NORM.select(name, inputs[0]))
        call = trials.timed_call(self._function(contender), inputs, passes)
        return trials.Trial(call, facts | {"error": trials.checked_error(contender, call(), truth, self.dtype)})

    def formula(self, x: Tensor, *tables: Tensor) -> Tensor:
        return film_group_norm_formula(x, self.groups, *tables, activation=self.activation)

    def _function(self, contender: str) -> trials.Function:
        if is_ours(contender):
            backend, activation = trials.requested_backend(contender), self.activation
            return lambda x, *tables: film_group_norm(x, self.groups, *tables, activation=activation, backend=backend)
        if contender == "eager":
            return self.formula
        return trials.compiled(self.formula) if contender == "torch.compile" else self._library(contender)

    def _library(self, contender: str) -> trials.Function:
        """Its module on our weight and bias, then in eager PyTorch whatever it does not fuse."""
        channels = self.shape[1]
        if contender == _APEX:
            library = trials.optional_module("apex.contrib.group_norm")
            module = library.GroupNorm(self.groups, channels, act=self.activation or "")
        else:
            library = trials.optional_module("liger_kernel.transformers")
            module = library.LigerGroupNorm(channels, self.groups, 1e-5, bias=True)

        def function(x: Tensor, weight: Tensor, bias: Tensor, *film: Tensor) -> Tensor:
            module._parameters.update(weight=weight, bias=bias)
            y = module(x)
            if film:
                scale, shift = (table.view(*table.shape, *[1] * (x.dim() - 2)) for table in film)
                y = y * (1 + scale) + shift
            return F.silu(y) if self.silu and contender != _APEX else y

        return function


@functools.lru_cache(maxsize=1)
def _inputs_and_truth(case: NormCase, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    samples, channels, *spatial = case.shape
    shapes = [(samples, *spatial, channels) if case.channels_last else case.shape, (channels,), (channels,)]
    x, *tables = trials.random_tensors(shapes + [(samples, channels)] * 2 * case.film, case.dtype, device)
    inputs = [tensor.detach().requires_grad_() for tensor in (x.movedim(-1, 1) if case.channels_last else x, *tables)]
    return inputs, trials.oracle_results(case.formula, inputs)
