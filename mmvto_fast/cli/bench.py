"""`mmvto-fast bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from mmvto_fast.cli import options
from mmvto_fast.environment import default_device

_OP = typer.Argument(help="film_group_norm, garment_cross_attention or kv_concat_attention.")
_SHAPE = typer.Option(help="x as NxCxHxW, with any number of spatial sizes; or q as BxLxHxD, in either layout.")
_LAYOUT = typer.Option(
    help="Norm: channels-last (default) or contiguous. Attention: tokens-first (default) or heads-first."
)
_BACKEND = typer.Option(help="auto (default), one of the op's backends, or all. May be repeated.")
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
    keys: Annotated[int | None, typer.Option(min=1, help="Attention: keys in k or in a garment; L by default.")] = None,
    outfits: Annotated[str | None, _OUTFITS] = None,
    cond_tokens: Annotated[int | None, typer.Option(min=0, help="KV-concat: added keys; 6 by default.")] = None,
    backend: Annotated[list[str] | None, _BACKEND] = None,
    passes: Annotated[list[str] | None, _PASSES] = None,
    peers: Annotated[bool, typer.Option(help="Time eager PyTorch and the libraries too.")] = True,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Time torch.compile too, which is slow to start.")
    ] = False,
    out: Annotated[Path | None, typer.Option(dir_okay=False, help="Append the rows to this file.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check and then time one op at your shape, dtype and layout, beside its peers. Exits with 1 if ours is wrong."""
    from mmvto_fast.bench import request, rows, tables, trials

    worn = None if outfits is None else tuple(outfit.strip() for outfit in outfits.split(","))
    fields = {"groups": groups, "film": film, "silu": silu, "keys": keys, "outfits": worn, "cond_tokens": cond_tokens}
    case, device = request.make_case(op, shape, dtype, layout, **fields), default_device()
    contenders = request.choose_contenders(case, device, backend or [], peers, compiled)
    timed_passes = list(dict.fromkeys(passes or [trials.FORWARD, trials.BOTH]))
    for name in timed_passes:
        request.check_choice("passes", name, trials.PASSES)
    case.require_room("ours", device)
    if out:
        rows.open_for_rows(out)
    measured, wrong = [], []

    def left_out(contender: str, reason: Exception) -> None:
        if rows.is_ours(contender) and isinstance(reason, trials.WrongResultError):
            wrong.append(contender)
        elif rows.is_ours(contender) and "all" not in (backend or []):
            raise ValueError(f"{contender}: {reason}") from reason
        typer.echo(f"not timed: {contender}: {reason}".splitlines()[0], err=True)

    for row in request.timed_rows(case, contenders, timed_passes, device, left_out):
        measured.append(row)
        if out:
            rows.append_row(out, row)
        if as_json:
            typer.echo(json.dumps(row))
    if measured and not as_json:
        typer.echo(tables.terminal_table(measured))
    if wrong:
        raise typer.Exit(1)
