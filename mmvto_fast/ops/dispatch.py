"""From a call to its kernel: the choice of backend, and the private ops that hide each launch from tracers."""

import collections
import contextlib
import functools
import importlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import Tensor

from mmvto_fast.ops import auto_table, costs
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import check_memory, dtype_name
from mmvto_fast.ops.torch_internals import (
    TRACING_TENSORS,
    below_autograd,
    constant_when_traced,
    in_forward_mode_ad,
    true_unless_known,
)

# The `paper` queries at 1024×512 and batch 1. Well below this, a launch costs as much as the work.
_LARGE_ELEMENTS = 2**22
_LIBRARY = torch.library.Library("mmvto_fast", "DEF")


class Backend(Protocol):
    def refusal(self, like: Tensor, /) -> str | None:
        """Why it cannot serve a call whose main tensor is `like`, or None if it can."""


class Family[B: Backend]:
    """The backends of some related ops. Every family also has "reference", plain PyTorch, which never refuses."""

    def __init__(self, name: str, backends: Mapping[str, B]) -> None:
        self.name, self.backends = name, backends
        self.names = tuple(dict.fromkeys(("reference", *backends)))

    def select(
        self,
        requested: str,
        like: Tensor,
        form: str = "",
        dtype: torch.dtype | None = None,
        unfit: Mapping[str, str] | None = None,
    ) -> str:
        """Name the backend that serves a call whose main tensor is `like`, or raise if the named one cannot.

        `auto` takes the first in the table that can. `form` tells the family's ops apart, `dtype` is the one that the
        call computes in if that is not `like`'s, and `unfit` has the caller's own reasons against some backends.
        """
        if requested != "auto" and requested not in self.names:
            raise ValueError(f"backend must be one of auto, {', '.join(self.names)}, got {requested!r}")
        listed = setting("backends", self.name, like, form, dtype) or () if requested == "auto" else (requested,)
        for name in listed:
            if name not in self.names:
                raise ValueError(f"each backend in the auto table must be one of {', '.join(self.names)}, got {name!r}")
            if name == "reference":
                return name
            reason = unfit[name] if unfit and name in unfit else self.backends[name].refusal(like)
            if reason is None:
                return name
            if requested != "auto":
                raise ValueError(f"backend {name!r} cannot serve this call: {reason}")
        return "reference"


def cpu_refusal(like: Tensor) -> str | None:
    return None if like.is_cpu or like.is_meta else f"it needs cpu tensors, got {like.device.type}"


def cuda_refusal(like: Tensor) -> str | None:
    if not like.is_cuda:
        return None if like.is_meta else f"it needs cuda tensors, got {like.device.type}"
    if not C.CUDA_ARCHITECTURES:
        return "mmvto_fast was built without its CUDA kernels; install it again with nvcc on the PATH"
    return None


def triton_refusal(like: Tensor) -> str | None:
    if like.is_cuda or like.is_meta or type(like) in TRACING_TENSORS:  # nothing is launched on the last two
        return None
    if not like.is_cpu:
        return f"it needs CUDA tensors, got {like.device.type}"
    if os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs CUDA tensors, or TRITON_INTERPRET=1 for tensors on the CPU"
    return None


def triton_launcher(module: str, name: str) -> Callable[..., Any]:
    """A function of `kernels/`, imported at its first call: importing an op must not import Triton."""
    load = functools.cache(lambda: getattr(importlib.import_module(f"mmvto_fast.kernels.{module}"), name))
    return lambda *arguments: load()(*arguments)


def setting(name: str, family: str, like: Tensor, form: str = "", dtype: torch.dtype | None = None) -> Any:
    """The auto table's setting for a call whose main tensor is `like`, or None."""
    # Looking at the size would make torch.compile specialise on it, so it is only done for tables that ask.
    size = size_class(like) if _asks_size(family) else ""
    return _look_up(name, family, like.device, like.dtype if dtype is None else dtype, form, size)


def size_class(like: Tensor) -> str:
    is_large = like.numel() >= _LARGE_ELEMENTS
    return "large" if (true_unless_known(is_large) if torch.compiler.is_compiling() else is_large) else "small"


@functools.cache
def architecture_name(device: torch.device) -> str:
    """Such as "sm_90" for a GPU; the device type otherwise."""
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else device.type


@functools.cache
def instruction_set_name() -> str:
    """The best of this processor's instructions for matmuls."""
    has = torch.cpu.get_capabilities()
    return next((name for name in ("amx_bf16", "avx512_bf16", "avx512_f", "avx2") if has.get(name)), "other")


@contextlib.contextmanager
def overriding(*rules: auto_table.Rule) -> Iterator[None]:
    """Put these rules before all others for a while. Graphs that are already compiled keep their choices."""
    before = list(_rules)
    try:
        _use_rules([*rules, *before])
        yield
    finally:
        _use_rules(before)


def _use_rules(rules: list[auto_table.Rule]) -> None:
    _rules[:] = rules
    _first_setting.cache_clear()
    _mentions_size.cache_clear()


# torch.compile would trace through a cache, so each has a plain function in front.
@constant_when_traced
def _asks_size(family: str) -> bool:
    return _mentions_size(family)


@functools.cache
def _mentions_size(family: str) -> bool:
    return any("size" in rule and fnmatchcase(family, rule.get("family", "*")) for rule in _rules)


@constant_when_traced
def _look_up(name: str, family: str, device: torch.device, dtype: torch.dtype, form: str, size: str) -> Any:
    arch = architecture_name(device)
    return _first_setting(name, family, arch, instruction_set_name() if arch == "cpu" else "", dtype, form, size)


@functools.cache
def _first_setting(name: str, family: str, arch: str, isa: str, dtype: torch.dtype, form: str, size: str) -> Any:
    call = dict(zip(auto_table.CONDITIONS, (family, arch, isa, dtype_name(dtype), form, size), strict=True))
    for rule in _rules:
        if name in rule and all(fnmatchcase(value, rule.get(key, "*")) for key, value in call.items()):
            return tuple(rule[name]) if isinstance(rule[name], list) else rule[name]
    return None


_rules = [*auto_table.users_rules(), *auto_table.committed_rules()]


def private_op[**P, R](
    fake: Callable[..., Any],
    flops: costs.Formula | None = None,
    traffic: costs.Formula | None = None,
    mutates: tuple[str, ...] = (),
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Turn an annotated function that launches kernels into `torch.ops.mmvto_fast.<its name>`.

    `fake` only allocates the results, for tracers; `costs` describes `flops` and `traffic`. The dispatcher fills in
    autograd's zero tensors and negated views, so the function sees plain memory. `torch.library.custom_op` does the
    same at twice the cost a call.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        name, parameters = function.__name__.lstrip("_"), list(inspect.signature(function).parameters)

        def checked(*arguments: Any) -> Any:
            for parameter, value in zip(parameters, arguments, strict=True):
                if isinstance(value, Tensor):
                    check_memory(parameter, value)
            with below_autograd():
                return function(*arguments)  # type: ignore[call-arg]

        schema = torch.library.infer_schema(function, mutates_args=mutates)
        _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, checked, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mmvto_fast::{name}", fake, lib=_LIBRARY)
        op = getattr(torch.ops.mmvto_fast, name)
        costs.declare(op, parameters, flops, traffic)
        return op.default

    return register


def inputs_of(function: type[torch.autograd.Function]) -> Any:
    """A named tuple of a Function's arguments, each None by default: for `needs_input_grad`, and for the gradients."""
    names = list(inspect.signature(function.forward).parameters)[1:]
    return collections.namedtuple(f"{function.__name__}Inputs", names, defaults=[None] * len(names))


def distinct(tensors: Iterable[Any]) -> Iterable[Any]:
    """For a Function's operands. torch.compile cannot trace one that is given a tensor twice, as when k is v."""
    return [None if x is None else x.view_as(x) for x in tensors] if torch.compiler.is_compiling() else tensors


def first_derivative_only(op: str) -> None:
    """Call from a fused backward pass, which records no graph: a second derivative through it would silently be 0."""
    if torch.is_grad_enabled() or in_forward_mode_ad():
        route = "create_graph=True" if torch.is_grad_enabled() else "forward-mode AD over the backward pass"
        raise RuntimeError(f'{op} has no second derivative, so {route} needs backend="reference"')
