"""Turns what a user asks of `mmvto-fast bench` into a case and its contenders, and times them."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mmvto_fast.bench import trials
from mmvto_fast.bench.attention_cases import ConcatCase, GarmentCase
from mmvto_fast.bench.norm import NormCase
from mmvto_fast.bench.recording import timed_row
from mmvto_fast.bench.rows import Row, is_ours
from mmvto_fast.ops import BACKENDS
from mmvto_fast.ops.tensors import FLOAT_DTYPES, dtype_name


class _Op(NamedTuple):
    case: Any
    default_shape: str
    layouts: dict[str, dict[str, bool]]  # the case's fields for each; the first is the default


_NORM_LAYOUTS = {"channels-last": {"channels_last": True}, "contiguous": {"channels_last": False}}
_ATTENTION_LAYOUTS = {"tokens-first": {"heads_first": False}, "heads-first": {"heads_first": True}}
_OPS = {
    NormCase.op: _Op(NormCase, "1x256x256x128", _NORM_LAYOUTS),
    GarmentCase.op: _Op(GarmentCase, "1x512x4x128", _ATTENTION_LAYOUTS),
    ConcatCase.op: _Op(ConcatCase, "1x512x4x128", _ATTENTION_LAYOUTS),
}
_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
_DTYPES |= dict(zip(("fp32", "bf16", "fp16"), FLOAT_DTYPES, strict=True))


def check_choice(what: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise ValueError(f"{what} must be one of {', '.join(known)}, got {name!r}")


def parse_shape(text: str) -> tuple[int, ...]:
    """Takes 2x320x64x64, and a shape as PyTorch prints it."""
    sizes = re.split(r"\s*[xX×,]\s*", text.strip().removeprefix("torch.Size").strip("()[] "))
    if not all(re.fullmatch(r"0*[1-9]\d{0,11}", size) for size in sizes):
        raise ValueError(f"the shape must be positive sizes joined by x, such as 2x320x64x64, got {text!r}")
    return tuple(map(int, sizes))


def make_case(op: str, shape: str | None, dtype: str, layout: str | None, **fields: Any) -> trials.Case:
    """`fields` are named as the command's options are. Those that are None were not given."""
    check_choice("the op", op, list(_OPS))
    kind, default_shape, layouts = _OPS[op]
    layout = layout or next(iter(layouts))
    check_choice(f"{op}'s layout", layout, list(layouts))
    check_choice("dtype", dtype, list(_DTYPES))
    given = {name: value for name, value in fields.items() if value is not None}
    if foreign := sorted(given.keys() - {field.name for field in dataclasses.fields(kind)}):
        raise ValueError(f"--{foreign[0].replace('_', '-')} does not apply to {op}")
    return kind(parse_shape(default_shape if shape is None else shape), _DTYPES[dtype], **layouts[layout], **given)


def choose_contenders(
    case: trials.Case, device: torch.device, backends: Sequence[str], peers: bool, compiled: bool
) -> list[str]:
    """Ours on each of `backends`, or else on `auto`, and then the peers."""
    for backend in backends:
        check_choice("backend", backend, ["auto", "all", *BACKENDS[case.family]])
    everyone = case.contenders(device)
    ours = ["ours" if backend == "auto" else f"ours, {backend}" for backend in backends or ["auto"]]
    if "all" in backends:
        ours = list(filter(is_ours, everyone))
    others = [name for name in everyone if not is_ours(name) and (compiled if name in trials.COMPILED else peers)]
    return list(dict.fromkeys([*ours, *others]))


def timed_rows(
    case: trials.Case,
    contenders: Sequence[str],
    passes: Sequence[str],
    device: torch.device,
    left_out: Callable[[str, Exception], None],
) -> Iterator[Row]:
    """A row for each contender that runs and is right. `left_out` hears of each other one, once, and may raise."""
    remaining = list(contenders)
    for timed_passes in passes:
        for contender in list(remaining):
            # A peer reports a shape or dtype that it does not take in a RuntimeError. From ours, that is a bug.
            refusals = torch.OutOfMemoryError if is_ours(contender) else RuntimeError
            try:
                call, facts = case.trial(contender, timed_passes, device)
                row = timed_row(call, device, **facts)
            except (trials.UnavailableError, trials.WrongResultError, refusals) as reason:
                remaining.remove(contender)
                left_out(contender, reason)
            else:
                yield row
