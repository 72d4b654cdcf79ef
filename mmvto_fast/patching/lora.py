"""A norm with the conv after it, where that conv may be one of peft's LoRA layers. peft is never imported."""

from typing import Any

from torch import Tensor, nn

from mmvto_fast.nn.execution import has_own_method
from mmvto_fast.nn.fused import FeatureMap, Film, norm_conv
from mmvto_fast.ops.norm.api import Norm
from mmvto_fast.ops.tensors import compute_dtype, is_channels_last, map_format
from mmvto_fast.ops.torch_internals import runs_more_than_forward
from mmvto_fast.patching.swapped_norm import drops_nothing, stays_channels_last

_PEFT_LAYERS = "peft.tuners.lora.layer"


def norm_then_conv(norm: Norm, layer: Any, conv_layer: Any, x: FeatureMap, film: Film = (None, None)) -> Tensor | None:
    """In the format that `conv_layer` would give, or None if it must be called.

    A LoRA's base and its down projections each run the norm themselves, so all keep the one x.
    """
    base, adapters = _parts(conv_layer)
    readers = [base, *(down for down, _, _ in adapters)]
    convs = [layer.conv_after(reader, x.values, norm) for reader in readers]
    if any(conv is None for conv in convs):
        return None
    is_last = any(conv.channels_last for conv in convs)
    source = x._replace(values=x.values.contiguous(memory_format=map_format(is_last)))
    y, *lowered = (
        norm_conv(norm, layer, conv._replace(channels_last=is_last), reader, source, film).contiguous(
            memory_format=map_format(is_channels_last(reader.weight) or stays_channels_last(x.values))
        )
        for conv, reader in zip(convs, readers, strict=True)
    )
    dtype = y.dtype
    for low, (_, up, scaling) in zip(lowered, adapters, strict=True):
        y = y + up(low) * scaling
    return y.to(dtype)


def _parts(layer: Any) -> tuple[Any, list[tuple[Any, Any, float]]]:
    """The base, and each active adapter's two convs and scaling. Anything but plain LoRA is its own base."""
    kind = type(layer)
    if (kind.__module__, kind.__name__) != (_PEFT_LAYERS, "Conv2d") or kind.forward.__module__ != _PEFT_LAYERS:
        return layer, []
    if runs_more_than_forward(layer) or has_own_method(layer, "forward") or (layer.merged and layer.disable_adapters):
        return layer, []
    is_idle = layer.merged or layer.disable_adapters
    names = [] if is_idle else [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        dropout, dtypes = (
            layer.lora_dropout[name],
            {compute_dtype(conv.weight) for conv in (layer.lora_A[name], layer.base_layer)},
        )
        is_usual = name not in getattr(layer, "lora_variant", (name,)) and len(dtypes) == 1  # not DoRA, for one
        if not (
            is_usual
            and (drops_nothing(dropout) or (type(dropout) is nn.Identity and not runs_more_than_forward(dropout)))
        ):
            return layer, []
    return layer.base_layer, [(layer.lora_A[name], layer.lora_B[name], layer.scaling[name]) for name in names]
