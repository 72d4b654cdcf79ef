"""adaLN with the gated residual that comes before it.

    stream = x + gate * branch          y = layer_norm(stream) * (1 + scale) + shift

One program owns a run of one sample's tokens, and holds each token whole in registers. So the forward pass reads x and
the branch once and writes the stream and y once, and the backward pass needs no saved statistics. The backward pass
sums the gradients of gate, scale and shift over its tokens into fp32 partials, and can write y again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import multiprocessors, on_device_of, run_kernel
from mmvto_fast.kernels.per_channel import sample_stride

# Starting points, not yet tuned on a GPU. More programs would mean more partials to write and sum.
TILE_ELEMENTS = 2048
NUM_WARPS = 8
PROGRAMS_PER_SM = 2
STAGES = tl.constexpr(3)
_SIZES = ["tokens", "splits", "split_tokens"]  # one compiled kernel serves them all


@triton.jit
def _locate(tokens: tl.tensor, splits: tl.tensor, split_tokens: tl.tensor) -> tl.tuple:
    """This program's sample, its first row among all samples' tokens, and how many rows it has."""
    sample, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first = split * split_tokens
    return sample.to(tl.int64), sample.to(tl.int64) * tokens + first, tl.minimum(tokens - first, split_tokens)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _standardize(values: tl.tensor, mask: tl.tensor, eps: tl.tensor, W: tl.constexpr) -> tl.tuple:
    centered = tl.where(mask, values - tl.sum(values, 1)[:, None] / W, 0.0)
    rstd = 1.0 / tl.sqrt_rn(tl.sum(centered * centered, 1)[:, None] / W + tl.cast(eps, tl.float32))
    return centered * rstd, rstd


@triton.jit(do_not_specialize=_SIZES)
def adaln_forward(
    x: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    stream: tl.tensor,
    y: tl.tensor,
    gate_stride: tl.tensor,
    scale_stride: tl.tensor,
    shift_stride: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    split_tokens: tl.tensor,
    Y_ROW: tl.constexpr,
    W: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    sample, first, count = _locate(tokens, splits, split_tokens)
    column = tl.arange(0, BLOCK_W)[None, :]
    film = 1.0 + _load(scale + sample * scale_stride + column, column < W)
    offset = _load(shift + sample * shift_stride + column, column < W)
    if branch is not None:
        gate_row = _load(gate + sample * gate_stride + column, column < W)
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        token = start + tl.arange(0, BLOCK_T)[:, None]
        row, mask = first + token, (token < count) & (column < W)
        values = _load(x + row * W + column, mask)
        if branch is not None:
            # Rounded first: the backward pass sees the stream as it is stored.
            rounded = (values + gate_row * _load(branch + row * W + column, mask)).to(stream.dtype.element_ty)
            tl.store(stream + row * W + column, rounded, mask)
            values = rounded.to(tl.float32)
        normalized, _rstd = _standardize(values, mask, eps, W)
        tl.store(y + row * Y_ROW + column, normalized * film + offset, mask)


@triton.jit(do_not_specialize=_SIZES)
def adaln_backward(
    stream: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    grad_y: tl.tensor,
    grad_stream: tl.tensor,
    grad_x: tl.tensor,
    grad_branch: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    gate_stride: tl.tensor,
    scale_stride: tl.tensor,
    shift_stride: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    split_tokens: tl.tensor,
    Y_ROW: tl.constexpr,
    W: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    sample, first, count = _locate(tokens, splits, split_tokens)
    column = tl.arange(0, BLOCK_W)[None, :]
    film = 1.0 + _load(scale + sample * scale_stride + column, column < W)
    offset = _load(shift + sample * shift_stride + column, column < W)
    if branch is not None:
        gate_row = _load(gate + sample * gate_stride + column, column < W)
    grad_gate = tl.zeros((BLOCK_T, BLOCK_W), tl.float32)
    grad_scale = tl.zeros((BLOCK_T, BLOCK_W), tl.float32)
    grad_shift = tl.zeros((BLOCK_T, BLOCK_W), tl.float32)
    for start in tl.range(0, count, BLOCK_T, num_stages=STAGES):
        token = start + tl.arange(0, BLOCK_T)[:, None]
        row, mask = first + token, (token < count) & (column < W)
        normalized, rstd = _standardize(_load(stream + row * W + column, mask), mask, eps, W)
        if y is not None:
            tl.store(y + row * Y_ROW + column, normalized * film + offset, mask)
        dy = _load(grad_y + row * Y_ROW + column, mask)
        grad_scale += dy * normalized
        grad_shift += dy
        dn = dy * film
        dx = rstd * (dn - (tl.sum(dn, 1)[:, None] + normalized * tl.sum(dn * normalized, 1)[:, None]) / W)
        if grad_stream is not None:
            dx += _load(grad_stream + row * W + column, mask)
        tl.store(grad_x + row * W + column, dx, mask)
        if branch is not None:
            tl.store(grad_branch + row * W + column, dx * gate_row, mask)
            grad_gate += dx * _load(branch + row * W + column, mask)
    pointers = partials + tl.program_id(0).to(tl.int64) * 3 * W + column
    tl.store(pointers, tl.sum(grad_gate, 0)[None, :], column < W)
    tl.store(pointers + W, tl.sum(grad_scale, 0)[None, :], column < W)
    tl.store(pointers + 2 * W, tl.sum(grad_shift, 0)[None, :], column < W)


def _options(x: Tensor, y: Tensor) -> dict[str, int]:
    samples, tokens, width = x.shape
    block_width = triton.next_power_of_2(width)
    block_tokens = max(1, TILE_ELEMENTS // block_width)
    wanted_splits = triton.cdiv(PROGRAMS_PER_SM * multiprocessors(x.device), samples)
    split_tokens = triton.cdiv(triton.cdiv(tokens, block_tokens), wanted_splits) * block_tokens
    splits = {"tokens": tokens, "splits": triton.cdiv(tokens, split_tokens), "split_tokens": split_tokens}
    return splits | {
        "Y_ROW": y.shape[2],
        "W": width,
        "BLOCK_T": block_tokens,
        "BLOCK_W": block_width,
        "num_warps": NUM_WARPS,
    }


def forward(
    x: Tensor, branch: Tensor | None, modulation: list[Tensor | None], eps: float, stream: Tensor | None, y: Tensor
) -> None:
    """`modulation` is gate, scale and shift. All else is contiguous [B, L, W]; `y` may have more columns."""
    options = _options(x, y)
    with on_device_of(x):
        run_kernel(
            adaln_forward,
            len(x) * options["splits"],
            x,
            branch,
            *modulation,
            stream,
            y,
            *map(sample_stride, modulation),
            eps,
            **options,
        )


def backward(
    stream: Tensor,
    branch: Tensor | None,
    modulation: list[Tensor | None],
    eps: float,
    grad_y: Tensor,
    grad_stream: Tensor | None,
    grad_x: Tensor,
    grad_branch: Tensor | None,
    y: Tensor | None,
) -> Tensor:
    """Returns the fp32 [B, 3, W] gradients of gate, scale and shift. `y` is as wide as `grad_y`."""
    options = _options(stream, grad_y)
    partials = stream.new_empty((len(stream), options["splits"], 3, stream.shape[2]), dtype=torch.float32)
    with on_device_of(stream):
        run_kernel(
            adaln_backward, len(stream) * options["splits"],
            stream, branch, *modulation, grad_y, grad_stream, grad_x, grad_branch, y, partials,
            *map(sample_stride, modulation), eps, **options,
        )  # fmt: skip
    return partials.sum(1)
