"""Proves that a version of diffusers' `ResnetBlock2D.forward` computes the formula that we fuse.

It runs that function on symbols, which spell out what is done to them, for every combination of the block's settings.
Anything beyond the known formula, be it an op, an attribute or a question about a tensor, ends the proof.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

# From this batch size the block upsamples contiguous maps. It is the only question that it may ask of a tensor.
LARGE_BATCH = 64
# The values of `time_embedding_norm` that are proven, with and without a time embedding. VAE decoders use "group".
MODES = {True: ("default", "scale_shift"), False: ("default", "group")}


class _Strict:
    def __getattr__(self, name: str) -> NoReturn:
        raise NotImplementedError(f"it uses `{name}`")  # an AttributeError would let `getattr(x, name, None)` through

    def __eq__(self, other: object) -> NoReturn:
        raise NotImplementedError("it compares a value")

    def __bool__(self) -> NoReturn:
        raise NotImplementedError("it branches on a value")


@dataclass(frozen=True, eq=False)
class _BatchSize(_Strict):
    is_large: bool

    def __ge__(self, size: int) -> bool:
        if size != LARGE_BATCH:
            raise NotImplementedError("it branches on the batch size")
        return self.is_large


@dataclass(frozen=True, eq=False)
class _Symbol(_Strict):
    """A tensor, a number or a layer."""

    text: str
    shape: tuple[_BatchSize]

    def _then(self, op: str, *operands: Any) -> "_Symbol":
        texts = [operand.text if type(operand) is _Symbol else repr(operand) for operand in (self, *operands)]
        return _Symbol(f"{op}({', '.join(texts)})", self.shape)

    def __call__(self, x: Any) -> "_Symbol":
        return self._then("call", x)

    def __add__(self, other: Any) -> "_Symbol":
        return self._then("add", other)

    __radd__ = __add__

    def __mul__(self, other: Any) -> "_Symbol":
        return self._then("multiply", other)

    def __truediv__(self, other: Any) -> "_Symbol":
        return self._then("divide", other)

    def __getitem__(self, index: Any) -> "_Symbol":
        return self._then("index", index)

    def __iter__(self) -> NoReturn:
        raise NotImplementedError("it loops over a tensor")

    def contiguous(self) -> "_Symbol":
        return self

    def chunk(self, chunks: int, dim: int) -> list["_Symbol"]:
        return [self._then("chunk", chunks, dim, index) for index in range(chunks)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.chunk:
            raise NotImplementedError(f"it calls `{function.__name__}`")
        return cls.chunk(*args, **(kwargs or {}))


class _Block(_Strict):
    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise NotImplementedError(f"it sets `{name}`")


def _formula(block: Any, x: Any, temb: Any) -> Any:
    resample = next((layer for layer in (block.upsample, block.downsample) if layer is not None), lambda map_: map_)
    hidden = block.conv1(resample(block.nonlinearity(block.norm1(x))))
    if temb is not None:
        temb = block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))[:, :, None, None]
    if block.time_embedding_norm == "scale_shift":
        scale, shift = temb.chunk(2, 1)
        hidden = block.norm2(hidden) * (1 + scale) + shift
    else:
        hidden = block.norm2(hidden if temb is None else hidden + temb)
    stream = resample(x) if block.conv_shortcut is None else block.conv_shortcut(resample(x))
    return (stream + block.conv2(block.dropout(block.nonlinearity(hidden)))) / block.output_scale_factor


def objection_to(forward: Callable[..., Any]) -> str | None:
    """Why `forward` is not proven to be the formula, or None if it is."""
    leading = list(inspect.signature(forward).parameters.values())[1:3]
    if [(p.name, p.default) for p in leading] != [(name, inspect.Parameter.empty) for name in ("input_tensor", "temb")]:
        return "it takes other arguments"
    embeddings = [(mode, ["time_emb_proj"] * is_timed) for is_timed, modes in MODES.items() for mode in modes]
    resamplers: list[list[str]] = [[], ["upsample"], ["downsample"]]
    cases: Iterable[Any] = itertools.product(embeddings, resamplers, ([], ["conv_shortcut"]), *[(False, True)] * 3)
    for (mode, projection), resampler, shortcut, skip_time_act, training, is_large in cases:
        shape = (_BatchSize(is_large),)
        names = ["norm1", "conv1", "norm2", "dropout", "conv2", "nonlinearity", "output_scale_factor"]
        absent = dict.fromkeys(("time_emb_proj", "upsample", "downsample", "conv_shortcut"))
        parts = absent | {name: _Symbol(name, shape) for name in names + projection + resampler + shortcut}
        block = _Block(time_embedding_norm=mode, skip_time_act=skip_time_act, training=training, **parts)
        inputs = block, _Symbol("x", shape), _Symbol("temb", shape) if projection else None
        try:
            if forward(*inputs).text != _formula(*inputs).text:
                return "it computes another formula"
        except Exception as error:  # other people's code, on operands that it was not written for
            return str(error)
    return None
