"""What the two attention ops' benchmarks share: the operands, the check, and the count of FLOPs.

TFLOP/s counts the keys that are present, for every contender: 4 · D for each query and key forward, 10 · D backward.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.bench import trials
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.ops.attention import attention_backend, flash_attn, sdpa
from mmvto_fast.ops.attention.api import Form
from mmvto_fast.ops.tensors import dtype_name

HOLD_EVERY_SCORE = ("eager", "torch.compile", "ours, reference")
_FLOPS_PER_PAIR = {trials.FORWARD: 4, trials.BACKWARD: 10, trials.BOTH: 14}
_ORACLE_SCORES = 2**24  # held at once


class Entry(NamedTuple):
    """How a contender runs a case."""

    function: trials.Function
    # From the case's operands to the function's, outside the timing. It only selects and joins, so it also says what
    # the function's gradients must be.
    arrange: Callable[..., Sequence[Tensor]] = lambda *operands: operands
    facts: dict[str, Any] | None = None
    zeros: bool = True  # whether absent garments count as zero keys, or are masked


@dataclass(frozen=True)
class AttentionCase(trials.Case):
    """q of `shape` [B, L, H, D], and spans of `keys` keys, or of L. `heads_first` stores them in SDPA's order."""

    family = "attention"

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = False
    keys: int | None = None

    def __post_init__(self) -> None:
        if len(self.shape) != 4:
            raise ValueError(f"the shape must be batch × tokens × heads × head size, got {list(self.shape)}")
        if self.span < 2:
            raise ValueError("with one key, q has no gradient to check: give at least 2")

    def __str__(self) -> str:
        name = f"{'×'.join(map(str, self.shape))} {dtype_name(self.dtype)}{' heads-first' * self.heads_first}"
        return name if self.span == self.shape[1] else f"{name}, {self.span} keys"

    @property
    def span(self) -> int:
        return self.keys or self.shape[1]

    @abc.abstractmethod
    def key_shapes(self) -> Sequence[tuple[int, ...]]:
        """Of each operand after q, without the heads and the head size."""

    @abc.abstractmethod
    def attended_keys(self) -> int:
        """Over the whole batch."""

    @abc.abstractmethod
    def formula(self, *operands: Tensor, zeros: bool) -> Tensor: ...

    @abc.abstractmethod
    def entry(self, contender: str, q: Tensor, k: Tensor) -> Entry: ...

    def operands(self, device: torch.device) -> list[Tensor]:
        heads, head_size = self.shape[2:]
        leading = [self.shape[:2], *self.key_shapes()]
        if not self.heads_first:
            return trials.random_tensors([(*sizes, heads, head_size) for sizes in leading], self.dtype, device)
        stored = trials.random_tensors([(b, heads, *rest, head_size) for b, *rest in leading], self.dtype, device)
        return [tensor.movedim(1, -2) for tensor in stored]

    def stored_keys(self) -> int:
        return sum(map(math.prod, self.key_shapes())) // 2

    def bytes_needed(self, contender: str) -> int:
        """Each operand, an arranged copy and their gradients, perhaps in fp32; the scores likewise, where held."""
        batch, queries, heads, head_size = self.shape
        values = (2 * batch * queries + 2 * self.stored_keys()) * heads * head_size
        scores = queries * self.stored_keys() * heads * (contender in HOLD_EVERY_SCORE)
        return values * (4 * self.dtype.itemsize + 8) + scores * 5 * self.dtype.itemsize

    def checked_call(self, contender: str, passes: str, device: torch.device) -> trials.Trial:
        """The last head is checked. A dense peer gives absent keys a gradient, so of a peer's only q's is."""
        operands = _operands(self, device)
        entry = self.entry(contender, *operands[:2])
        inputs = [tensor.detach().requires_grad_() for tensor in entry.arrange(*operands)]
        call = trials.timed_call(entry.function, inputs, passes)
        out, *gradients = _truth(self, device, entry.zeros)
        results = [_last_head(result) for result in call()[: None if is_ours(contender) else 2]]
        error = trials.checked_error(contender, results, [out, *entry.arrange(*gradients)], self.dtype)
        flops = _FLOPS_PER_PAIR[passes] * math.prod(self.shape[1:]) * self.attended_keys()
        return trials.Trial(call, (entry.facts or {}) | {"error": error, "flops": flops})


def backend_facts(contender: str, q: Tensor, k: Tensor, form: Form) -> dict[str, Any]:
    """The backend behind one of our contenders, and which of a library's kernels it calls."""
    backend = trials.named_backend(contender, functools.partial(attention_backend, q, form=form))
    if backend == "sdpa":
        return {"backend": backend, "kernel": sdpa.kernel_name(q, k.flatten(1, -3), k.flatten(1, -3))}
    if backend == "flash_attn":
        return {"backend": backend, "kernel": f"version {flash_attn.version_for(q)}"}
    return {"backend": backend}


def _last_head(tensor: Tensor) -> Tensor:
    return tensor[..., -1:, :]


@functools.lru_cache(maxsize=1)
def _operands(case: AttentionCase, device: torch.device) -> list[Tensor]:
    return case.operands(device)


@functools.lru_cache(maxsize=2)
def _truth(case: AttentionCase, device: torch.device, zeros: bool) -> list[Tensor]:
    """The last head's result and gradients, a few queries at a time so that any length fits."""
    operands = _operands(case, device)
    leaves = [_last_head(x).to(trials.oracle_dtype(case.dtype), copy=True).requires_grad_() for x in operands]
    grad_out = _last_head(trials.output_gradient(operands[0])).to(leaves[0].dtype)
    step = max(1, _ORACLE_SCORES // case.stored_keys())
    outputs = []
    for start in range(0, case.shape[1], step):
        out = case.formula(leaves[0][:, start : start + step], *leaves[1:], zeros=zeros)
        out.backward(grad_out[:, start : start + step])
        outputs.append(out.detach())
    return [torch.cat(outputs, 1), *(leaf.grad for leaf in leaves if leaf.grad is not None)]
