"""How a module runs: in plain PyTorch or fused, on which kernels, and how much of its forward pass it repeats."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmvto_fast.ops import BACKENDS
from mmvto_fast.ops.attention import cuda
from mmvto_fast.ops.quantize.api import check_quantize
from mmvto_fast.ops.torch_internals import CONV_METHOD, runs_more_than_forward

MODEL_BACKENDS = ("auto", *dict.fromkeys(name for names in BACKENDS.values() for name in names))
RECOMPUTE_LEVELS = ("none", "cheap", "block", "max")


@dataclass(frozen=True)
class Execution:
    backend: str = "auto"
    recompute: str = "cheap"
    quantize: str = "none"

    def __post_init__(self) -> None:
        if self.backend not in MODEL_BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(MODEL_BACKENDS)}, got {self.backend!r}")
        if self.recompute not in RECOMPUTE_LEVELS:
            raise ValueError(f"recompute must be one of {', '.join(RECOMPUTE_LEVELS)}, got {self.recompute!r}")
        check_quantize(self.quantize)

    @property
    def is_fused(self) -> bool:
        return self.backend != "reference"

    @property
    def reruns_blocks(self) -> bool:
        return self.recompute in ("block", "max")

    def backend_for(self, family: str) -> str:
        """A named backend applies to the ops that have it, and leaves the rest on `auto`."""
        return self.backend if self.backend in BACKENDS[family] else "auto"

    def attention_for(self, q: Tensor) -> str:
        """The model's `cuda` takes any dtype and head size, so attention that its kernels refuse stays on `auto`."""
        return "auto" if self.backend == "cuda" and cuda.refusal(q) else self.backend_for("attention")


def _as_shipped(owner: Any, name: str) -> tuple[Any, str, Any]:
    """With None for the function if it was patched before this package was imported."""
    function, home = getattr(owner, name), getattr(owner, "__module__", owner.__name__)
    if isinstance(function, FunctionType):
        is_own = function.__globals__["__name__"] == home and function.__code__.co_name == name
    else:
        is_own = isinstance(function, BuiltinFunctionType)
    return owner, name, function if is_own else None


# By class, the code that a fused op stands in for: who holds each function, its name, and the function.
_STOOD_IN_FOR: dict[type, list[tuple[Any, str, Any]]] = {
    nn.Conv2d: [_as_shipped(nn.Conv2d, "forward"), _as_shipped(nn.Conv2d, CONV_METHOD), _as_shipped(F, "conv2d")],
    nn.ConvTranspose2d: [_as_shipped(nn.ConvTranspose2d, "forward"), _as_shipped(F, "conv_transpose2d")],
    nn.Linear: [_as_shipped(nn.Linear, "forward"), _as_shipped(F, "linear")],
    nn.GroupNorm: [_as_shipped(nn.GroupNorm, "forward"), _as_shipped(F, "group_norm")],
    nn.SiLU: [_as_shipped(nn.SiLU, "forward"), _as_shipped(F, "silu")],
    nn.Dropout: [_as_shipped(nn.Dropout, "forward"), _as_shipped(F, "dropout")],
    nn.Sequential: [_as_shipped(nn.Sequential, "forward")],
}


def stands_in_for(kind: type, owner: type, name: str) -> None:
    """Our class `kind` does the work of this method too, as it is now."""
    _STOOD_IN_FOR[kind].append((owner, name, getattr(owner, name)))


def is_unpatched(kind: type) -> bool:
    return all(getattr(owner, name) is function for owner, name, function in _STOOD_IN_FOR[kind])


def has_own_method(module: nn.Module, name: str) -> bool:
    """Whether the instance overrides its class. Removing a Hugging Face hook leaves the class's own method there."""
    if name not in module.__dict__:
        return False
    method = module.__dict__[name]
    return getattr(method, "__self__", None) is not module or method.__func__ is not getattr(type(module), name)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling `module` would run `kind.forward` as it was shipped, and nothing else.

    Global module hooks do not count: profilers install them, and must see the code that runs without them.
    """
    if type(module) is not kind or runs_more_than_forward(module) or not is_unpatched(kind):
        return False
    return not any(has_own_method(module, name) for _, name, _ in _STOOD_IN_FOR[kind])


class Switchable(nn.Module):
    """A module with a plain PyTorch pass and a fused one over the same parameters."""

    execution = Execution()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("mmvto_fast."):
            inherited = [entry for base in cls.__bases__ for entry in _STOOD_IN_FOR.get(base, ())]
            _STOOD_IN_FOR[cls] = [(cls, "forward", cls.forward), *inherited]

    def configure(
        self, *, backend: str | None = None, recompute: str | None = None, quantize: str | None = None
    ) -> None:
        """Change the backend, the recompute level or the quantisation of this module and of all inside it."""
        given = {"backend": backend, "recompute": recompute, "quantize": quantize}
        execution = replace(self.execution, **{name: value for name, value in given.items() if value is not None})
        for module in self.modules():
            if isinstance(module, Switchable):
                module.execution = execution


def fused_by[Method: Callable[..., Any]](fused: Callable[..., Any]) -> Callable[[Method], Method]:
    """For a plain method: on any backend but "reference", `fused` runs in its place, unless that returns None."""

    def decorate(plain: Method) -> Method:
        @functools.wraps(plain)
        def method(module: Switchable, *args: Any, **kwargs: Any) -> Any:
            result = fused(module, *args, **kwargs) if module.execution.is_fused else None
            return plain(module, *args, **kwargs) if result is None else result

        return cast(Method, method)

    return decorate


def checkpointed[Method: Callable[..., Any]](block: Method) -> Method:
    """For a block's pass: from the `block` level up, the backward pass runs it again."""

    @functools.wraps(block)
    def run(module: Switchable, *args: Any, **kwargs: Any) -> Any:
        if module.execution.reruns_blocks:
            return checkpoint(block, module, *args, use_reentrant=False, **kwargs)
        return block(module, *args, **kwargs)

    return cast(Method, run)


def in_weight_precision(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """For layers on one vector a sample. Casting their weights would move more bytes than the matmul reads."""
    return contextlib.nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)
