"""What each private op costs, as the op itself declares it. A formula reads the op's arguments by name.

FLOPs go to `torch.utils.flop_counter`. Traffic is the bytes that an op moves beyond its matmuls' operands and results;
an op with no FLOPs that declares none reads each argument and writes each result once.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

Formula = Callable[[Any], int]  # takes the arguments as attributes, and the op's result as `out_val`

_COUNTER = "torch.utils.flop_counter"
TRAFFIC: dict[Any, Callable[..., int]] = {}  # by op; called as the FLOP counter calls its formulas
_FLOPS: dict[Any, Callable[..., int]] = {}


def declare(op: Any, parameters: Sequence[str], flops: Formula | None, traffic: Formula | None) -> None:
    def by_name(formula: Formula) -> Callable[..., int]:
        return lambda *args, **named: formula(SimpleNamespace(**dict(zip(parameters, args, strict=False)), **named))

    if traffic is not None:
        TRAFFIC[op] = by_name(traffic)
    if flops is not None:
        _FLOPS[op] = by_name(flops)
        if _COUNTER in sys.modules:
            sys.modules[_COUNTER].flop_registry.update(_FLOPS)


def nbytes(*tensors: Tensor | None) -> int:
    """Of one pass over each. An expanded tensor counts what it holds."""
    return sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors if x is not None)


class _WhenCounterIsImported:
    """The counter imports Triton, which importing an op must not. So the formulas wait for whoever imports it."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _COUNTER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            module.flop_registry.update(_FLOPS)

        spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _WhenCounterIsImported())
