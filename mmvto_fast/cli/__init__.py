"""The `mmvto-fast` command. Each subcommand is one thin file here."""

import os
from typing import NoReturn

# Without huge pages a CPU step spends much of its time on page faults. Torch reads this at its first large allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import torch
import typer

from mmvto_fast.annotation.models import ModelError
from mmvto_fast.cli.annotate import annotate
from mmvto_fast.cli.bench import bench
from mmvto_fast.cli.check_data import check_data
from mmvto_fast.cli.compare import compare
from mmvto_fast.cli.doctor import doctor
from mmvto_fast.cli.evaluate import evaluate
from mmvto_fast.cli.finetune import finetune
from mmvto_fast.cli.label import label
from mmvto_fast.cli.plan import plan
from mmvto_fast.cli.sample import sample
from mmvto_fast.cli.train import train
from mmvto_fast.formats import shortened

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (compare, bench, plan, train, sample, finetune, evaluate, annotate, check_data, doctor):
    app.command()(command)
app.add_typer(label)


@app.callback()
def _commands() -> None:
    """Fused kernels, a UDiT and a trainer for M&M VTO."""


def main() -> None:
    try:
        app(prog_name="mmvto-fast")
    except (ValueError, OSError, ModelError) as error:  # these name what is wrong with the input; the rest are our bugs
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator has no error class of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        _fail("out of memory; try a smaller batch, resolution or model")


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {shortened(message)}", err=True)
    raise SystemExit(1)
