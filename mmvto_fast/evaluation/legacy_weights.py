"""Reads torch.save's format from before zip files, which the published Inception and LPIPS weights are in.

PyTorch reads it only by running the file's code. It is five pickles (three of header, the tensors, and the order of
their storages), then each storage's length and bytes. Here the names in it stand for inert records, and nothing runs.
"""

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

_HEADERS, _LENGTH_BYTES = 3, 8
_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}


class _Describer(pickle.Unpickler):
    """Gives each tensor as its storage's dtype and key, then its offset, shape and strides."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: (*storage, offset, shape, strides)
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")

    def persistent_load(self, pid: Any) -> tuple[torch.dtype, str]:
        _, dtype, key, _, _, view = pid
        if view is not None:
            raise pickle.UnpicklingError("views of storages are not supported")
        return dtype, key


def read_legacy(data: bytes) -> dict[str, Tensor]:
    file = io.BytesIO(data)
    *_, described, keys = (_Describer(file).load() for _ in range(_HEADERS + 2))
    dtypes, storages = {key: dtype for dtype, key, *_ in described.values()}, {}
    for key in keys:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        values = bytearray(file.read(length * dtypes[key].itemsize))
        storages[key] = torch.frombuffer(values, dtype=dtypes[key], count=length)
    return {
        name: storages[key].as_strided(shape, strides, offset)
        for name, (_, key, offset, shape, strides) in described.items()
    }
