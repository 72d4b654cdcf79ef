"""The one door to `mmvto_fast._C`, the kernels of `csrc/`. They take addresses and sizes, and allocate no tensor."""

import importlib.util

if importlib.util.find_spec("mmvto_fast._C") is None:
    raise ImportError("the native module mmvto_fast._C is not built: run `make setup` or `pip install .`")
from mmvto_fast import _C as C

__all__ = ["C"]
