"""`mmvto-fast bench`."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from mmvto_fast.bench.case import COMPILED, OpCase, UnavailableError, WrongResultError
from mmvto_fast.bench.cases.attention import ConcatCase, GarmentCase
from mmvto_fast.bench.cases.conv import NormConvCase
from mmvto_fast.bench.cases.norm import NormCase
from mmvto_fast.bench.check import BOTH, FORWARD
from mmvto_fast.bench.rows import Row, appending_rows, is_ours
from mmvto_fast.bench.tables import terminal_table
from mmvto_fast.bench.timing import timed_rows
from mmvto_fast.cli import options
from mmvto_fast.environment import default_device
from mmvto_fast.formats import brief, check_count
from mmvto_fast.ops.quantize.api import QUANTIZE_MODES
from mmvto_fast.ops.tensors import FLOAT_DTYPES, dtype_name

MAX_AXES, MAX_SIZE = 8, 10**12
# Each has the case's fields for it, and the first is the default.
_MAP_FORMATS = {"channels-last": {"channels_last": True}, "contiguous": {"channels_last": False}}
_HEAD_FORMATS = {"tokens-first": {"heads_first": False}, "heads-first": {"heads_first": True}}
_OPS: dict[str, tuple[Any, str, dict[str, dict[str, bool]]]] = {
    NormCase.op: (NormCase, "1x256x256x128", _MAP_FORMATS),
    NormConvCase.op: (NormConvCase, "1x256x128x64", _MAP_FORMATS),
    GarmentCase.op: (GarmentCase, "1x512x4x128", _HEAD_FORMATS),
    ConcatCase.op: (ConcatCase, "1x512x4x128", _HEAD_FORMATS),
}
_DTYPES = dict(zip([*map(dtype_name, FLOAT_DTYPES), "fp32", "bf16", "fp16"], FLOAT_DTYPES * 2, strict=True))

_OP = typer.Argument(help=f"One of {', '.join(_OPS)}.")
_SHAPE = typer.Option(help="x as NxCxHxW, with any number of spatial sizes; or q as BxLxHxD, in either memory format.")
_LAYOUT = typer.Option(
    help="Maps: channels-last (default) or contiguous. Attention: tokens-first (default) or heads-first."
)
_BACKEND = typer.Option(help="auto (default), one of the op's backends, or all. May be repeated.")
_QUANTIZE = typer.Option(help="norm_conv: saved or all, timed beside the exact op. May be repeated.")
_PASSES = typer.Option(help="forward, backward or forward+backward. May be repeated. Default: the first and the last.")
_OUTFITS = typer.Option(
    help="Garments: a 1 for each slot that is present, such as 110 (default) or, by sample, 110,001."
)


def bench(
    op: Annotated[str, _OP],
    shape: Annotated[str | None, _SHAPE] = None,
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    layout: Annotated[str | None, _LAYOUT] = None,
    groups: Annotated[int | None, typer.Option(min=1, help="Norm: how many groups; 32 by default.")] = None,
    film: Annotated[bool | None, typer.Option(help="Norm: with a scale and a shift, as by default.")] = None,
    silu: Annotated[bool | None, typer.Option(help="Norm: with the SiLU, as by default.")] = None,
    out_channels: Annotated[int | None, typer.Option(min=1, help="norm_conv: of the result; C by default.")] = None,
    kernel: Annotated[int | None, typer.Option(min=1, help="norm_conv: 3, the default, or 1.")] = None,
    keys: Annotated[int | None, typer.Option(min=1, help="Attention: keys in k or in a garment; L by default.")] = None,
    outfits: Annotated[str | None, _OUTFITS] = None,
    cond_tokens: Annotated[int | None, typer.Option(min=0, help="KV-concat: added keys; 6 by default.")] = None,
    backend: Annotated[list[str] | None, _BACKEND] = None,
    quantize: Annotated[list[str] | None, _QUANTIZE] = None,
    passes: Annotated[list[str] | None, _PASSES] = None,
    peers: Annotated[bool, typer.Option(help="Time eager PyTorch and the libraries too.")] = True,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Time torch.compile too, which is slow to start.")
    ] = False,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Append the rows to this file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check and then time one op at your shape, dtype and format, beside its peers. Exits with 1 if ours is wrong."""
    worn = None if outfits is None else tuple(outfit.strip() for outfit in outfits.split(","))
    fields = {"groups": groups, "film": film, "silu": silu, "out_channels": out_channels, "kernel": kernel}
    case = _case(op, shape, dtype, layout, **fields, keys=keys, outfits=worn, cond_tokens=cond_tokens)
    device, backends = default_device(), backend or ["auto"]
    timed_passes = [_one_of("passes", name, case.passes) for name in dict.fromkeys(passes or [FORWARD, BOTH])]
    everyone = case.contenders(device)
    named = [f"ours, {_one_of('backend', name, ['auto', 'all', *case.family.names])}" for name in backends]
    ours = list(filter(is_ours, everyone)) if "all" in backends else [name.removesuffix(", auto") for name in named]
    modes = [mode for mode in quantize or () if _one_of("quantize", mode, QUANTIZE_MODES) != "none"]
    if modes and op != NormConvCase.op:
        raise ValueError(f"--quantize does not apply to {op}")
    ours += [f"{name}, {mode}" for name in ours for mode in modes if name != "ours, reference"]
    others = [name for name in everyone if not is_ours(name) and (compiled if name in COMPILED else peers)]
    contenders, is_wrong = list(dict.fromkeys([*ours, *others])), False
    case.require_room("ours", device)
    measured: list[Row] = []
    with appending_rows(out) as append:
        for timed in timed_passes:
            trials = []
            for name in list(contenders):
                # A peer reports a shape or dtype that it does not take in a RuntimeError. From ours, that is a bug.
                refusal = torch.OutOfMemoryError if is_ours(name) else RuntimeError
                try:
                    trials += case.trials(name, timed, device)
                except (UnavailableError, WrongResultError, refusal) as reason:
                    if is_ours(name) and isinstance(reason, WrongResultError):
                        is_wrong = True
                    elif is_ours(name) and "all" not in backends:
                        raise ValueError(f"{name}: {reason}") from reason
                    contenders.remove(name)
                    typer.echo(f"not timed: {name}: {reason}".splitlines()[0], err=True)
            for row in timed_rows(trials, device):
                measured.append(row)
                append(row)
    if measured:
        typer.echo("\n".join(map(json.dumps, measured)) if as_json else terminal_table(measured))
    if is_wrong:
        raise typer.Exit(1)


def parse_shape(text: str) -> tuple[int, ...]:
    """Takes 2x320x64x64, and a shape as PyTorch prints it."""
    sizes = [size.strip() for size in re.split("[xX×,]", text.strip().removeprefix("torch.Size").strip("()[] "))]
    if len(sizes) > MAX_AXES or not all(re.fullmatch(r"0{0,9}[1-9]\d{0,11}", size) for size in sizes):
        raise ValueError(
            f"the shape must be at most {MAX_AXES} positive sizes joined by x, such as 2x320x64x64, got {brief(text)}"
        )
    return tuple(map(int, sizes))


def _one_of(what: str, name: str, known: Iterable[str]) -> str:
    if name not in known:
        raise ValueError(f"{what} must be one of {', '.join(known)}, got {brief(name)}")
    return name


def _case(op: str, shape: str | None, dtype: str, memory_format: str | None, **fields: Any) -> OpCase:
    """`fields` are named as the options are. Those that are None were not given."""
    kind, default_shape, formats = _OPS[_one_of("the op", op, _OPS)]
    given = {name: value for name, value in fields.items() if value is not None}
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if name not in (field.name for field in dataclasses.fields(kind)):
            raise ValueError(f"{flag} does not apply to {op}")
        if type(value) is int:
            check_count(flag, value, MAX_SIZE, least=0)
    given |= formats[_one_of(f"{op}'s layout", memory_format or next(iter(formats)), formats)]
    sizes = parse_shape(default_shape if shape is None else shape)
    return kind(sizes, _DTYPES[_one_of("dtype", dtype, _DTYPES)], **given)
