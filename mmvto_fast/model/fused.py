"""The UDiT's fused pass, over the parameters of `udit`. Each block leaves its neighbour the work that is free there.

A block with a hook or a wrapper, or one that is compiled alone, is called as a module.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmvto_fast.model.conditions import Conditions, Features, Packed, Prepared
from mmvto_fast.model.encodings import positions, with_heat_maps
from mmvto_fast.nn import fused
from mmvto_fast.nn.blocks import Context, DiTBlock, ResBlock
from mmvto_fast.nn.execution import Execution, in_weight_precision, is_plain
from mmvto_fast.nn.fused import FeatureMap, Tokens, conv_for, norm_for
from mmvto_fast.ops.attention.api import attention_backend
from mmvto_fast.ops.attention.backends import ATTENTION
from mmvto_fast.ops.conv.api import Convolution
from mmvto_fast.ops.conv.blocks import Stem, StemConv
from mmvto_fast.ops.conv.passes import select_conv
from mmvto_fast.ops.norm.api import NORM
from mmvto_fast.ops.tensors import compute_dtype, is_ordinary
from mmvto_fast.ops.tokens.api import TOKENS

if TYPE_CHECKING:
    from mmvto_fast.model.udit import Decoder, DiT, Encoder, UDiT


def level_maps(encoder: Encoder, image: Tensor, pose: Tensor | None, embedding: Tensor | None) -> Iterator[Tensor]:
    x = _stem(encoder, image, pose)
    for index, level in enumerate(encoder.levels):
        if index > 0:
            x = _resample(encoder.downs[index - 1], x.values, None, encoder.execution)
        x = FeatureMap(_level(level, x, embedding, adds_bias=True).with_bias())
        yield x.values


def decoder(module: Decoder, x: Tensor, skips: list[Tensor], embedding: Tensor) -> Tensor | None:
    execution = module.execution
    norm = norm_for(module.norm, skips[0], execution)
    if norm is None:
        return None
    y = FeatureMap(skips[-1] + x)
    for index in reversed(range(len(module.levels))):
        if index < len(module.ups):
            y = _resample(module.ups[index], y.with_bias(), skips[index], execution, norm.backend)
        y = _level(module.levels[index], y, embedding, adds_bias=index > 0)
    return fused.norm_conv(norm, module.norm, conv_for(module.head, y.values, execution), module.head, y)


def _stem(encoder: Encoder, image: Tensor, pose: Tensor | None) -> FeatureMap:
    layer, conv = encoder.stem, conv_for(encoder.stem, image, encoder.execution)
    if conv is None:
        return FeatureMap(layer(with_heat_maps(image, pose, compute_dtype(next(layer.parameters())))))
    stem = Stem(conv, with_heat_maps)
    values, moments = StemConv.apply(image, pose, layer.weight, stem)
    source = None if conv.keeps_operands else fused.StemInput(stem, image, pose, layer.weight)
    return FeatureMap(values, moments, layer.bias, source)


def _resample(
    layer: Any, x: Tensor, skip: Tensor | None, execution: Execution, norm_backend: str = "reference"
) -> FeatureMap:
    conv = conv_for(layer, x, execution)
    if conv is None:
        return FeatureMap(layer(x) if skip is None else skip + layer(x))
    values, moments = Convolution.apply(x, layer.weight, None, skip, conv._replace(norm_backend=norm_backend))
    return FeatureMap(values, moments, layer.bias)


def _level(level: Any, x: FeatureMap, embedding: Tensor | None, adds_bias: bool) -> FeatureMap:
    for number, block in enumerate(level, 1):
        is_fused = is_plain(block, ResBlock) and block.execution.is_fused
        y = fused.res_block(block, x, embedding, adds_bias and number == len(level)) if is_fused else None
        x = FeatureMap(block(x.with_bias(), embedding)) if y is None else y
    return x


def dit(module: DiT, feature_map: Tensor, context: Context, projected: Sequence[Any] = ()) -> Tensor | None:
    if not is_ordinary(feature_map):
        return None
    execution, (rows, columns) = module.execution, feature_map.shape[2:]
    x = fused.linear(module.project_in, feature_map.flatten(2).transpose(1, 2), execution)
    tokens = Tokens(x + positions(rows, columns, x.shape[2], x))
    for index, block in enumerate(module.blocks):
        own = context._replace(projected=projected[index]) if projected else context
        if isinstance(block, DiTBlock) and not block.execution.is_fused:
            tokens = Tokens(block(tokens.summed(), context.every_slot()))
        elif is_plain(block, DiTBlock):
            tokens = fused.dit_block(block, tokens, own)  # type: ignore[arg-type]
        else:
            tokens = Tokens(block(tokens.summed(), own))
    with in_weight_precision(x):
        scale, shift = module.modulation(context.embedding).chunk(2, 1)
    x, _ = fused.adaln_linear(module.project_out, tokens, scale, shift, execution)
    return x.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


def encode_garments(
    model: UDiT, conditions: Conditions | Packed, places: Tensor, kinds: Tensor
) -> tuple[Tensor, Tensor]:
    packed = conditions if isinstance(conditions, Packed) else conditions.packed()
    # Selected, not indexed: an index's backward pass adds in no fixed order.
    is_kind = packed.kinds[:, None] == torch.arange(len(kinds), device=kinds.device)
    kinds = torch.where(is_kind[:, :, None], kinds, 0).sum(1, keepdim=True, dtype=kinds.dtype)
    # An empty batch runs too: it gives the encoder zero gradients, which DDP and FSDP wait for.
    return model.garment_encoder(packed.garments, packed.garment_poses) + places + kinds, packed.slots


def reads_slots_on_device(model: UDiT, resolution: Sequence[int], batch_size: int) -> bool:
    attention = backends(model, resolution, batch_size)["attention"]
    return attention == "reference" or ATTENTION.backends[attention].reads_spans


def prepare(model: UDiT, features: Features) -> Prepared:
    if reads_slots_on_device(model, features.resolution, len(features.person)):
        features = features._replace(slots=features.slots.to(features.person.device))
    projected = [
        fused.project_garments(block, features.garments)
        if isinstance(block, DiTBlock) and block.execution.is_fused
        else None  # it projects them itself
        for block in model.dit.blocks
    ]
    return Prepared(features, projected)


def backends(model: UDiT, resolution: Sequence[int], batch_size: int) -> dict[str, str]:
    config, execution = model.config, model.execution
    scalar = torch.empty((), dtype=compute_dtype(model.garment_kinds), device=model.garment_kinds.device)
    x = scalar.expand(batch_size, config.widths[0], *resolution)
    tokens = resolution[0] * resolution[1] // config.stride**2
    q = scalar.expand(batch_size, tokens, config.heads, config.dit_width // config.heads)
    return {
        "norm": NORM.select(execution.backend_for("norm"), x),
        "conv": select_conv(execution.backend_for("conv"), x, "3x3", (config.widths[0],) * 2, x.dtype, insists=False),
        "tokens": TOKENS.select(execution.backend_for("tokens"), q),
        "attention": attention_backend(q, execution.attention_for(q)) if execution.is_fused else "reference",
    }


def without_autocast_when_fused(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(method)
    def run(model: UDiT, t: Tensor, layout: Tensor) -> Tensor:
        if not model.execution.is_fused:
            return method(model, t, layout)
        with in_weight_precision(t):
            return method(model, t, layout)

    return run


def checkpointed_by_image(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """At the `max` level the backward pass runs a condition encoder again, and holds the maps of one image only."""

    @functools.wraps(forward)
    def run(encoder: Encoder, image: Tensor, pose: Tensor) -> Tensor:
        if encoder.execution.recompute != "max" or not torch.is_grad_enabled():
            return forward(encoder, image, pose)
        if torch.compiler.is_compiling():  # a graph cannot loop over a number of garments that it does not know
            return checkpoint(forward, encoder, image, pose, use_reentrant=False)
        pairs = zip(image.split(1), pose.split(1), strict=True)
        return torch.cat([checkpoint(forward, encoder, *pair, use_reentrant=False) for pair in pairs])

    return run
