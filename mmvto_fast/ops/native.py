"""The one door to `mmvto_fast._C`, the kernels of `csrc/`. They take addresses and sizes, and allocate no tensor."""

import importlib.util
from collections.abc import Sequence

from torch import Tensor

from mmvto_fast.ops.tensors import FLOAT_DTYPES

if importlib.util.find_spec("mmvto_fast._C") is None:
    raise ImportError("the native module mmvto_fast._C is not built: run `make setup` or `pip install .`")
from mmvto_fast import _C as C

DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}

__all__ = ["DTYPE_CODES", "C", "per_channel"]


def per_channel(tensors: Sequence[Tensor | None]) -> list[tuple[int, int, int]]:
    """Address, dtype and sample stride, of [C], [1, C] or [N, C] tensors."""
    return [
        (0, 0, 0) if x is None else (x.data_ptr(), DTYPE_CODES[x.dtype], x.stride(0) if x.numel() > x.size(-1) else 0)
        for x in tensors
    ]
