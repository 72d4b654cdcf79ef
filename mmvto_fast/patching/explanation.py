"""`explain`: what ran fused in one call of a model, what did not and why, and what that saves."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from mmvto_fast.nn.execution import Switchable
from mmvto_fast.ops.torch_internals import TorchDispatchMode, tree_leaves
from mmvto_fast.patching.acceleration import COMPILE_INSTEAD
from mmvto_fast.patching.diffusers_block import FusedResnetBlock, obstacle_in
from mmvto_fast.patching.swapped_norm import FusedGroupNorm

_OUR_CONVS = ("conv_forward", "int8_forward", "library_conv")
_OUR_OPS = {"adaln_forward": "adaLN", "gelu": "GELU", "heads_forward": "q/k norm", "attention_forward": "attention"}
_OUR_OPS["ragged_attention_forward"] = "attention"
_NEEDS_COMPILER = "only the torch.compile backend"


class Finding(NamedTuple):
    what: str
    outcome: str
    where: str  # a module's name


@dataclass(frozen=True, repr=False)
class Explanation:
    """Printed, it is a table. The bytes are those saved for backward, without the parameters."""

    findings: list[Finding]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        places = defaultdict(list)
        for what, outcome, where in self.findings:
            places[what, outcome].append(where)
        rows = [(str(len(found)), *key, found[0]) for key, found in sorted(places.items())]
        rows = [("calls", "op", "ran as", "such as"), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.findings else []
        share = f" ({self.bytes_after / self.bytes_before:.0%})" if self.bytes_before else ""
        lines.append(f"saved for backward: {self.bytes_before:,} bytes before, {self.bytes_after:,} after{share}")
        if not self.findings or any(_NEEDS_COMPILER in finding.outcome for finding in self.findings):
            lines.append(COMPILE_INSTEAD)
        return "\n".join(lines)


_listeners: list[list[Finding]] = []


def note(findings: list[Finding]) -> None:
    """Each compiled graph calls this as it runs."""
    for listener in _listeners:
        listener += findings


def explain(model: nn.Module, *args: Any, **kwargs: Any) -> Explanation:
    """Run `model(*args, **kwargs)` forward, as it is and as plain PyTorch, and return a table to print.

    The model may be plain, accelerated, or compiled with `backend="mmvto_fast"`. Call this under the autocast and in
    the mode that you train in. Nothing is kept for backward, and buffers and the random state stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    watcher = _Watcher(model)
    compiled: list[Finding] = []
    _listeners.append(compiled)
    try:
        after = _saved_bytes(model, args, kwargs)
    finally:
        _listeners.pop()
    with torch.compiler.set_stance("force_eager"):
        if not compiled:
            with watcher.watching():
                _saved_bytes(model, args, kwargs)
        with _as_plain_pytorch(model):
            before = _saved_bytes(model, args, kwargs)
    return Explanation(compiled or watcher.findings, before, after)


def _saved_bytes(model: nn.Module, args: Any, kwargs: Any) -> int:
    """A storage counts once. Dropping each at once lets a model be explained that would not fit."""
    seen = weakref.WeakSet(x.untyped_storage() for x in model.parameters() if type(x) is nn.Parameter)
    total, buffers = 0, [(buffer, buffer.clone()) for buffer in model.buffers()]

    def count(tensor: Tensor) -> None:
        nonlocal total
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            total += storage.nbytes()

    tensors = (*model.parameters(), *(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)))
    counting = torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing)
    try:
        with torch.random.fork_rng({x.device for x in tensors if x.is_cuda}), torch.enable_grad(), counting:
            model(*args, **kwargs)
    finally:
        with torch.no_grad():
            for buffer, values in buffers:
                buffer.copy_(values)
    return total


@contextlib.contextmanager
def _as_plain_pytorch(model: nn.Module) -> Iterator[None]:
    before = {module: vars(module).get("execution") for module in model.modules() if isinstance(module, Switchable)}
    for module in before:
        module.execution = replace(module.execution, backend="reference")
    try:
        yield
    finally:
        for module, execution in before.items():
            del module.execution
            if execution is not None:
                module.execution = execution


class _Watcher(TorchDispatchMode):
    """Sees the ops of an eager call. Global module hooks tell it where they run, and do not stop a fusion."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.findings: list[Finding] = []
        self._names = {module: name or "the model" for name, module in model.named_modules()}
        self._stack, self._awaits_conv = [model], False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def enter(module: nn.Module, _: Any) -> None:
            self._stack.append(module)
            self._awaits_conv = False

        def leave(*_: Any) -> None:
            self._stack.pop()
            self._awaits_conv = False

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, module = op.overloadpacket.__name__, self._stack[-1]
        where = self._names.get(module, type(module).__name__)
        if op.namespace != "mmvto_fast":
            if name == "native_group_norm":
                self.findings.append(Finding("GroupNorm", f"not fused: {_why_pytorch(module)}", where))
            elif name == "native_layer_norm":
                self.findings.append(Finding("LayerNorm", f"not fused: {_NEEDS_COMPILER} fuses it", where))
        elif name == "norm_forward":
            self._awaits_conv = has_silu = args[-2]
            reason = "no plain 3×3 or 1×1 conv is next" if has_silu else self._why_alone()
            self.findings.append(Finding("GroupNorm" + " + SiLU" * has_silu, f"our kernel; {reason}", where))
        elif name in _OUR_CONVS and self._awaits_conv:
            self.findings[-1], self._awaits_conv = Finding("GroupNorm + SiLU + conv", "fused", where), False
        elif name in _OUR_OPS:
            self.findings.append(Finding(_OUR_OPS[name], "fused", where))
        return op(*args, **(kwargs or {}))

    def _why_alone(self) -> str:
        parent = self._stack[-2]
        if isinstance(parent, FusedResnetBlock):
            return obstacle_in(parent) or "its block is called in an unusual way"
        return f"{_NEEDS_COMPILER} sees what follows"


def _why_pytorch(module: nn.Module) -> str:
    if isinstance(module, FusedGroupNorm):
        return "its backend is reference" if not module.execution.is_fused else "it is patched, or not on plain floats"
    return "not accelerated" if type(module) is nn.GroupNorm else f"{_NEEDS_COMPILER} reaches it"
