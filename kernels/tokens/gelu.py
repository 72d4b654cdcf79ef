"""GELU with the tanh approximation, as y = x · sigmoid(2u) with u = sqrt(2 / π) · (x + 0.044715 x³).

One program owns a run of elements. The backward pass can write y again for the next layer's weight gradient, which
saves a second read of x.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import on_device_of, run_kernel

BLOCK = 2048  # a starting point, not yet tuned on a GPU
_LINEAR, _CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(1.5957691216057308 * 0.044715)  # of 2u


@triton.jit
def gelu(
    x: tl.tensor, grad_y: tl.tensor, y: tl.tensor, grad_x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    gate = tl.sigmoid(values * (_LINEAR + _CUBIC * values * values))
    if y is not None:
        tl.store(y + offsets, values * gate, mask)
    if grad_x is not None:
        derivative = gate + values * gate * (1.0 - gate) * (_LINEAR + 3.0 * _CUBIC * values * values)
        tl.store(grad_x + offsets, tl.load(grad_y + offsets, mask, other=0.0).to(tl.float32) * derivative, mask)


def launch(x: Tensor, grad_y: Tensor | None, y: Tensor | None, grad_x: Tensor | None) -> None:
    """Writes whichever of `y` and `grad_x` are given. All are contiguous."""
    with on_device_of(x):
        run_kernel(gelu, triton.cdiv(x.numel(), BLOCK), x, grad_y, y, grad_x, x.numel(), BLOCK)
