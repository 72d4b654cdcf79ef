"""An INT8 conv's three passes in plain PyTorch. Every backend has these launchers, and gives these integer sums.

Forward, and the input gradient, which is a conv of `grad_y` with the weight transposed and flipped:

    weight ≈ output_peaks[o] · input_peaks[i] / 127 · code       from −127 to 127
    map · input_peaks[i] ≈ step · (code − zero)                  from 0 to 255, on its sample's or its token's grid

The input peaks cancel, so the result is the integer sum times `step · output_peaks[o] / 127`. In the weight gradient

    x ≈ input_peaks[n, i] / 127 · code,      grad_y ≈ output_peaks[n, o] / 127 · code

and each sample's integer sum is scaled before they are added. The other arguments are those of `passes`' launchers.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from mmvto_fast.ops.conv.settings import Rounding

MOST_CODE = 127


def weight_codes(weight: Tensor, rounding: Rounding, transposed: bool) -> list[Tensor]:
    """What this backend's other launchers take as `codes`."""
    weight = weight.transpose(0, 1).flip(2, 3) if transposed else weight
    factors = (1 / rounding.output_peaks)[:, None] * (1 / rounding.input_peaks) * MOST_CODE
    return [_signed_codes(weight * factors[:, :, None, None]).to(torch.int8)]


def forward(
    rounding: Rounding,
    codes: Sequence[Tensor],
    x: Tensor,
    coefficients: Tensor | None,
    _weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    y: Tensor,
    moments: Tensor | None,
) -> None:
    total = _convolve(_activated(x, coefficients), rounding, codes[0])
    for term in (residual, bias):
        total = total if term is None else total + term
    y.copy_(total)
    if moments is not None:
        moments.copy_(torch.stack(torch.var_mean(y.double(), (1, 2), correction=0)[::-1]))


def input_gradient(
    rounding: Rounding,
    codes: Sequence[Tensor],
    grad_y: Tensor,
    _weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    grad: Tensor,
    sums: Tensor | None,
) -> None:
    total = _convolve(grad_y.float(), rounding, codes[0])
    if x is not None and coefficients is not None and sums is not None:
        centered, z = _normalized(x, coefficients)
        total = torch.ops.aten.silu_backward(total, z)
        sums.copy_(torch.stack([total, total * centered], 1).sum((2, 3)))
    grad.copy_(total)


def weight_gradient(
    rounding: Rounding, grad_y: Tensor, x: Tensor, coefficients: Tensor | None, grad_weight: Tensor, adds: bool
) -> None:
    total, side = (
        grad_weight.float() if adds else torch.zeros_like(grad_weight, dtype=torch.float32),
        grad_weight.shape[2],
    )
    for *maps, input_peaks, output_peaks in zip(_activated(x, coefficients), grad_y, *rounding[:2], strict=True):
        inputs, outputs = (
            _signed_codes(one * (peaks.new_tensor(MOST_CODE) / peaks)).double().permute(2, 0, 1)[None]
            for one, peaks in zip(maps, (input_peaks, output_peaks), strict=True)
        )
        sums = conv2d_weight(inputs, grad_weight.shape, outputs, padding=side // 2).round().float()
        total += sums * (input_peaks / MOST_CODE)[:, None, None] * (output_peaks / MOST_CODE)[:, None, None, None]
    grad_weight.copy_(total)


def _signed_codes(places: Tensor) -> Tensor:
    return places.nan_to_num(0).clamp(-MOST_CODE, MOST_CODE).round()


def _convolve(values: Tensor, rounding: Rounding, weight: Tensor) -> Tensor:
    """fp64 holds the integer sums exactly."""
    each = values.shape[:3] if rounding.grids.shape[1] > len(values) else (-1, 1, 1)
    per_step, zero, step, _ = rounding.grids.view(4, *each, 1)
    codes = ((values * (rounding.input_peaks * per_step)).double() + zero).clamp(0, 255).round()
    sums = F.conv2d((codes - zero).permute(0, 3, 1, 2), weight.double(), padding="same").permute(0, 2, 3, 1)
    return sums.round().float() * step * (rounding.output_peaks / MOST_CODE)


def _normalized(x: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    center, gain, offset = coefficients[:3, :, None, None]
    return x - center, (x - center) * gain + offset


def _activated(x: Tensor, coefficients: Tensor | None) -> Tensor:
    return x.float() if coefficients is None else F.silu(_normalized(x, coefficients)[1])
