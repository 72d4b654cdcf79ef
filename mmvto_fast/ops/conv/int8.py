"""A conv or linear layer in INT8: how each pass chooses its scales. `int8_reference` has the integer formulas.

One scale cannot serve channels of very different size, and a scale for each would not factor out of the sum. So the
forward pass and the input gradient first *balance* their operands, as SmoothQuant does: each summed channel moves a
factor from the map to the weight that leaves both equally uneven. Then the weight has a scale for each result channel,
and the map a grid for each sample or token. The weight gradient sums over pixels, so there both maps can have a scale
for each sample and channel. To `passes`, this module is a backend.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mmvto_fast.ops.conv import int8_reference, native, triton
from mmvto_fast.ops.conv.settings import Conv, Rounding, conv_flops
from mmvto_fast.ops.costs import nbytes
from mmvto_fast.ops.dispatch import private_op
from mmvto_fast.ops.quantize.api import QUANTIZE
from mmvto_fast.ops.quantize.reference import LEAST_PEAK
from mmvto_fast.ops.tensors import for_launch, forward_results, input_gradient_results, is_dense, unit_strides

LAUNCHERS: dict[str, Any] = {"reference": int8_reference, "cpu": native.CpuInt8(), "triton": triton.Int8}
applies_norm, rebuilds_input = True, False

CHANNEL_MULTIPLE = 16
LEAST_LINEAR_WIDTH = 64
MOST_TERMS = 2**16  # int32 holds this many products of 255 and 127
_LEAST_SHARE = 1e-8  # of a sample's largest channel, for one that is all 0
_SILU_LEAST_AT = -1.278464543


def suits(form: str, weight: Tensor) -> bool:
    """The same on every backend. The 2×2 convs carry the whole signal and not a residual branch, so they stay exact."""
    outputs, inputs = weight.shape[:2]
    if form in ("down", "up") or outputs % CHANNEL_MULTIPLE or inputs % CHANNEL_MULTIPLE:
        return False
    is_large = form != "linear" or min(outputs, inputs) >= LEAST_LINEAR_WIDTH
    return is_large and max(outputs, inputs) * (9 if form == "3x3" else 1) <= MOST_TERMS


class Ranged(NamedTuple):
    """A map or tokens, with two values for each sample and channel between which 0 and the matmul's operand lie."""

    values: Tensor
    ranges: Tensor  # [N, 2, C]


def ranged(conv: Conv, x: Tensor | Ranged, coefficients: Tensor | None = None) -> Ranged:
    return x if isinstance(x, Ranged) else Ranged(x, int8_ranges(x, coefficients, conv.form, conv.backend))


def prepare(conv: Conv, weight: Tensor) -> Tensor:
    return weight


def forward(
    conv: Conv, x: Any, coefficients: Any, weight: Tensor, bias: Any, residual: Any, wants_moments: bool
) -> tuple[Tensor, Tensor | None]:
    rounded = conv.rounded_weight
    x, ranges = (x, None) if rounded and conv.form == "linear" else ranged(conv, x, coefficients)
    if rounded is not None and not rounded and ranges is not None and x.numel() > 0:
        rounded += _rounded_for_good(weight, ranges, conv.backend)
    operands = x, ranges, coefficients, weight, rounded or [], bias, residual
    y, moments = int8_forward(*operands, wants_moments, conv.form, conv.dtype, conv.backend)
    return y, moments if wants_moments else None


def input_gradient(
    conv: Conv, grad_y: Any, weight: Tensor, x: Any = None, coefficients: Any = None, _rebuild: bool = False
) -> tuple[Tensor, Tensor | None, None]:
    grad, sums = int8_input_gradient(*ranged(conv, grad_y), weight, x, coefficients, conv.form, conv.backend)
    return grad, None if coefficients is None else sums, None


def weight_gradient(conv: Conv, grad_y: Any, x: Any, coefficients: Any, grad: Tensor, adds: bool) -> None:
    maps = *ranged(conv, grad_y), *ranged(conv, x, coefficients)
    int8_weight_gradient(*maps, coefficients, grad, adds, conv.form, conv.backend)


def _rounded_for_good(weight: Tensor, ranges: Tensor, backend: str) -> list[Tensor]:
    """A channel that is quiet in this call may be loud in another, so only those above the median are balanced."""
    shares = _shares(ranges)
    weight = _dense(weight if weight.dim() == 4 else weight[:, :, None, None])
    return _rounded(weight, shares.maximum(shares.median()), False, backend)


def _rounded(weight: Tensor, shares: Tensor, transposed: bool, backend: str) -> list[Tensor]:
    """The peaks of the pass's inputs and of its outputs, then any codes that the backend wants."""
    summed, other = (_row_peaks, _column_peaks) if transposed else (_column_peaks, _row_peaks)
    input_peaks = (summed(weight, None, backend) / shares).sqrt_()
    rounding = Rounding(input_peaks, other(weight, input_peaks, backend))
    return [*rounding[:2], *LAUNCHERS[backend].weight_codes(weight, rounding, transposed)]


def _shares(ranges: Any) -> Tensor:
    """Each channel's size beside the largest, in the sample where that is most. A sample with a NaN has no say."""
    peaks = _peaks(ranges)
    return (peaks / peaks.amax(1, keepdim=True)).nan_to_num_(0).amax(0).clamp_(min=_LEAST_SHARE)


def _dense(weight: Tensor) -> Tensor:
    return weight if is_dense(weight) else weight.contiguous()


def _matrix(weight: Tensor) -> Tensor:
    """[1, outputs, the rest in the order of memory]."""
    return (weight if weight.is_contiguous() else weight.permute(0, 2, 3, 1)).view(1, len(weight), -1)


def _row_peaks(weight: Tensor, column_peaks: Tensor | None, backend: str) -> Tensor:
    """Of each output channel, once each input channel is divided by its peak."""
    factors, taps = None if column_peaks is None else 1 / column_peaks, weight.shape[2] ** 2
    if factors is not None and taps > 1:
        factors = factors[:, None].expand(-1, taps).flatten() if weight.is_contiguous() else factors.repeat(taps)
    return QUANTIZE.backends[backend].row_grids(_matrix(weight).transpose(0, 1), factors)[3]


def _column_peaks(weight: Tensor, row_peaks: Tensor | None, backend: str) -> Tensor:
    """The same for each input channel."""
    extremes, inputs = QUANTIZE.backends[backend].column_extremes(_matrix(weight), row_peaks), weight.shape[1]
    by_input = extremes.view(extremes.shape[1], inputs, -1) if weight.is_contiguous() else extremes.view(-1, inputs, 1)
    return by_input.abs_().amax((0, 2)).clamp_(min=LEAST_PEAK)


def _peaks(ranges: Tensor) -> Tensor:
    return ranges.abs().amax(1).clamp_(min=LEAST_PEAK)


def _grids(form: str, x: Tensor, ranges: Any, peaks: Tensor, backend: str) -> Tensor:
    """A scale for each pixel would not factor out of a sum over taps, but one for each token does."""
    return QUANTIZE.backends[backend].row_grids(x.view(-1, 1, x.shape[3]) if form == "linear" else ranges, peaks)


def _samples(x: Tensor) -> int:
    return x.shape[0] if x.dim() > 2 else 1


def _new_ranges(x: Tensor, _: Any, form: str, backend: str) -> Tensor:
    return x.new_empty((_samples(x), 2, x.shape[-1 if form == "linear" else 1]), dtype=torch.float32)


@private_op(fake=_new_ranges)
def int8_ranges(x: Tensor, coefficients: Tensor | None, form: str, backend: str) -> Tensor:
    """With coefficients, those of the norm's SiLU, which follow from x's own."""
    if x.numel() == 0:
        return _new_ranges(x, None, form, backend).zero_()
    pixels = (x if form == "linear" else x.permute(0, 2, 3, 1)).contiguous()
    ends = QUANTIZE.backends[backend].column_extremes(pixels.view(_samples(x), -1, pixels.shape[-1]), None)
    if coefficients is not None:
        center, gain, offset = coefficients[:3, :, None]
        ends = torch.addcmul(offset, ends - center, gain)
    least, greatest = ends.aminmax(dim=1)
    if coefficients is None:
        return torch.stack([least, greatest], 1)
    return F.silu(torch.stack([least.clamp_(min=_SILU_LEAST_AT).minimum(greatest), greatest], 1), inplace=True)


@private_op(
    fake=lambda x, ranges, coefficients, weight, rounded, bias, residual, wants_moments, form, dtype, backend: (
        forward_results(form, dtype, x, weight, residual, wants_moments)
    ),
    flops=lambda call: conv_flops(call.x, call.out_val[0], call.weight, call.form),
    traffic=lambda call: nbytes(call.residual),
)
def int8_forward(
    x: Tensor,
    ranges: Tensor | None,
    coefficients: Tensor | None,
    weight: Tensor,
    rounded_weight: list[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    wants_moments: bool,
    form: str,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor]:
    y, moments = forward_results(form, dtype, x, weight, residual, wants_moments)
    if y.numel() == 0:
        return y, moments.zero_()
    _, weight, x, residual, out = for_launch(form, _dense(weight), x, residual, y)
    input_peaks, output_peaks, *codes = rounded_weight or _rounded(weight, _shares(ranges), False, backend)
    rounding = Rounding(input_peaks, output_peaks, _grids(form, x, ranges, input_peaks, backend))
    LAUNCHERS[backend].forward(
        rounding, codes, x, coefficients, weight, *unit_strides(bias), residual, out, moments if wants_moments else None
    )
    return y, moments


@private_op(
    fake=lambda grad_y, ranges, weight, x, coefficients, form, backend: input_gradient_results(form, grad_y, weight, x),
    flops=lambda call: conv_flops(call.out_val[0], call.grad_y, call.weight, call.form),
    traffic=lambda call: nbytes(call.x),
)
def int8_input_gradient(
    grad_y: Tensor,
    ranges: Tensor,
    weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    form: str,
    backend: str,
) -> tuple[Tensor, Tensor]:
    grad, sums = input_gradient_results(form, grad_y, weight, x)
    if grad.numel() == 0:
        return grad, sums.zero_()
    _, weight, grad_y, x, out = for_launch(form, _dense(weight), grad_y, x, grad)
    input_peaks, output_peaks, *codes = _rounded(weight, _shares(ranges), True, backend)
    rounding = Rounding(input_peaks, output_peaks, _grids(form, grad_y, ranges, input_peaks, backend))
    LAUNCHERS[backend].input_gradient(
        rounding, codes, grad_y, weight, x, coefficients, out, None if x is None else sums
    )
    return grad, sums


@private_op(
    fake=lambda *_: None,
    flops=lambda call: conv_flops(call.x, call.grad_y, call.grad_weight, call.form),
    mutates=("grad_weight",),
)
def int8_weight_gradient(
    grad_y: Tensor,
    grad_y_ranges: Tensor,
    x: Tensor,
    x_ranges: Tensor,
    coefficients: Tensor | None,
    grad_weight: Tensor,
    adds: bool,
    form: str,
    backend: str,
) -> None:
    if grad_y.numel() > 0:
        _, out, grad_y, x = for_launch(form, grad_weight, grad_y, x, samples=_samples(x))
        rounding = Rounding(_peaks(x_ranges), _peaks(grad_y_ranges))
        LAUNCHERS[backend].weight_gradient(rounding, grad_y, x, coefficients, out, adds)
    elif not adds:
        grad_weight.zero_()
