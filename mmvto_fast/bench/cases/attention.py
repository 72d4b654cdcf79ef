"""garment_cross_attention and kv_concat_attention.

The dense peers attend to every garment slot, with the absent ones set to 0 beforehand. The peers that skip cannot count
zero keys, so they compute absent="masked", a little less work than our absent="zeros". Block masks, packing and offsets
are prepared outside the timing. FLOPs count the keys that are present, for every contender.
"""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.case import ORACLE, Case, OpCase, Trial
from mmvto_fast.bench.cases import attention_peers as peers
from mmvto_fast.bench.check import BACKWARD, BOTH, FORWARD, Function, Results, output_gradients
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.ops import attention
from mmvto_fast.ops.attention import flash_attn, sdpa
from mmvto_fast.ops.attention.backends import ATTENTION
from mmvto_fast.ops.attention.reference import reference_attention

HOLD_EVERY_SCORE = ("eager", "torch.compile", "ours, reference")
_MATMULS = {FORWARD: 2, BACKWARD: 5, BOTH: 7}
_CHECKED_HEADS = (..., slice(-2, None), slice(None))  # the last two
_ORACLE_SCORES = 2**23  # held at once for a head


@dataclass(frozen=True)
class AttentionCase(OpCase):
    """q of `shape` [B, L, H, D], and spans of `keys` keys, or of L. `heads_first` stores them in SDPA's order."""

    family = ATTENTION

    heads_first: bool = False
    keys: int | None = None

    def __post_init__(self) -> None:
        if len(self.shape) != 4:
            raise ValueError(f"the shape must be batch × tokens × heads × head size, got {list(self.shape)}")
        if self.span < 2:
            raise ValueError("with one key, q has no gradient to check: give at least 2")

    def __str__(self) -> str:
        name = f"{super().__str__()}{' heads-first' * self.heads_first}"
        return name if self.span == self.shape[1] else f"{name}, {self.span} keys"

    @property
    def span(self) -> int:
        return self.keys or self.shape[1]

    def stored_keys(self) -> int:
        """Over the whole batch."""
        return sum(math.prod(shape[:-2]) for name, shape in self.shapes().items() if name.startswith("k"))

    def attended_keys(self) -> int:
        return self.stored_keys()

    def stored(self, name: str, values: Tensor) -> Tensor:
        return values.movedim(-2, 1).contiguous().movedim(1, -2) if self.heads_first else values

    def work(self, passes: str) -> dict[str, float]:
        return {"flops": 2 * _MATMULS[passes] * math.prod(self.shape[1:]) * self.attended_keys()}

    def contenders(self, device: torch.device) -> list[str]:
        return super().contenders(device) + peers.sdpa_peers(device, self.dtype)

    def bytes_needed(self, contender: str) -> int:
        scores = math.prod(self.shape[1:3]) * self.stored_keys() * (contender in HOLD_EVERY_SCORE)
        return super().bytes_needed(contender) + 5 * self.dtype.itemsize * scores

    def backend_facts(self, requested: str, device: torch.device) -> dict[str, str]:
        """With which of a library's kernels it calls."""
        facts = super().backend_facts(requested, device)
        if facts["backend"] == "sdpa":
            q, k, *_ = self.inputs(device).values()
            return facts | {"kernel": sdpa.kernel_name(q, k.flatten(1, -3), k.flatten(1, -3))}
        if facts["backend"] == "flash_attn":
            return facts | {"kernel": f"version {flash_attn.version_for(self.like(device))}"}
        return facts

    def start(self, contender: str, passes: str, device: torch.device) -> Iterator[Trial]:
        """A dense peer gives absent keys a gradient, so of a peer's gradients only q's is checked."""
        for trial in super().start(contender, passes, device):
            checked = itertools.islice(trial.results.items(), None if is_ours(contender) else 2)
            yield trial._replace(results={name: result[_CHECKED_HEADS] for name, result in checked})

    def reference(self, contender: str, device: torch.device) -> Results:
        """A few queries at a time, so that any length fits."""
        inputs, dtype = self.inputs(device), self.oracle_dtype if contender == ORACLE else self.dtype
        q, *others = leaves = [x[_CHECKED_HEADS].to(dtype, copy=True).requires_grad_() for x in inputs.values()]
        grad_out = output_gradients([inputs["q"]])[0][_CHECKED_HEADS].to(dtype)
        outputs, grads = [], [torch.zeros_like(leaf, dtype=torch.float64) for leaf in leaves]
        queries = max(1, _ORACLE_SCORES // max(1, self.stored_keys()))
        for some, incoming in zip(q.split(queries, 1), grad_out.split(queries, 1), strict=True):
            outputs.append(self.formula(some, *others))
            shares = torch.autograd.grad(outputs[-1], leaves, incoming, materialize_grads=True)
            grads = [grad + share for grad, share in zip(grads, shares, strict=True)]
        gradients = {f"grad of {name}": grad for name, grad in zip(inputs, grads, strict=True)}
        return {"output 0": torch.cat(outputs, 1).detach(), **gradients}


@dataclass(frozen=True)
class GarmentCase(AttentionCase):
    """An outfit has a 1 for each garment slot that is present. The samples wear the `outfits` in turn."""

    op = "garment_cross_attention"
    form = "garments"

    outfits: tuple[str, ...] = ("110",)
    packed: bool = False  # k and v hold the present garments only, as in the model
    absent: Any = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        given = ",".join(self.outfits)
        if not re.fullmatch(r"[01]+(,[01]+)*", given) or len(set(map(len, self.outfits))) > 1:
            raise ValueError(f"outfits must be rows of 0 and 1 of one length, such as 110,001, got {given!r}")
        if len(self.outfits) > self.shape[0]:
            raise ValueError(f"{len(self.outfits)} outfits are too many for a batch of {self.shape[0]}")

    def __str__(self) -> str:
        first = self.outfits[0]
        if len(self.outfits) == 1 and "01" not in first:
            return f"{super().__str__()}, {first.count('1')} of {len(first)} garments"
        return f"{super().__str__()}, garments {' '.join(self.outfits)}"

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached tensors, which would go to another process through shared memory."""
        return asdict(self)

    @functools.cached_property
    def present(self) -> Tensor:
        outfits = itertools.islice(itertools.cycle(self.outfits), self.shape[0])
        return torch.tensor([[slot == "1" for slot in outfit] for outfit in outfits])

    @functools.cached_property
    def selection(self) -> Tensor:
        """`present`, or the slots of the packed garments."""
        slots = self.present.flatten().cumsum(0).view_as(self.present) - 1
        return slots.where(self.present, -1) if self.packed else self.present

    def attended_keys(self) -> int:
        return self.span * int(self.present.sum())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        garments = (int(self.present.sum()),) if self.packed else (self.shape[0], len(self.outfits[0]))
        return {"q": self.shape} | dict.fromkeys("kv", (*garments, self.span, *self.shape[2:]))

    def stored(self, name: str, values: Tensor) -> Tensor:
        if values.dim() == 5:
            values[~self.present] = 0
        return super().stored(name, values)

    def formula(self, *inputs: Any) -> Tensor:
        q, k, v = inputs
        return reference_attention(q, k, v, self.selection, self.absent == "zeros")

    def fused(self, backend: str, *inputs: Any) -> Tensor:
        q, k, v = inputs
        op = attention.packed_garment_attention if self.packed else attention.garment_cross_attention
        return op(q, k, v, self.selection, absent=self.absent, backend=backend)

    def contenders(self, device: torch.device) -> list[str]:
        return [*super().contenders(device), "ours, packed", *peers.SKIPPING_PEERS * (device.type == "cuda")]

    def as_run_by(self, contender: str) -> Case:
        if contender.startswith("varlen"):
            return replace(self, packed=True, absent="masked", heads_first=False)
        if contender == "flex":
            return replace(self, absent="masked")
        return replace(self, packed=True) if contender == "ours, packed" else self

    def peer(self, contender: str, inputs: Results) -> Function:
        if contender.startswith("varlen"):
            return peers.varlen_peer(contender, inputs["q"], self.present, self.span)
        if contender == "flex":
            attend = peers.flex_peer(inputs["q"], self.present, self.span)
        else:
            attend = peers.dense_peer(contender)
        return lambda q, k, v: attend(q, k.flatten(1, 2), v.flatten(1, 2))


@dataclass(frozen=True)
class ConcatCase(AttentionCase):
    op = "kv_concat_attention"

    cond_tokens: int = 6
    joined: bool = False  # k and v hold the conditioning tokens already, as in the DiT block

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.cond_tokens} conditioning tokens"

    @property
    def form(self) -> str:
        return "joined" if self.joined else "concat"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        keys = {"": self.span + self.cond_tokens} if self.joined else {"": self.span, "_cond": self.cond_tokens}
        shapes = {name + part: (self.shape[0], keys[part], *self.shape[2:]) for part in keys for name in "kv"}
        return {"q": self.shape, **shapes}

    def formula(self, *inputs: Tensor) -> Tensor:
        return reference_attention(*_joined(*inputs))

    def fused(self, backend: str, *inputs: Tensor) -> Tensor:
        op: Any = attention.joined_attention if self.joined else attention.kv_concat_attention
        return op(*inputs, backend=backend)

    def contenders(self, device: torch.device) -> list[str]:
        return [*super().contenders(device), "ours, joined"]

    def as_run_by(self, contender: str) -> Case:
        return replace(self, joined=True) if contender == "ours, joined" else self

    def peer(self, contender: str, inputs: Results) -> Function:
        attend = peers.dense_peer(contender)
        return lambda *inputs: attend(*_joined(*inputs))


def _joined(q: Tensor, k: Tensor, v: Tensor, *cond: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (q, torch.cat([k, cond[0]], 1), torch.cat([v, cond[1]], 1)) if cond else (q, k, v)
