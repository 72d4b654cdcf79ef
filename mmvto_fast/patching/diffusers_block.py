"""What `accelerate` turns diffusers' `ResnetBlock2D` into. diffusers is never imported: its class comes from the model.

Where its convs are plain and nothing stands between them and the norms, the block is one `ops.conv.blocks.ResBlock`:
conv1's bias and the time embedding go into norm2 as `pre_bias`, or with `scale_shift` the embedding goes in as FiLM.
The backward pass is left x and `hidden`, where PyTorch keeps six to eight maps.
"""

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

from torch import Tensor, nn

from mmvto_fast.nn.execution import is_plain
from mmvto_fast.nn.fused import FeatureMap, Film, sum_of, whole_res_block
from mmvto_fast.ops.conv.blocks import Block
from mmvto_fast.ops.norm.api import Norm
from mmvto_fast.ops.tensors import is_channels_last, map_format
from mmvto_fast.patching.diffusers_proof import LARGE_BATCH, MODES, objection_to
from mmvto_fast.patching.lora import norm_then_conv
from mmvto_fast.patching.swapped_norm import drops_nothing, is_plain_norm


class FusedResnetBlock(nn.Module):
    """Goes before diffusers' class, whose own `forward` serves every call that the fused path does not."""

    original: Any
    proven_forward: Any
    output_scale_factor: float

    def forward(self, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
        is_proven = not args and not kwargs and self.original.forward is self.proven_forward
        if is_proven and (norms := _norms_for(self, input_tensor, temb)):
            y = _whole(self, input_tensor, temb, *norms)
            y = _in_parts(self, input_tensor, temb, *norms) if y is None else y
            return y if self.output_scale_factor == 1 else y / self.output_scale_factor
        return super().forward(input_tensor, temb, *args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A class that is made at run time cannot be pickled by name, so loading makes it again."""
        return _new_block, (self.original,), self.__getstate__()


def is_resnet_block(kind: type) -> bool:
    return kind.__name__ == "ResnetBlock2D" and kind.__module__.startswith("diffusers.")


def fused_class(original: Any) -> type[nn.Module] | str:
    """The fused subclass of diffusers' class, or the reason why there is none."""
    return _fused_class(original, original.forward)


@functools.cache
def _fused_class(original: type, forward: Callable[..., Any]) -> type[nn.Module] | str:
    members = {"original": original, "proven_forward": staticmethod(forward), "__module__": __name__}
    # The name stays, because device maps and FSDP policies find the blocks by it.
    return objection_to(forward) or type(original.__name__, (FusedResnetBlock, original), members)


def _new_block(original: type[nn.Module]) -> nn.Module:
    fused = fused_class(original)
    return object.__new__(original if isinstance(fused, str) else fused)


def obstacle_in(block: Any) -> str | None:
    """What in a block, as it now stands, keeps it on diffusers' own `forward`."""
    if type(block.nonlinearity) is not nn.SiLU:
        return "its activation is not SiLU"
    if block.time_embedding_norm not in MODES[block.time_emb_proj is not None]:
        return "its `time_embedding_norm` is unknown"
    if not (is_plain_norm(block.norm1) and is_plain_norm(block.norm2)):
        return "a norm in it is hooked, patched, wrapped or of another kind"
    return None if is_plain(block.nonlinearity, nn.SiLU) else "its activation is hooked or patched"


def _norms_for(block: Any, x: Any, temb: Any) -> tuple[Norm, Norm] | None:
    """None for a call that diffusers' own `forward` must serve."""
    norm1, norm2 = (None, None) if obstacle_in(block) else (block.norm1.settings_for(x), block.norm2.settings_for(x))
    if norm1 is None or norm2 is None or x.dim() != 4:
        return None
    if block.time_emb_proj is None:
        return (norm1, norm2) if temb is None else None
    fits = isinstance(temb, Tensor) and temb.dim() == 2 and (temb.shape[0] == x.shape[0] or temb.shape[0] == 1)
    return (norm1, norm2) if fits else None


def _whole(block: Any, x: Tensor, temb: Tensor | None, norm1: Norm, norm2: Norm) -> Tensor | None:
    if block.upsample is not None or block.downsample is not None or not drops_nothing(block.dropout):
        return None
    shortcut = block.conv_shortcut
    layers = [block.conv1, block.conv2] + ([] if shortcut is None else [shortcut])
    convs = [block.norm1.conv_after(layer, x, norm2, layer is shortcut) for layer in layers]
    if any(conv is None for conv in convs):
        return None
    inner = any(conv.channels_last for conv in convs[:2])
    conv1, conv2, *rest = (conv._replace(channels_last=inner) for conv in convs)
    film, shift = _conditioning(block, temb)
    y = whole_res_block(
        Block(norm1, conv1, norm2, conv2, *rest),
        block,
        FeatureMap(x.contiguous(memory_format=map_format(inner))),
        film,
        hidden_bias=sum_of(shift, None if block.conv1.bias is None else block.conv1.bias.float()),
        y_bias=sum_of(block.conv2.bias, None if shortcut is None else shortcut.bias),
        shortcut_weight=None if shortcut is None else shortcut.weight,
    )
    # The result takes the format of the sum's first operand in diffusers, which in training gives the shortcut a copy.
    channels_last = is_channels_last(x)
    if shortcut is not None:
        channels_last = is_channels_last(shortcut.weight) or (channels_last and not block.training)
    return y.values.contiguous(memory_format=map_format(channels_last))


def _in_parts(block: Any, x: Tensor, temb: Tensor | None, norm1: Norm, norm2: Norm) -> Tensor:
    """diffusers' formula, with each norm fused with as much after it as is plain."""
    resample = block.downsample if block.upsample is None else block.upsample
    if block.upsample is not None and x.shape[0] >= LARGE_BATCH:
        x = x.contiguous()
    hidden = _norm_then_conv(norm1, block.norm1, resample, block.conv1, FeatureMap(x), (None, None))
    film, shift = _conditioning(block, temb)
    dropout = None if drops_nothing(block.dropout) else block.dropout
    branch = _norm_then_conv(norm2, block.norm2, dropout, block.conv2, FeatureMap(hidden, bias=shift), film)
    x = x if resample is None else resample(x)
    if block.conv_shortcut is not None:
        x = block.conv_shortcut(x.contiguous() if block.training else x)
    return x + branch


def _norm_then_conv(norm: Norm, layer: Any, between: Any, conv_layer: Any, x: FeatureMap, film: Film) -> Tensor:
    if between is None and (y := norm_then_conv(norm, layer, conv_layer, x, film)) is not None:
        return y
    activated = layer.as_pytorch(x.values, norm, "silu", film, x.bias)
    return conv_layer(activated if between is None else between(activated))


def _conditioning(block: Any, temb: Tensor | None) -> tuple[Film, Tensor | None]:
    """The second norm's FiLM, and what is added before that norm."""
    if temb is None:
        return (None, None), None
    projected = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))
    return (projected.chunk(2, 1), None) if block.time_embedding_norm == "scale_shift" else ((None, None), projected)
