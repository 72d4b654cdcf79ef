"""The `quantize` option, and the private ops that round a map or tokens to 8 bits and back."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.dispatch import Family, private_op
from mmvto_fast.ops.native import C
from mmvto_fast.ops.quantize import cpu, reference, triton
from mmvto_fast.ops.tensors import dense_map

QUANTIZE_MODES = ("none", "saved", "all")
QUANTIZE: Family[Any] = Family("quantize", {"reference": reference, "cpu": cpu, "triton": triton})
RUN = C.QUANTIZE_RUN_PIXELS  # the grids add 8 bytes to this many codes


def check_quantize(quantize: object) -> None:
    if quantize not in QUANTIZE_MODES:
        raise ValueError(f"quantize must be one of {', '.join(QUANTIZE_MODES)}, got {quantize!r}")


def select_quantizer(requested: str, x: Tensor) -> str:
    """The name of another family's backend leaves this one on `auto`."""
    return QUANTIZE.select(requested if requested in QUANTIZE.names else "auto", x)


def _dense(x: Tensor) -> Tensor:
    return dense_map(x)[0] if x.dim() == 4 else x.contiguous()


def _pixels_by_channels(x: Tensor) -> Tensor:
    """A view of a dense [N, C, H, W] map, or of [B, L, W] tokens as they are."""
    return x.flatten(2).transpose(1, 2) if x.dim() == 4 else x


def _encoded(x: Tensor, _: str) -> tuple[Tensor, Tensor]:
    pixels, channels = (x.shape[2] * x.shape[3], x.shape[1]) if x.dim() == 4 else x.shape[1:]
    grids = x.new_empty((x.shape[0], (pixels + RUN - 1) // RUN, 2, channels), dtype=torch.float32)
    return torch.empty_like(_dense(x), dtype=torch.uint8), grids


@private_op(fake=_encoded)
def to_eight_bits(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """The codes, in x's shape and memory format, and their grids."""
    x = _dense(x)
    codes, grids = _encoded(x, backend)
    if x.numel() > 0:
        QUANTIZE.backends[backend].encode(_pixels_by_channels(x), _pixels_by_channels(codes), grids, RUN)
    return codes, grids


@private_op(fake=lambda codes, grids, dtype, backend: torch.empty_like(_dense(codes), dtype=dtype))
def from_eight_bits(codes: Tensor, grids: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    codes = _dense(codes)
    x = torch.empty_like(codes, dtype=dtype)
    if x.numel() > 0:
        QUANTIZE.backends[backend].decode(_pixels_by_channels(x), _pixels_by_channels(codes), grids.contiguous(), RUN)
    return x
