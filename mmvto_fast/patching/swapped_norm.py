"""What `accelerate` turns an `nn.GroupNorm` into, and the fusions that the modules around it share.

One rule keeps other people's models right: code that we do not run ourselves, be it a hook, a wrapper or the next
layer, receives the dtype and the memory format that it received from PyTorch's own norm.
"""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mmvto_fast.nn.execution import is_plain, is_unpatched
from mmvto_fast.nn.fused import Film, conv_for
from mmvto_fast.nn.norm import FiLMGroupNorm
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.norm.api import NORM, Norm, film_group_norm
from mmvto_fast.ops.tensors import is_channels_last, is_ordinary, map_format
from mmvto_fast.ops.torch_internals import is_transformed

_CUDA_NORM_KEEPS_FORMAT = torch.__version__ >= "2.15"  # which compares as a version
_MAP_TO_WEIGHT = 8  # where transposing starts to pay; measured on a Zen 5 with diffusers' DDPM, SD UNet and SD VAE


class FusedGroupNorm(FiLMGroupNorm):
    """An `nn.GroupNorm` in its constructor, its call and its result, that runs on our kernels where they apply."""

    activation = None
    __init__ = nn.GroupNorm.__init__

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        norm = self.settings_for(input)
        return nn.GroupNorm.forward(self, input) if norm is None else self.as_pytorch(input, norm, None)

    def settings_for(self, x: Any) -> Norm | None:
        """None where PyTorch's own norm must run."""
        if not is_ordinary(x) or x.dim() < 2 or not (self.weight is None or is_ordinary(self.weight)):
            return None
        # A graph that leaves Python must hold PyTorch's ops only.
        if is_transformed() or torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined]
            return None
        backend = NORM.select(self.execution.backend_for("norm"), x) if is_unpatched(nn.GroupNorm) else "reference"
        return None if backend == "reference" else Norm(self.num_groups, self.eps, backend)

    def as_pytorch(
        self,
        x: Tensor,
        norm: Norm,
        activation: Literal["silu"] | None,
        film: Film = (None, None),
        pre_bias: Tensor | None = None,
    ) -> Tensor:
        """The fused op's result in the dtype and format of `nn.GroupNorm`'s, which CUDA's autocast makes fp32."""
        memory_format = map_format(stays_channels_last(x), x.dim())
        if x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.to(torch.float32, memory_format=memory_format)
        operands = x.contiguous(memory_format=memory_format), self.num_groups, self.weight, self.bias, *film
        return film_group_norm(*operands, pre_bias=pre_bias, eps=self.eps, activation=activation, backend=norm.backend)

    def conv_after(self, layer: Any, x: Tensor, norm: Norm, is_shortcut: bool = False) -> Conv | None:
        """How our op stands in for a conv that keeps a map's size, or None if the layer must be called."""
        execution = self.execution
        if is_shortcut and execution.quantize == "all":  # it carries the whole signal, so it stays exact
            execution = replace(execution, quantize="saved")
        conv = conv_for(layer, x, execution)
        if conv is None or conv.form not in ("3x3", "1x1") or x.numel() == 0:
            return None
        channels_last = (
            conv.backend != "library" or is_channels_last(x) or _library_gains_by_transposing(conv, layer, x)
        )
        return conv._replace(norm_backend=norm.backend, channels_last=channels_last)


def _library_gains_by_transposing(conv: Conv, layer: Any, x: Tensor) -> bool:
    """Tensor cores and 16-bit CPU kernels convolve channels-last, and transpose both maps of each pass of any other
    conv: twelve copies a block, against the two that this choice costs. On a CPU it also costs slow transposes of the
    weights, which only a far larger 16-bit map repays. A compiled graph does not ask, or each size would need one."""
    if not x.is_cpu or is_channels_last(layer.weight):
        return True
    is_large = torch.compiler.is_compiling() or x.numel() > _MAP_TO_WEIGHT * layer.weight.numel()
    return conv.dtype != torch.float32 and is_large


def stays_channels_last(x: Tensor) -> bool:
    """Whether `nn.GroupNorm(x)` is channels-last. PyTorch's CUDA kernel keeps that format from version 2.15."""
    return (x.is_cpu or _CUDA_NORM_KEEPS_FORMAT) and is_channels_last(x)


def drops_nothing(module: Any) -> bool:
    return is_plain(module, nn.Dropout) and not (module.training and module.p > 0)
