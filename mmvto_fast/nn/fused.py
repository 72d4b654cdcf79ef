"""The fused passes of layers and blocks: they read a module's parameters, and call the ops.

A layer with a hook, a patch, a wrapper or an unusual weight is called as it is, and keeps its input.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmvto_fast.nn.execution import Execution, checkpointed, in_weight_precision, is_plain
from mmvto_fast.ops.attention import joined_attention, packed_garment_attention, sdpa
from mmvto_fast.ops.attention.api import garment_form, select_attention
from mmvto_fast.ops.attention.backends import pinned
from mmvto_fast.ops.attention.projected import AttendToGarments
from mmvto_fast.ops.conv import blocks
from mmvto_fast.ops.conv.api import Convolution, NormConv
from mmvto_fast.ops.conv.passes import quantized, select_conv
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.dispatch import distinct
from mmvto_fast.ops.norm.api import NORM, FiLMGroupNorm, Norm, NormParameters, checked_parameters
from mmvto_fast.ops.tensors import check_tensor, compute_dtype, is_ordinary
from mmvto_fast.ops.tokens.api import TOKENS, AdaLNLinear, GeluLinear, SplitHeads
from mmvto_fast.ops.tokens.reference import EPS

if TYPE_CHECKING:
    from mmvto_fast.nn.blocks import Context, DiTBlock, ResBlock

Film = tuple[Any, Any]  # scale and shift, each a tensor or None

ROUNDED_WEIGHTS = "rounded_weights"  # the attribute in which a frozen layer keeps its INT8 weight, by backend

# By whether a conv is transposed, and by its kernel size, stride and padding.
_FORMS = {
    (False, (1, 1), (1, 1), (0, 0)): "1x1",
    (False, (3, 3), (1, 1), (1, 1)): "3x3",
    (False, (1, 1), (1, 1), "same"): "1x1",
    (False, (3, 3), (1, 1), "same"): "3x3",
    (False, (2, 2), (2, 2), (0, 0)): "down",
    (True, (2, 2), (2, 2), (0, 0)): "up",
}


def conv_form(transposed: bool, kernel: Any, stride: Any, padding: Any) -> str | None:
    return _FORMS.get((transposed, tuple(kernel), stride, padding))


def conv_for(layer: Any, x: Tensor, execution: Execution) -> Conv | None:
    """How our op stands in for a conv or linear layer on an input like x, or None if the layer must be called."""
    kind = type(layer)
    if kind not in (nn.Linear, nn.Conv2d, nn.ConvTranspose2d) or not is_plain(layer, kind):
        return None
    weight, bias = layer.weight, layer.bias
    if not (is_ordinary(x) and is_ordinary(weight) and (bias is None or is_ordinary(bias))) or weight.numel() == 0:
        return None
    form: str | None = "linear"
    if kind is not nn.Linear:
        is_usual = layer.dilation == (1, 1) and layer.groups == 1 and layer.output_padding == (0, 0)
        is_usual = is_usual and layer.padding_mode == "zeros"
        form = conv_form(layer.transposed, weight.shape[2:], layer.stride, layer.padding) if is_usual else None
    if form is None or (form != "linear" and x.dim() != 4):
        return None
    dtype = compute_dtype(weight)
    backend = select_conv(execution.backend_for("conv"), x, form, weight.shape[:2], dtype, insists=False)
    if backend == "reference":
        return None
    conv = Conv(form, dtype, backend, keeps_operands=execution.recompute == "none")
    conv = quantized(conv, execution.quantize, execution.backend, x, weight)
    if conv.int8 and (frozen := getattr(layer, ROUNDED_WEIGHTS, None)) is not None:
        return conv._replace(rounded_weight=frozen.setdefault(conv.backend, []))
    return conv


def norm_for(layer: Any, x: Tensor, execution: Execution, kind: type[nn.Module] = nn.GroupNorm) -> Norm | None:
    """The same for a GroupNorm and the SiLU after it."""
    if not (is_plain(layer, kind) and is_ordinary(x) and (layer.weight is None or is_ordinary(layer.weight))):
        return None
    backend = NORM.select(execution.backend_for("norm"), x)
    return None if backend == "reference" else Norm(layer.num_groups, layer.eps, backend)


def linear(layer: Any, x: Tensor, execution: Execution) -> Tensor:
    """`layer(x)`, without keeping autocast's copy of the weight."""
    conv = conv_for(layer, x, execution)
    return layer(x) if conv is None else Convolution.apply(x, layer.weight, layer.bias, None, conv)[0]


def heads_of(projection: Tensor, heads: int, width: int) -> Tensor:
    """[..., parts · width] as [..., parts, H, D]."""
    return projection.unflatten(-1, (projection.shape[-1] // width, heads, width // heads))


class StemInput(NamedTuple):
    stem: blocks.Stem
    image: Tensor
    pose: Tensor | None
    weight: Tensor


class FeatureMap(NamedTuple):
    """The map `values + bias`, on its way between blocks.

    A conv's bias is not added to the map: the next norm takes it as `pre_bias`, which costs no pass and gives its
    gradient for free. The biases of a level add up, and its last block adds the total.
    """

    values: Tensor
    moments: Tensor | None = None  # of the values, from the pass that wrote them
    bias: Tensor | None = None
    source: StemInput | None = None  # from which a block can rebuild the values, instead of keeping them

    def with_bias(self) -> Tensor:
        return self.values if self.bias is None else self.values + self.bias.to(self.values.dtype)[:, None, None]


def sum_of(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second


def norm_conv(
    norm: Norm, norm_layer: Any, conv: Conv | None, conv_layer: Any, x: FeatureMap, film: Film = (None, None)
) -> Tensor:
    """`conv_layer(silu(norm_layer(x) * (1 + scale) + shift))`."""
    given = NormParameters(norm_layer.weight, norm_layer.bias, *film, x.bias)
    parameters = checked_parameters(x.values, x.values.shape[1], norm.groups, norm.eps, given)
    if conv is None:
        return conv_layer(FiLMGroupNorm.apply(x.values, *parameters, norm))
    return NormConv.apply(x.values, x.moments, *parameters, conv_layer.weight, conv_layer.bias, None, norm, conv)


def whole_res_block(
    settings: blocks.Block,
    block: Any,
    x: FeatureMap,
    film: Film,
    hidden_bias: Tensor | None,
    y_bias: Tensor | None,
    shortcut_weight: Tensor | None = None,
) -> FeatureMap:
    """For any block with a `norm1`, `conv1`, `norm2` and `conv2` that are all plain. The convs' biases are not read."""
    (norm1, norm2), values = (block.norm1, block.norm2), x.values
    first = NormParameters(norm1.weight, norm1.bias, pre_bias=x.bias)
    second = NormParameters(norm2.weight, norm2.bias, *film, hidden_bias)
    first = checked_parameters(values, values.shape[1], norm1.num_groups, norm1.eps, first)
    second = checked_parameters(values, block.conv1.weight.shape[0], norm2.num_groups, norm2.eps, second)
    stem, *stem_inputs = x.source or (None, None, None, None)
    operands = distinct((
        values, x.moments, first.weight, first.bias, first.pre_bias, block.conv1.weight,
        *second, block.conv2.weight, shortcut_weight, y_bias, *stem_inputs,
    ))  # fmt: skip
    return FeatureMap(*blocks.ResBlock.apply(*operands, settings._replace(stem=stem)))


def res_block(block: ResBlock, x: FeatureMap, embedding: Tensor | None, adds_bias: bool) -> FeatureMap | None:
    """It leaves the biases to the next norm, unless it `adds_bias`. None means that the norms must run as modules."""
    execution = block.execution
    norm1, norm2 = (norm_for(layer, x.values, execution) for layer in (block.norm1, block.norm2))
    if norm1 is None or norm2 is None:
        return None
    film: Film = (None, None)
    if block.film is not None and embedding is not None:
        with in_weight_precision(embedding):
            film = block.film(embedding.to(block.norm2.weight.dtype)).chunk(2, 1)
    conv1, conv2 = (conv_for(layer, x.values, execution) for layer in (block.conv1, block.conv2))
    if conv1 is None or conv2 is None:
        hidden = norm_conv(norm1, block.norm1, conv1, block.conv1, x)
        return FeatureMap(x.with_bias() + norm_conv(norm2, block.norm2, conv2, block.conv2, FeatureMap(hidden), film))
    conv2 = conv2._replace(norm_backend=norm2.backend)
    settings = blocks.Block(norm1, conv1, norm2, conv2, keeps_hidden=not execution.reruns_blocks)
    bias = sum_of(x.bias, block.conv2.bias)
    y = whole_res_block(settings, block, x, film, block.conv1.bias, bias if adds_bias else None)
    return y if adds_bias else y._replace(bias=bias)


def res_block_forward(block: ResBlock, x: Tensor, embedding: Tensor | None = None) -> Tensor | None:
    check_res_block_inputs(block, x, embedding)
    y = res_block(block, FeatureMap(x), embedding, adds_bias=True)
    return None if y is None else y.values


def check_res_block_inputs(block: ResBlock, x: Tensor, embedding: Tensor | None) -> None:
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.float64
    check_tensor("x", x, ("N", block.channels, "H", "W"), dtypes)
    if block.film is not None:
        check_tensor("embedding", embedding, (x.shape[0], "E"), dtypes, x.device)


class Tokens(NamedTuple):
    """The tokens `stream + gate * branch`. The adaLN that reads them next does the sum in the same pass."""

    stream: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None

    def summed(self) -> Tensor:
        if self.branch is None or self.gate is None:
            return self.stream
        return torch.addcmul(self.stream, self.gate.to(self.stream.dtype)[:, None], self.branch)


def adaln_linear(
    layer: Any, x: Tokens, scale: Tensor, shift: Tensor, execution: Execution, appended: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`layer` on adaLN of the tokens, with `appended` joined on the last axis; and the tokens' sum."""
    backend, conv = TOKENS.select(execution.backend_for("tokens"), x.stream), conv_for(layer, x.stream, execution)
    if conv is not None:
        return AdaLNLinear.apply(*x, scale, shift, appended, layer.weight, layer.bias, conv, backend, EPS)
    normalized, stream = AdaLNLinear.apply(*x, scale, shift, appended, None, None, None, backend, EPS)
    return layer(normalized), stream


def split_heads(
    block: DiTBlock, projection: Tensor, extra: Tensor | None = None, log_gain: Tensor | None = None
) -> tuple[Tensor, ...]:
    backend = TOKENS.select(block.execution.backend_for("tokens"), projection)
    extra = None if extra is None else heads_of(extra.to(projection.dtype), block.heads, block.width)
    return SplitHeads.apply(heads_of(projection, block.heads, block.width), extra, log_gain, backend, EPS)


def project_garments(block: DiTBlock, garments: Tensor) -> tuple[Tensor, ...]:
    """The cross-attention's keys and values. They are free of t, so a sampler projects them once."""
    return split_heads(block, linear(block.cross_kv, garments, block.execution))


@checkpointed
def dit_block(block: DiTBlock, x: Tokens, context: Context) -> Tokens:
    """It leaves its last residual sum to the next adaLN."""
    execution, dtype = block.execution, block.self_log_gain.dtype
    with in_weight_precision(x.stream):
        modulation = block.modulation(context.embedding.to(dtype)).chunk(9, 1)
        token_kv = block.token_kv(context.tokens.to(dtype))
    scales, shifts, gates = modulation[:3], modulation[3:6], modulation[6:]

    qkv, stream = adaln_linear(block.self_qkv, x, scales[0], shifts[0], execution)
    q, k, v = split_heads(block, qkv, token_kv, block.self_log_gain)
    attended = joined_attention(q, k, v, backend=execution.attention_for(q))
    x = Tokens(stream, linear(block.self_out, attended.flatten(2), execution), gates[0])

    hidden, stream = adaln_linear(block.mlp_in, x, scales[1], shifts[1], execution, context.person)
    x = Tokens(stream, _gelu_linear(block.mlp_out, hidden, execution), gates[1])

    if context.projected is not None and context.garments.shape[0] == 0 and is_plain(block.cross_out, nn.Linear):
        return x  # no garments attend to 0, and `cross_out` has no bias
    queries, stream = adaln_linear(block.cross_q, x, scales[2], shifts[2], execution)
    (q,) = split_heads(block, queries, log_gain=block.cross_log_gain)
    attended = _attend_to_garments(block, q, context)
    return Tokens(stream, linear(block.cross_out, attended.flatten(2), execution), gates[2])


def dit_block_forward(block: DiTBlock, x: Tensor, context: Context) -> Tensor | None:
    if not is_ordinary(x):
        return None
    check_tensor("x", x, ("B", "L", block.width))  # torch 2.11 cannot compile a Function that first fixes a size
    return dit_block(block, Tokens(x), context).summed()


def _gelu_linear(layer: Any, x: Tensor, execution: Execution) -> Tensor:
    conv = conv_for(layer, x, execution)
    if conv is None:
        return layer(F.gelu(x, approximate="tanh"))
    return GeluLinear.apply(x, layer.weight, layer.bias, conv, TOKENS.select(execution.backend_for("tokens"), x))


def _attend_to_garments(block: DiTBlock, q: Tensor, context: Context) -> Tensor:
    execution, garments = block.execution, context.garments
    misfit = sdpa.misfit(q, garments.shape[1], context.slots.shape[1])
    attention = select_attention(q, execution.attention_for(q), garment_form(context.slots), misfit)
    conv = conv_for(block.cross_kv, garments, execution)
    if context.projected is not None or conv is None or conv.keeps_operands or attention == "reference":
        k, v = context.projected or project_garments(block, garments)
        return packed_garment_attention(q, k, v, context.slots, absent="zeros", backend=attention)
    tokens = TOKENS.select(execution.backend_for("tokens"), q)
    return AttendToGarments.apply(q, garments, block.cross_kv.weight, context.slots, conv, tokens, pinned(attention, q))
