"""How the conv kernels see a conv as a matmul, and the tiles that they cut it into.

Every form joins a *coarse* map to a *fine* one: each coarse pixel has a *window* of SIDE × SIDE fine pixels, its taps.
At stride 1 the maps are the same size and the window is centred. The 2×2 forms' windows tile a map of twice the size.
The prepared weight is [coarse channels, taps, fine channels], and the up-conv is the down-conv's input gradient.

With a window as a row of taps × channels numbers, each pass is one matmul. The rows are read in place and never written
out (implicit GEMM). Taps and channels are one axis, so a stem's 3 × 3 × 3 are padded to 32, and not to 9 × 16.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmvto_fast.kernels.device import architecture

GROUP = tl.constexpr(8)  # programs run down this many tiles before moving across, to share both operands in L2


class Tiles(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None  # without it, ptxas may spill a few bytes to fit one more program on an SM


# Starting points, not yet measured on a GPU: the static report shows that they fit registers and shared memory.
# sm_80's fit in 99 KB, so they serve sm_86, sm_89, sm_120 and any card that is not listed.
_SIXTEEN_BIT = {80: Tiles(128, 128, 32, 8, 4, 255), 90: Tiles(128, 128, 64, 8, 3), 100: Tiles(128, 128, 64, 8, 3)}
_FP32 = Tiles(64, 64, 32, 8, 2, 255)  # true fp32 runs without tensor cores


def tiles_for(dtype: torch.dtype, device: torch.device, columns: int, *channels: int) -> Tiles:
    """For operands of `dtype`, a result of `columns` columns, and maps that have these numbers of `channels`."""
    tiles = _FP32 if dtype == torch.float32 else _SIXTEEN_BIT.get(architecture(device) // 10 * 10, _SIXTEEN_BIT[80])
    if dtype == torch.int8:  # as many bytes a step
        tiles = tiles._replace(BLOCK_K=2 * tiles.BLOCK_K)
    if any(count % 8 for count in channels):  # read element by element, with an address in registers for each
        tiles = tiles._replace(BLOCK_M=64, BLOCK_K=64 // dtype.itemsize)
    return tiles._replace(BLOCK_N=min(tiles.BLOCK_N, max(16, triton.next_power_of_2(columns))))


def whole_windows(fine: Tensor, side: int) -> Tensor:
    """Without the last row or column of a map of odd size, which no 2×2 window reads."""
    return fine[:, : fine.shape[1] // 2 * 2, : fine.shape[2] // 2 * 2].contiguous() if side == 2 else fine


@triton.jit
def window_offsets(
    pixel: tl.tensor, column: tl.tensor, width: tl.tensor, element: tl.tensor, C: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """Where the fine map holds these elements of these coarse pixels' windows. `pixel` is 64-bit and spans samples."""
    if SIDE == 1:
        corner, within = pixel, element
    else:
        corner = pixel - width - 1 if SIDE == 3 else 4 * pixel - 2 * column
        pitch = width.to(tl.int64) * (C if SIDE == 3 else 2 * C)
        within = element // (SIDE * C) * pitch + element % (SIDE * C)  # each row of a window is contiguous
    return (corner * C)[:, None] + within[None, :]


@triton.jit
def load_windows(
    fine: tl.tensor, pixels: tl.tuple, size: tl.tuple, element: tl.tensor, C: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """A [pixels, elements] tile, with 0 for the padding. `size` is the coarse map's height and width."""
    pixel, row, column, exists = pixels
    height, width = size
    mask = exists[:, None] & (element < SIDE * SIDE * C)[None, :]
    if SIDE == 3:
        tap_row = row[:, None] + (element // (3 * C) - 1)[None, :]
        tap_column = column[:, None] + (element // C % 3 - 1)[None, :]
        mask &= (tap_row >= 0) & (tap_row < height) & (tap_column >= 0) & (tap_column < width)
    return tl.load(fine + window_offsets(pixel, column, width, element, C, SIDE), mask, other=0.0)


@triton.jit
def accumulate(left: tl.tensor, right: tl.tensor, total: tl.tensor, lost: tl.tensor) -> tl.tuple:
    """total + left @ right. In fp32, what rounding `lost` joins the next step (Kahan), so long sums do not drift."""
    if left.dtype == tl.float32:
        step = tl.dot(left, right, lost, input_precision="ieee")
        new_total = total + step
        return new_total, tl.where(tl.abs(new_total) < float("inf"), step - (new_total - total), 0.0)
    else:
        return tl.dot(left, right, total), lost
