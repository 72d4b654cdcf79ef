"""What `accelerate` turns an `nn.GroupNorm` into, and the fusions that the modules around it share.

One rule keeps other people's models right: code that we do not run ourselves, be it a hook, a wrapper or the next
layer, receives the dtype and the memory format that it received from PyTorch's own norm.
"""

import copy
import functools
from dataclasses import replace
from typing import Any, Literal, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from mmvto_fast.nn.execution import is_plain, is_unpatched, stands_in_for
from mmvto_fast.nn.fused import Film, conv_for
from mmvto_fast.nn.norm import FiLMGroupNorm
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.norm.api import NORM, Norm, film_group_norm
from mmvto_fast.ops.tensors import is_channels_last, is_ordinary, map_format
from mmvto_fast.ops.torch_internals import is_transformed

_CUDA_NORM_KEEPS_FORMAT = torch.__version__ >= "2.15"  # which compares as a version
_UPCASTS = ("float", "contiguous")
_MAP_TO_WEIGHT = 8  # where transposing starts to pay; measured on a Zen 5 with diffusers' DDPM, SD UNet and SD VAE


class FusedGroupNorm(FiLMGroupNorm):
    """An `nn.GroupNorm` in its constructor, its call and its result, that runs on our kernels where they apply."""

    activation = None
    keeps_dtype = False  # under CUDA's autocast, which makes the plain norm's result fp32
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
        if x.is_cuda and torch.is_autocast_enabled("cuda") and not self.keeps_dtype:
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
        return in_best_format(conv._replace(norm_backend=norm.backend), layer.weight, x)


class FusedNormSubclass(FusedGroupNorm):
    """Goes before a subclass of `nn.GroupNorm` that is the plain norm between casts, as `GroupNorm32` is."""

    original: Any
    fused: Any  # the class that was made for it

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        norm = self.settings_for(args[0]) if len(args) == 1 and not kwargs else None
        return self.original.forward(self, *args, **kwargs) if norm is None else self.as_pytorch(args[0], norm, None)

    def settings_for(self, x: Any) -> Norm | None:
        return super().settings_for(x) if is_unpatched(self.fused) else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A class that is made at run time cannot be pickled by name, so loading makes it again."""
        return _new_norm, (self.original, self.keeps_dtype), self.__getstate__()


def fused_subclass(norm: nn.GroupNorm) -> type[nn.Module] | None:
    """None unless its `forward` is proven. A symbolic trace fails at any question about a tensor, so it sees all."""
    kind: Any = type(norm)
    plain = nn.GroupNorm(1, 1, device="meta")
    if kind.forward is nn.GroupNorm.forward:
        return _fused_subclass(kind, kind.forward, False)
    if vars(norm).keys() - vars(plain).keys():  # its `forward` could depend on them
        return None
    probe, casts_back = copy.copy(norm), set()
    for probe.training in (False, True):
        try:
            casts_back.add(_casts_back(fx.Tracer().trace(probe), norm))
        except Exception:  # other people's code, on operands that it was not written for
            return None
    return _fused_subclass(kind, kind.forward, True) if casts_back == {True} else None


def _casts_back(graph: fx.Graph, norm: nn.GroupNorm) -> bool:
    """Whether it is `group_norm` with the module's own settings, on casts of its operands, cast back to x's dtype."""

    def source(node: Any) -> Any:
        is_cast = isinstance(node, fx.Node) and node.op == "call_method" and node.target in _UPCASTS
        return source(node.args[0]) if is_cast else node.target if getattr(node, "op", "") == "get_attr" else node

    calls = [node for node in graph.nodes if node.op not in ("get_attr", "output") and source(node) is node]
    match calls:
        case [x, call, *dtype, cast] if call.target is F.group_norm and len(dtype) < 2:
            pass
        case _:
            return False
    given = dict(zip(("input", "num_groups", "weight", "bias", "eps"), call.args, strict=False)) | call.kwargs
    affine = {name: None if getattr(norm, name) is None else name for name in ("weight", "bias")}
    is_plain = {name: source(value) for name, value in given.items()} == {
        "input": x,
        "num_groups": norm.num_groups,
        **affine,
        "eps": norm.eps,
    }
    has_dtype = all(node.target is getattr and node.args == (x, "dtype") for node in dtype)
    is_cast = cast.target in ("to", "type", "type_as") and [*cast.args, *cast.kwargs.values()] == [
        call,
        *(dtype or [x]),
    ]
    return is_plain and has_dtype and is_cast and list(graph.nodes)[-1].args == (cast,)


@functools.cache
def _fused_subclass(original: type[nn.Module], forward: Any, keeps_dtype: bool) -> type[nn.Module]:
    members = {"original": original, "keeps_dtype": keeps_dtype, "__init__": original.__init__, "__module__": __name__}
    fused: Any = type(original.__name__, (FusedNormSubclass, original), members)
    fused.fused = fused
    stands_in_for(fused, original, "forward")
    return fused


def _new_norm(original: Any, keeps_dtype: bool) -> nn.Module:
    return object.__new__(_fused_subclass(original, original.forward, keeps_dtype))


def is_plain_norm(module: Any) -> bool:
    return is_plain(
        module, getattr(module, "fused", FusedGroupNorm) if isinstance(module, FusedNormSubclass) else FusedGroupNorm
    )


def in_best_format(conv: Conv, weight: Tensor, x: Tensor) -> Conv:
    """Tensor cores and 16-bit CPU kernels convolve channels-last, and transpose both maps of each pass of any other
    conv: twelve copies a block, against the two that this choice costs. On a CPU it also costs slow transposes of the
    weights, which only a far larger 16-bit map repays. A compiled graph does not ask, or each size would need one."""
    if conv.backend != "library" or is_channels_last(x) or not x.is_cpu or is_channels_last(weight):
        return conv._replace(channels_last=True)
    is_large = torch.compiler.is_compiling() or x.numel() > _MAP_TO_WEIGHT * weight.numel()
    return conv._replace(channels_last=conv.dtype != torch.float32 and is_large)


def stays_channels_last(x: Tensor) -> bool:
    """Whether `nn.GroupNorm(x)` is channels-last. PyTorch's CUDA kernel keeps that format from version 2.15."""
    return (x.is_cpu or _CUDA_NORM_KEEPS_FORMAT) and is_channels_last(x)


def drops_nothing(module: Any) -> bool:
    return is_plain(module, nn.Dropout) and not (module.training and module.p > 0)
