"""adaLN, GELU and the head norms at the `paper` shapes."""

import torch

from benchmarks.static.report import Row, triton_rows
from mmvto_fast.kernels.tokens import adaln, gelu, head_norm
from mmvto_fast.model.config import PRESETS

_TOKENS = 2048


def _launch() -> None:
    config = PRESETS["paper"]
    x, y = (
        torch.empty(1, _TOKENS, width, dtype=torch.bfloat16, device="meta")
        for width in (config.dit_width, config.dit_width + config.widths[-1])
    )
    table = torch.empty(1, config.dit_width, device="meta")
    adaln.forward(x, x, [table] * 3, 1e-6, x, y)
    adaln.backward(x, x, [table] * 3, 1e-6, y, x, x, x, y)
    gelu.launch(x, None, x, None)
    gelu.launch(x, x, x, x)
    q = x.unflatten(2, (config.heads, -1))
    packed = torch.stack([q] * 3, 2)[:, :, 0]
    head_norm.forward(packed, table, 1e-6, q, table)
    head_norm.backward(q, table, table, q, packed, table)


def rows(arch: int) -> list[Row]:
    return triton_rows(arch, "2,048 tokens × 2,048, bf16", _launch)
