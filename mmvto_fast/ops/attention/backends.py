"""The attention family's backends, and how a private op names one."""

from typing import Any

from torch import Tensor

from mmvto_fast.ops.attention import cpu, cuda, flash_attn, sdpa, triton
from mmvto_fast.ops.attention.dense import Dense
from mmvto_fast.ops.dispatch import Family

# Our GPU kernels `read_spans` in place, and the selection on the device. The host cuts dense calls for the rest.
ATTENTION: Family[Any] = Family(
    "attention",
    {"triton": triton, "cuda": cuda, "cpu": Dense(cpu), "sdpa": Dense(sdpa), "flash_attn": Dense(flash_attn)},
)


def pinned(backend: str, q: Tensor) -> str:
    """As the private ops take it: `sdpa` is followed by its kernels, since `sdpa_kernel` seldom covers both passes."""
    return " ".join([backend, *sdpa.enabled_kernels(q)]) if backend == "sdpa" else backend


def launcher(pinned_backend: str) -> Any:
    name, *kernels = pinned_backend.split()
    return Dense(sdpa, kernels) if kernels else ATTENTION.backends[name]
