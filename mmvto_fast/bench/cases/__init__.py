"""The cases of each family of ops, and those that a model's shapes give."""

from dataclasses import replace

import torch

from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.cases.attention import ConcatCase, GarmentCase
from mmvto_fast.bench.cases.conv import ConvCase, NormConvCase
from mmvto_fast.bench.cases.norm import NormCase
from mmvto_fast.bench.cases.quantize import RoundTripCase
from mmvto_fast.bench.cases.tokens import AdaLNCase, GeluCase, HeadNormCase
from mmvto_fast.model.config import UDiTConfig

_MIXED = ("110", "001", "111", "010")


def model_cases(config: UDiTConfig, resolution: tuple[int, int], dtype: torch.dtype, batch: int = 1) -> list[OpCase]:
    """Each op that the model calls, on the maps of the first, middle and last level and on its tokens."""
    config.check_resolution(*resolution)
    (height, width), last = resolution, len(config.widths) - 1
    tokens = (batch, height * width // config.stride**2, config.dit_width)
    heads = (*tokens[:2], config.heads, config.dit_width // config.heads)
    cases: list[OpCase] = []
    for level in sorted({0, (last + 1) // 2, last}):
        shape = (batch, config.widths[level], height >> level, width >> level)
        groups, forms = min(32, shape[1] // 4), ["1x1", *["down"] * (level < last), *["up"] * (level > 0)]
        cases += [
            NormCase(shape, dtype, groups=groups),
            NormConvCase(shape, dtype, groups=groups),
            RoundTripCase(shape, dtype),
        ]
        cases += [ConvCase(shape, dtype, form) for form in forms]
    cases += [ConvCase(tokens, dtype, "linear"), AdaLNCase(tokens, dtype), GeluCase(tokens, dtype)]
    attention = GarmentCase(heads, dtype, packed=True), ConcatCase(heads, dtype, joined=True), ConcatCase(heads, dtype)
    # The gain's gradient has one value a head, and the error of only a few values is luck.
    return [*cases, HeadNormCase((*heads[:2], 3, max(16, config.heads), heads[3]), dtype), *attention]


def mixed_outfits(config: UDiTConfig, resolution: tuple[int, int], dtype: torch.dtype) -> OpCase:
    """Cross-attention as training has it, for which a library needs several calls and our kernels one."""
    [alike] = [case for case in model_cases(config, resolution, dtype, len(_MIXED)) if isinstance(case, GarmentCase)]
    return replace(alike, outfits=_MIXED)
