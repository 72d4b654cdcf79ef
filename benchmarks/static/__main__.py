"""Prints the static report. Exits with 1 if a kernel has a fault."""

import importlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

os.environ.pop("TRITON_INTERPRET", None)  # read when triton is imported

from benchmarks.static.report import ARCHITECTURES, Row

# Each `<family>_kernels.py` beside this file has `rows(arch) -> list[Row]`, and may have fewer as `quick_rows`.
FAMILIES = sorted(path.stem.removesuffix("_kernels") for path in Path(__file__).parent.glob("*_kernels.py"))


def main(
    arch: Annotated[list[int] | None, typer.Option(help=f"Any of {ARCHITECTURES}; all by default.")] = None,
    family: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(FAMILIES)}; all by default.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Of the convs, one layer only.")] = False,
) -> None:
    modules = [importlib.import_module(f"benchmarks.static.{name}_kernels") for name in family or FAMILIES]
    listers = [getattr(module, "quick_rows", module.rows) if quick else module.rows for module in modules]
    rows: list[Row] = [row for lister in listers for number in arch or ARCHITECTURES for row in lister(number)]
    if as_json:
        for row in rows:
            print(json.dumps(asdict(row) | {"faults": row.faults()}))
    else:
        Console(width=200).print(_table(rows))
    raise typer.Exit(any(row.faults() for row in rows))


def _table(rows: list[Row]) -> Table:
    headers = "arch, backend, kernel, case, registers, shared B, spilled B, load bits, wide share, matrix, faults"
    table = Table(*headers.split(", "), box=box.MARKDOWN)
    for row in rows:
        code = row.code
        figures = code.registers, row.shared_bytes, code.spill_bytes, code.load_bits, f"{code.wide_load_share:.0%}"
        names = f"sm_{row.arch}", row.backend, code.kernel, row.case
        table.add_row(*names, *map(str, figures), code.matrix_instruction, ", ".join(row.faults()))
    return table


typer.run(main)
