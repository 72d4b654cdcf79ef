"""The Triton norm kernels at every level of `paper` at 1024×512, in the forms that a ResBlock and the op launch."""

from functools import partial

import torch

from benchmarks.static.report import Row, triton_rows
from mmvto_fast.kernels.norm import backward, forward, moments
from mmvto_fast.model.config import PRESETS


def _launch(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, in_block: bool) -> None:
    x = torch.empty(shape, dtype=dtype, device="meta")
    table = torch.empty(shape[:2], device="meta")
    parameters, extra = [table] * 5, x if in_block else None
    forward.forward(x, channels_last, 32, parameters, True, 1e-5, None, x, table)
    backward.backward(x, channels_last, 32, parameters, True, table, x, extra, None, x, extra, parameters)
    if in_block:
        moments.add(x, channels_last, x, table, x, table)
        forward.forward(x, channels_last, 32, parameters, True, 1e-5, table, x, table)


def rows(arch: int) -> list[Row]:
    levels = [(1, width, 1024 >> level, 512 >> level) for level, width in enumerate(PRESETS["paper"].widths)]
    del levels[1]  # as wide as the first, and so the same kernels
    cases = {"×".join(map(str, shape)) + " bf16": (shape, torch.bfloat16, True, True) for shape in levels}
    if arch == 90:
        cases["1×128×1024×512 fp32, the op alone"] = levels[0], torch.float32, True, False
        cases["1×128×1022×508 fp16, contiguous"] = (1, 128, 1022, 508), torch.float16, False, False
    return [row for case, arguments in cases.items() for row in triton_rows(arch, case, partial(_launch, *arguments))]
