"""The format of saved 8 bits, and the ranges that an INT8 matmul needs, in plain PyTorch.

Each channel of each sample is cut into *runs* of pixels or tokens. A run has its own *grid* of 256 evenly spaced values
from its least to its greatest, and each value's *code* is its nearest place there. So nothing is clipped, and an
outlier coarsens one run alone. A run with an inf or a NaN has no finite step, and decodes to no finite value.

Every backend has these four launchers, and `values` is always [N, P, C] and not empty. In `encode` and `decode`, it and
the uint8 `codes` are both dense with C or with P innermost, and `grids` is fp32 [N, runs, 2, C]: the least values and
the steps. The other two take contiguous values, and an inf or a NaN among them leaves a result that is not finite.
"""

import torch
from torch import Tensor

_LEVELS, _LEAST_STEP, LEAST_PEAK = 255, 1e-30, 1e-20  # so that reciprocals stay finite


def refusal(like: Tensor) -> None:
    return None


def encode(values: Tensor, codes: Tensor, grids: Tensor, run: int) -> None:
    pixels = values.shape[1]
    repeats_last = torch.arange(grids.shape[1] * run, device=values.device).clamp(max=pixels - 1)
    runs = values[:, repeats_last].float().unflatten(1, (-1, run))
    least, greatest = runs.aminmax(dim=2, keepdim=True)
    step = (greatest - least) / _LEVELS
    places = (runs - least) * torch.where(step > _LEAST_STEP, 1 / step, 0)
    codes.copy_(places.round().nan_to_num(0).flatten(1, 2)[:, :pixels])
    grids.copy_(torch.cat([least, step], 2))


def decode(values: Tensor, codes: Tensor, grids: Tensor, run: int) -> None:
    least, step = grids.repeat_interleave(run, 1)[:, : values.shape[1]].unbind(2)
    values.copy_(least + step * codes)


def column_extremes(values: Tensor, peaks: Tensor | None) -> Tensor:
    """fp32 [N, any, C], among which are the extremes of each column of `values / peaks[:, :, None]`."""
    scaled = values.float() if peaks is None else values * (1 / peaks.view(*values.shape[:2], 1))
    return torch.stack(scaled.aminmax(dim=1), 1)


def row_grids(values: Tensor, peaks: Tensor | None) -> Tensor:
    """fp32 [4, N]: for each sample of `values * peaks`, 1 / step, the code of 0, the step, and the largest magnitude.

    0 lies on the grid, as padding needs. That takes one of the 255 steps.
    """
    least, greatest = (values.float() if peaks is None else values * peaks).flatten(1).aminmax(dim=1)
    below, above = -least.clamp(max=0), greatest.clamp(min=0)
    step = ((above + below) / (_LEVELS - 1)).clamp(min=_LEAST_STEP)
    return torch.stack([1 / step, (below * (1 / step)).ceil(), step, above.maximum(below).clamp(min=LEAST_PEAK)])
