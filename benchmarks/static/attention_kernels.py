"""The attention kernels at the `paper` shapes: 2,048 tokens, 16 heads."""

from dataclasses import replace

import torch

from benchmarks.static.report import Row, triton_rows
from mmvto_fast.kernels.attention import launch as attention
from mmvto_fast.ops.tensors import dtype_name

_BATCH, _TOKENS, _HEADS, _GARMENTS, _COND_TOKENS = 2, 2048, 16, 3, 6
_RAGGED_TOKENS = 432  # at 384×288
# Form, dtype, head size: the model's two calls, and the other tile table.
_CASES = [("packed", torch.bfloat16, 128), ("joined", torch.bfloat16, 128), ("dense", torch.float16, 64)]
# The remaining branches compile for one card each: a kernel takes two seconds.
_MORE_CASES = {
    90: [("concat", torch.bfloat16, 128), ("ragged", torch.bfloat16, 128)],
    89: [("packed", torch.float32, 128)],
}
_ALLOWANCES = {
    # Reads only the table of slots.
    "attention_list_readers_kernel": {"least_wide_load_share": 0.0},
    # The share counts instructions. Here each thread also reads its columns' log-sum-exp and delta, under 2% of the
    # bytes, while one TMA instruction moves half a tile. Tiles that were read element by element would make it 0.
    "attention_key_gradient_kernel": {"least_wide_load_share": 0.15},
}


def rows(arch: int) -> list[Row]:
    return [
        row
        for form, dtype, size in (*_CASES, *_MORE_CASES.get(arch, ()))
        for row in launch_rows(arch, f"{form}, {dtype_name(dtype)}, head size {size}", _problem(form, dtype, size))
    ]


def launch_rows(arch: int, case: str, problem: attention.Problem) -> list[Row]:
    """Both passes of a problem on meta tensors."""
    found = triton_rows(arch, case, lambda: _both_passes(problem))
    if problem.q.dtype == torch.float32:  # tensor cores have no true fp32
        found = [replace(row, needs_matrix_instructions=False) for row in found]
    return [replace(row, **_ALLOWANCES.get(row.code.kernel, {})) for row in found]


def _problem(form: str, dtype: torch.dtype, head_size: int) -> attention.Problem:
    def tokens(*leading: int) -> torch.Tensor:
        return torch.empty(*leading, _HEADS, head_size, dtype=dtype, device="meta")

    def table(kind: torch.dtype) -> torch.Tensor:
        return torch.empty(_BATCH, _GARMENTS, dtype=kind, device="meta")

    k, cond, spans = {
        "packed": (tokens(_GARMENTS, _TOKENS), None, table(torch.int64)),
        "ragged": (tokens(_GARMENTS, _RAGGED_TOKENS), None, table(torch.int64)),
        "dense": (tokens(_BATCH, _GARMENTS, _TOKENS), None, table(torch.bool)),
        "joined": (tokens(_BATCH, _TOKENS + _COND_TOKENS), None, None),
        "concat": (tokens(_BATCH, _TOKENS), tokens(_BATCH, _COND_TOKENS), None),
    }[form]
    return attention.Problem(
        tokens(_BATCH, _RAGGED_TOKENS if form == "ragged" else _TOKENS), k, k, cond, cond, spans, head_size**-0.5
    )


def _both_passes(problem: attention.Problem) -> None:
    out = torch.empty_like(problem.q)
    lse = torch.empty(out.transpose(1, 2).shape[:3], device="meta")
    attention.forward(problem, out, lse, zeros=True)
    attention.backward(problem, out, out, lse, [torch.empty_like(x) for x in problem[:5] if x is not None])
