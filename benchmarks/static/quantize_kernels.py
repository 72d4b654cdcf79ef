"""The 8-bit kernels at `paper`'s first level, in both memory formats."""

from dataclasses import replace

import torch

from benchmarks.static.report import Row, triton_rows
from mmvto_fast.kernels.quantize import eight_bits, ranges
from mmvto_fast.ops.quantize.api import RUN

_PIXELS, _CHANNELS = 1024 * 512, 128


def _launch() -> None:
    with torch.device("meta"):
        grids = torch.empty(1, _PIXELS // RUN, 2, _CHANNELS)
        maps = torch.empty(1, _PIXELS, _CHANNELS), torch.empty(1, _CHANNELS, _PIXELS).transpose(1, 2)
    for x in maps:
        for launcher in (eight_bits.encode, eight_bits.decode):
            launcher(x.bfloat16(), x.byte(), grids, RUN)
    tokens, weight = maps[0].bfloat16().view(-1, 1, 2048), maps[0].view(1, -1, 2048)
    ranges.column_extremes(maps[0].bfloat16(), None)
    ranges.column_extremes(weight, grids)
    ranges.row_grids(tokens, grids)


def rows(arch: int) -> list[Row]:
    # A thread's plain loads of the grids weigh a third here, though they are 3% of the codes' bytes.
    rows = triton_rows(arch, "128×1024×512, bf16", _launch)
    return [replace(row, least_wide_load_share=0.6) if "decode" in row.code.kernel else row for row in rows]
