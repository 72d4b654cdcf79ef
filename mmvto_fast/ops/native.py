"""The one door to `mmvto_fast._C`, the kernels of `csrc/`. They take addresses and sizes, and allocate no tensor."""

import importlib.util

from mmvto_fast.ops.tensors import FLOAT_DTYPES

if importlib.util.find_spec("mmvto_fast._C") is None:
    raise ImportError("the native module mmvto_fast._C is not built: run `make setup` or `pip install .`")
from mmvto_fast import _C as C

DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}

__all__ = ["DTYPE_CODES", "C"]
