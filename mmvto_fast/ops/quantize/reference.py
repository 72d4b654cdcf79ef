"""The 8-bit format, in plain PyTorch.

Each channel of each sample is cut into *runs* of pixels or tokens. A run has its own *grid* of 256 evenly spaced values
from its least to its greatest, and each value's *code* is its nearest place there. So nothing is clipped, and an
outlier coarsens one run alone. A run with an inf or a NaN has no finite step, and decodes to no finite value.

Every backend has these two launchers. `values` and the uint8 `codes` are [N, P, C], not empty, and both dense with C or
with P innermost. `grids` is fp32 [N, runs, 2, C]: the least values and the steps.
"""

import torch
from torch import Tensor

_LEVELS, _LEAST_STEP = 255, 1e-30  # a smaller step's reciprocal might overflow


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
