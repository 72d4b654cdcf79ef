"""RMS normalisation of attention heads: out = x * rsqrt(mean(x²) + eps) * exp(log_gain[head]).

One program owns a few (token, head) rows of one sample. Every tensor is a strided [B, L, H, D] view, so q and k are
read out of a fused QKV, k is written into the buffer that also holds the conditioning tokens, and their gradients are
written into one fused gradient, all with no copy. The gain is never 0, so the backward pass works from `out`, which
attention saves anyway, and x need not be kept.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel

# A starting point, not yet tuned on a GPU.
TILE_ELEMENTS = 4096
NUM_WARPS = 4


@triton.jit
def _locate(
    rows: tl.tensor, H: tl.constexpr, D: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tuple:
    blocks = tl.cdiv(rows, BLOCK_R)
    row = (tl.program_id(0) % blocks * BLOCK_R + tl.arange(0, BLOCK_R))[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    sample = (tl.program_id(0) // blocks).to(tl.int64)
    return (
        (sample, (row // H).to(tl.int64), (row % H).to(tl.int64), column),
        sample * rows + row,
        row < rows,
        column < D,
    )


@triton.jit
def _at(pointer: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    sample, token, head, column = place
    return pointer + sample * strides[0] + token * strides[1] + head * strides[2] + column


@triton.jit
def _gain(log_gain: tl.tensor, head: tl.tensor) -> tl.tensor:
    if log_gain is None:
        return 1.0
    else:
        return tl.exp(tl.load(log_gain + head).to(tl.float32))


@triton.jit(do_not_specialize=["rows"])
def head_norm_forward(
    x: tl.tensor,
    x_strides: tl.tuple,
    log_gain: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    rstds: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place, row, row_mask, column_mask = _locate(rows, H, D, BLOCK_R, BLOCK_D)
    values = tl.load(_at(x, x_strides, place), row_mask & column_mask, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(values * values, 1)[:, None] / D + tl.cast(eps, tl.float32))
    tl.store(_at(out, out_strides, place), values * (rstd * _gain(log_gain, place[2])), row_mask & column_mask)
    tl.store(rstds + row, rstd, row_mask)


@triton.jit(do_not_specialize=["rows"])
def head_norm_backward(
    out: tl.tensor,
    out_strides: tl.tuple,
    rstds: tl.tensor,
    log_gain: tl.tensor,
    grad_out: tl.tensor,
    grad_out_strides: tl.tuple,
    grad_x: tl.tensor,
    grad_x_strides: tl.tuple,
    dots: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place, row, row_mask, column_mask = _locate(rows, H, D, BLOCK_R, BLOCK_D)
    mask = row_mask & column_mask
    result = tl.load(_at(out, out_strides, place), mask, other=0.0).to(tl.float32)
    grad = tl.load(_at(grad_out, grad_out_strides, place), mask, other=0.0).to(tl.float32)
    gain = _gain(log_gain, place[2])
    dot = tl.sum(grad * result, 1)[:, None]
    rstd = tl.load(rstds + row, row_mask, other=0.0)
    tl.store(_at(grad_x, grad_x_strides, place), rstd * (grad * gain - result * (dot / (gain * D))), mask)
    if dots is not None:
        tl.store(dots + row, dot, row_mask)


def _programs_and_options(x: Tensor) -> tuple[int, dict[str, int]]:
    samples, tokens, heads, size = x.shape
    block_size = triton.next_power_of_2(size)
    block_rows = max(1, TILE_ELEMENTS // block_size)
    options = {"rows": tokens * heads, "H": heads, "D": size, "BLOCK_R": block_rows, "BLOCK_D": block_size}
    return samples * triton.cdiv(tokens * heads, block_rows), options | {"num_warps": NUM_WARPS}


def _view(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor, tensor.stride()[:3]


def forward(x: Tensor, log_gain: Tensor | None, eps: float, out: Tensor, rstds: Tensor) -> None:
    """Writes `out`, and each row's reciprocal RMS to the contiguous fp32 [B, L, H] `rstds`."""
    programs, options = _programs_and_options(x)
    with on_device_of(x):
        run_kernel(head_norm_forward, programs, *_view(x), log_gain, *_view(out), rstds, eps, **options)


def backward(
    out: Tensor, rstds: Tensor, log_gain: Tensor | None, grad_out: Tensor, grad_x: Tensor, dots: Tensor | None
) -> None:
    """Writes `grad_x`, and to `dots`, shaped like `rstds`, each row's part of the gradient of `log_gain`."""
    programs, options = _programs_and_options(out)
    with on_device_of(out):
        run_kernel(
            head_norm_backward,
            programs,
            *_view(out),
            rstds,
            log_gain,
            *_view(grad_out),
            *_view(grad_x),
            dots,
            **options,
        )
