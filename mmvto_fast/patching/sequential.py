"""What `accelerate` turns an `nn.Sequential` into when a SiLU follows a norm in it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mmvto_fast.nn.execution import is_plain, is_unpatched
from mmvto_fast.nn.fused import FeatureMap
from mmvto_fast.ops.norm.api import Norm
from mmvto_fast.patching.lora import norm_then_conv
from mmvto_fast.patching.swapped_norm import FusedGroupNorm, drops_nothing, is_plain_norm


class FusedSequential(nn.Sequential):
    """Runs a norm, the SiLU after it and any conv after that as one.

    The children stay as they were, and each call looks for the pattern again. So slices, edits, and hooks or wrappers
    that are added later, all act as they do in an `nn.Sequential`.
    """

    def forward(self, input: Any) -> Any:
        if not is_unpatched(nn.Sequential):
            return super().forward(input)
        rest: list[Any] = list(self)
        while rest:
            if starts_with_norm_and_silu(rest) and (norm := rest[0].settings_for(input)):
                input, rest = _run_fused(rest[0], rest[2:], input, norm)
            else:
                input, rest = rest[0](input), rest[1:]
        return input


def starts_with_norm_and_silu(modules: Sequence[nn.Module]) -> bool:
    return len(modules) > 1 and is_plain_norm(modules[0]) and is_plain(modules[1], nn.SiLU)


def _run_fused(layer: FusedGroupNorm, after: list[Any], x: Tensor, norm: Norm) -> tuple[Tensor, list[Any]]:
    """The result, and which of the modules `after` the SiLU are still to run."""
    if after and drops_nothing(after[0]):
        after = after[1:]
    y = norm_then_conv(norm, layer, after[0], FeatureMap(x)) if after else None
    return (layer.as_pytorch(x, norm, "silu"), after) if y is None else (y, after[1:])
