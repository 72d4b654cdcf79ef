"""The op calls that a model makes, as plain data that can be sent to another process."""

from dataclasses import dataclass, replace
from typing import Literal, cast

import torch
from torch import Tensor

from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops import attention
from mmvto_fast.ops.attention.api import Form
from mmvto_fast.ops.attention.reference import reference_attention
from mmvto_fast.ops.norm.api import NORM, film_group_norm
from mmvto_fast.ops.norm.reference import film_group_norm_formula

_COND_TOKENS = 6
_TWO_GARMENTS = ((0, 1, -1),)


@dataclass(frozen=True)
class Workload:
    """One call at batch 1. `shape` is the main tensor's: [1, C, H, W] or [1, L, heads, D]."""

    family: Literal["norm", "attention"]
    form: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def label(self) -> str:
        return " ".join(filter(None, (self.family, self.form, "×".join(map(str, self.shape)), self.dtype)))

    def like(self, device: torch.device) -> Tensor:
        """A stand-in for the main tensor that takes no memory."""
        return torch.empty((), dtype=getattr(torch, self.dtype), device=device).expand(self.shape)

    def backend(self, device: torch.device, requested: str) -> str:
        """The backend that would run. Raises a ValueError if a named one cannot."""
        if self.family == "norm":
            return NORM.select(requested, self.like(device))
        return attention.attention_backend(self.like(device), requested, form=cast(Form, self.form))

    def for_oracle(self) -> "Workload":
        """At most two heads, since the oracle holds fp64 scores. Lengths stay, so the same tiles run."""
        if self.family == "norm":
            return self
        batch, tokens, heads, head_size = self.shape
        return replace(self, shape=(batch, tokens, min(heads, 2), head_size))

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        tensors = {
            name: torch.randn(shape, generator=generator, device=device).to(getattr(torch, self.dtype))
            for name, shape in self._input_shapes().items()
        }
        if self.family == "norm":
            tensors["x"] = tensors["x"].contiguous(memory_format=torch.channels_last)
        return {name: tensor.requires_grad_() for name, tensor in tensors.items()}

    def run(self, backend: str, **inputs: Tensor) -> Tensor:
        if self.family == "norm":
            x, *tables = inputs.values()
            return film_group_norm(x, self._groups, *tables, backend=backend)
        q, k, v, *cond = inputs.values()
        if self.form == "garments":
            slots = torch.tensor(_TWO_GARMENTS)
            return attention.packed_garment_attention(q, k, v, slots, absent="zeros", backend=backend)
        op = attention.kv_concat_attention if cond else attention.joined_attention
        return op(q, k, v, *cond, backend=backend)

    def formula(self, **inputs: Tensor) -> Tensor:
        if self.family == "norm":
            x, *tables = inputs.values()
            return film_group_norm_formula(x, self._groups, *tables)
        q, k, v, *cond = inputs.values()
        if cond:
            k, v = torch.cat([k, cond[0]], 1), torch.cat([v, cond[1]], 1)
        return reference_attention(q, k, v, torch.tensor(_TWO_GARMENTS) if self.form == "garments" else None, True)

    @property
    def _groups(self) -> int:
        return min(32, self.shape[1] // 4)

    def _input_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.family == "norm":
            return {"x": self.shape} | dict.fromkeys(("weight", "bias", "scale", "shift"), self.shape[1:2])
        _, tokens, *head = self.shape
        keys = {"garments": (2, tokens), "joined": (1, tokens + _COND_TOKENS), "concat": (1, tokens)}[self.form]
        cond_names = ("k_cond", "v_cond") if self.form == "concat" else ()
        shapes = {"q": self.shape, "k": (*keys, *head), "v": (*keys, *head)}
        return shapes | dict.fromkeys(cond_names, (1, _COND_TOKENS, *head))


def model_workloads(config: UDiTConfig, resolution: tuple[int, int], dtype: str) -> list[Workload]:
    """The norms of the first, middle and last level, and the three attention calls."""
    config.check_resolution(*resolution)
    height, width = resolution
    levels = sorted({0, len(config.widths) // 2, len(config.widths) - 1})
    norms = [Workload("norm", "", (1, config.widths[i], height >> i, width >> i), dtype) for i in levels]
    queries = (1, height * width // config.stride**2, config.heads, config.dit_width // config.heads)
    return [*norms, *(Workload("attention", form, queries, dtype) for form in ("garments", "joined", "concat"))]
