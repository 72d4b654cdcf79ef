"""`film_group_norm` and `norm_conv` as modules."""

from typing import Literal

import torch
from torch import Tensor, nn

from mmvto_fast.nn.execution import Execution, Switchable
from mmvto_fast.nn.fused import conv_for, norm_for
from mmvto_fast.ops.conv.api import norm_conv
from mmvto_fast.ops.norm.api import check_activation, film_group_norm
from mmvto_fast.ops.norm.reference import film_group_norm_formula, film_silu_formula


class FiLMGroupNorm(nn.GroupNorm, Switchable):
    """`activation(GroupNorm(x + pre_bias) * (1 + scale) + shift)`, with the state dict of an `nn.GroupNorm`.

    With `activation=None` and x alone it computes what `nn.GroupNorm` does. The result has x's dtype and format.
    """

    activation: Literal["silu"] | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Literal["silu"] | None = "silu",
        backend: str = "auto",
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        check_activation(activation)
        self.activation = activation
        self.execution = Execution(backend)

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, pre_bias: Tensor | None = None
    ) -> Tensor:
        """x is [N, C, *spatial]. The others are [N, C], [1, C] or [C], with or without trailing 1s."""
        operands = x, self.num_groups, self.weight, self.bias, scale, shift
        if x.dtype == torch.float64:
            return film_group_norm_formula(*operands, pre_bias=pre_bias, eps=self.eps, activation=self.activation)
        backend = self.execution.backend_for("norm")
        return film_group_norm(*operands, pre_bias=pre_bias, eps=self.eps, activation=self.activation, backend=backend)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}, backend={self.execution.backend!r}"


class NormConv(Switchable):
    """`conv(silu(norm(x) * (1 + scale) + shift)) + residual`, with an `nn.GroupNorm` and an `nn.Conv2d` of that name.

    Of the maps, it keeps only x for the backward pass. A part that is hooked, patched or wrapped is called as it is.
    """

    def __init__(
        self,
        num_groups: int,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        eps: float = 1e-5,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        quantize: str = "none",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if kernel_size not in (1, 3):
            raise ValueError(f"kernel_size must be 1 or 3, got {kernel_size!r}")
        self.norm = nn.GroupNorm(num_groups, in_channels, eps, device=device, dtype=dtype)
        padding = kernel_size // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, 1, padding, bias=bias, device=device, dtype=dtype)
        self.execution = Execution(backend, quantize=quantize)

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, residual: Tensor | None = None
    ) -> Tensor:
        """x is [N, C, H, W], best channels-last. `scale` and `shift` are as `FiLMGroupNorm` takes them."""
        norm, conv, execution = self.norm, self.conv, self.execution
        settings = conv_for(conv, x, execution)
        if settings is not None and settings.form in ("3x3", "1x1") and norm_for(norm, x, execution) is not None:
            operands = x, norm.num_groups, conv.weight, conv.bias, norm.weight, norm.bias, scale, shift
            backend = execution.backend_for("conv")
            return norm_conv(*operands, residual=residual, eps=norm.eps, quantize=execution.quantize, backend=backend)
        y = conv(film_silu_formula(norm(x), scale, shift))
        return y if residual is None else y + residual
