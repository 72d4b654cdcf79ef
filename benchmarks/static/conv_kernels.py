"""The Triton conv kernels at the shapes of `paper` at 1024×512, each with the fullest epilogues that its layer uses."""

from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks.static.report import Row, triton_rows
from mmvto_fast.kernels.conv import maps
from mmvto_fast.kernels.conv.rounding import weight_codes
from mmvto_fast.kernels.conv.weight_gradient import int8_weight_gradient, weight_gradient
from mmvto_fast.model.config import PRESETS
from mmvto_fast.ops.conv.triton import prepare
from mmvto_fast.ops.tensors import dtype_name


class Layer(NamedTuple):
    form: str
    inputs: int
    outputs: int
    level: int  # of the smaller map
    dtype: torch.dtype = torch.bfloat16
    after_norm: bool = False
    int8: bool = False


# Samples, height and width. They must all share one set of compiled kernels.
_BATCHES = [(1, (1024, 512)), (3, (1008, 496)), (16, (16, 16))]
_PAPER = PRESETS["paper"]
_LEVELS = {width: level for level, width in reversed(list(enumerate(_PAPER.widths)))}
LAYERS = {
    **{f"level {level}": Layer("3x3", width, width, level, after_norm=True) for width, level in _LEVELS.items()},
    "stem": Layer("3x3", 3, 128, 0),
    "stem with a pose": Layer("3x3", 21, 128, 0),
    "head": Layer("3x3", 128, 3, 0, after_norm=True),
    "down": Layer("down", 128, 256, 2),
    "up": Layer("up", 256, 128, 2),
    "linear": Layer("1x1", _PAPER.dit_width, 4 * _PAPER.dit_width, 4),
    "level 0, fp16": Layer("3x3", 128, 128, 0, torch.float16, True),
    "level 0, fp32": Layer("3x3", 128, 128, 0, torch.float32, True),
    "level 0, INT8": Layer("3x3", 128, 128, 0, after_norm=True, int8=True),
    "level 4, INT8": Layer("3x3", 768, 768, 4, after_norm=True, int8=True),
    "linear, INT8": Layer("1x1", _PAPER.dit_width, 4 * _PAPER.dit_width, 4, int8=True),
}


def launch(layer: Layer, samples: int = 1, size: tuple[int, int] = (1024, 512)) -> None:
    def new(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def new_map(channels: int, is_fine: bool) -> torch.Tensor:
        return new(samples, *(side >> (layer.level - is_fine) for side in size), channels, dtype=dtype)

    form, dtype, side = layer.form, layer.dtype, {"3x3": 3, "1x1": 1}.get(layer.form, 2)
    x, y = new_map(layer.inputs, form == "down"), new_map(layer.outputs, form == "up")
    grad_weight = new(*((layer.inputs, layer.outputs) if form == "up" else (layer.outputs, layer.inputs)), side, side)
    weight, per_channel = prepare(grad_weight, dtype), new(samples, 2, layer.inputs)
    residual, moments = (None, None) if form == "1x1" else (y, per_channel)
    source, sums = (x, per_channel) if layer.after_norm else (None, None)
    if not layer.int8:
        maps.forward(form, dtype, x, None, weight, per_channel, residual, y, moments)
        maps.input_gradient(form, dtype, y, weight, source, sums, x, sums, source)
        weight_gradient(form, dtype, y, x, None, grad_weight, True)
        return
    rounding = per_channel, per_channel, new(4, samples if layer.after_norm else x[..., 0].numel())
    codes, transposed = (weight_codes(grad_weight, rounding, flips) for flips in (False, True))
    maps.int8_forward(rounding, codes, x, sums, weight, per_channel, residual, y, moments)
    maps.int8_input_gradient(rounding, transposed, y, weight, source, sums, x, sums)
    int8_weight_gradient(rounding, y, x, sums, grad_weight, True)


def layer_rows(arch: int, name: str) -> list[Row]:
    layer = LAYERS[name]
    case = f"{name}: {layer.inputs} to {layer.outputs}, {dtype_name(layer.dtype)}"
    found = triton_rows(arch, case, lambda: [launch(layer, *batch) for batch in _BATCHES])
    if layer.dtype == torch.float32:  # tensor cores have no true fp32
        found = [replace(row, needs_matrix_instructions=False) for row in found]
    if layer.inputs % 8 or layer.outputs % 8:  # such a map's pixels are not 16 bytes apart
        found = [replace(row, least_wide_load_share=0.0) for row in found]
    # A contiguous 3×3 weight has its taps innermost. A map's coefficients and grids are a few bytes, but many loads.
    shares = {"conv_round_weight": 0.0 if layer.form == "3x3" else 0.8, "conv_round_map": 0.6}
    if layer.int8 and layer.level == 0:  # the loop's nine steps are unrolled, so the epilogue's loads count too
        shares["conv_forward"] = 0.75
    return [replace(row, least_wide_load_share=shares.get(row.code.kernel, row.least_wide_load_share)) for row in found]


def rows(arch: int) -> list[Row]:
    return [row for name in LAYERS for row in layer_rows(arch, name)]


def quick_rows(arch: int) -> list[Row]:
    return layer_rows(arch, "level 0") + layer_rows(arch, "level 0, INT8")
