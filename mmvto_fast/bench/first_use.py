"""Before a command relies on a GPU's kernels for the first time, it checks each against its formula."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

import torch

from mmvto_fast.bench.case import OpCase, WrongResultError
from mmvto_fast.bench.cases import model_cases
from mmvto_fast.bench.cases.quantize import Int8ConvCase, RoundTripCase
from mmvto_fast.bench.check import BOTH, FORWARD
from mmvto_fast.bench.doctor import checked_cases, installed_version
from mmvto_fast.environment import environment
from mmvto_fast.formats import shortened
from mmvto_fast.model.precision import exact_convs
from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops.quantize.api import select_quantizer
from mmvto_fast.ops.tensors import dtype_name

PASSED = Path(__file__).with_name("passed.json")  # by GPU, the kernels that `doctor` has found right on one
_PLAIN_PYTORCH = ("reference", "library")


def kernel_name(family: str, backend: str, dtype: str) -> str:
    return f"{family} on {backend} in {dtype}"


def check_on_first_use(
    model: UDiT,
    resolution: tuple[int, int],
    batch: int,
    precision: str,
    say: Callable[[str], None],
    trains: bool = True,
) -> None:
    """Raises a ValueError if a kernel that this model would run on its GPU is wrong there."""
    device = model.garment_kinds.device
    if device.type == "cuda" and model.execution.is_fused:
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        check_kernels(kernels_of(model, resolution, batch, dtype), device, BOTH if trains else FORWARD, say)


def kernels_of(model: UDiT, resolution: tuple[int, int], batch: int, dtype: torch.dtype) -> list[tuple[OpCase, str]]:
    """A small case of each op, with each backend that serves the op at this size."""
    device, used = model.garment_kinds.device, set()
    for case in model_cases(model.config, resolution, dtype, batch):
        if case.family.name == "quantize" and model.execution.quantize == "none":
            continue
        for requested in (model.execution.backend_for(case.family.name), "auto"):
            with contextlib.suppress(ValueError):  # the model leaves such a call on `auto`, or will say why not
                used.add((case.op, case.form, case.backend(requested, device)))
                break
        if case.form == "garments" and batch > 1:
            used.add((case.op, case.form, case.family.select("auto", case.like(device), "captured")))
        if isinstance(case, RoundTripCase) and model.execution.quantize == "all":
            backend = select_quantizer(model.execution.backend, case.like(device))
            used |= {(Int8ConvCase.op, form, backend) for form in ("3x3", "linear")}
    return [
        (case, backend)
        for case in checked_cases(model.config)
        for op, form, backend in sorted(used)
        if (case.op, case.form, case.dtype) == (op, form, dtype) and backend not in _PLAIN_PYTORCH and form != "concat"
    ]


def check_kernels(
    kernels: list[tuple[OpCase, str]], device: torch.device, passes: str, say: Callable[[str], None]
) -> None:
    """Those that have passed, in `PASSED` or on this machine with these versions, are skipped."""
    facts = environment(device) | {"mmvto_fast": installed_version("mmvto_fast")}
    committed = json.loads(PASSED.read_text()).get(facts["hardware"], [])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mmvto_fast", "checked")
    waiting = []
    for case, backend in kernels:
        name = kernel_name(case.family.name, backend, dtype_name(case.dtype))
        mark = folder / hashlib.sha256(repr((facts, case, backend, passes)).encode()).hexdigest()
        if name not in committed and not os.path.exists(mark):
            waiting.append((case, backend, name, mark))
    if waiting:
        say(f"checking {len(waiting)} kernels against their formulas, once for this {facts['hardware']}")
    for case, backend, name, mark in waiting:
        try:
            with exact_convs("fp32"), torch.enable_grad():
                case.trials(f"ours, {backend}", passes, device)
        except Exception as error:
            fault = str(error.accuracy) if isinstance(error, WrongResultError) else shortened(str(error))
            raise ValueError(
                f"{case.op} ({name}) fails its check on this {facts['hardware']}: {fault}. --backend reference runs "
                "none of our kernels, and `mmvto-fast doctor --tune` writes a table without the faulty ones"
            ) from error
        with contextlib.suppress(OSError):  # with a read-only home, it is checked every time
            folder.mkdir(parents=True, exist_ok=True)
            mark.touch()
