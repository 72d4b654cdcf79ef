"""What the kernels need of a tensor: checks that name the argument, their memory formats, and a conv's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmvto_fast.ops.torch_internals import TRACING_TENSORS, in_dispatch_mode, is_transformed

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPE_CODES = {dtype: code for code, dtype in enumerate((*FLOAT_DTYPES, torch.int8))}  # as `DType` in csrc/dtype.h
VECTOR_BYTES = 16  # the most that a GPU's thread reads at once
_REAL_TENSORS = (Tensor, nn.Parameter)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a conv or a matmul with this tensor would run, under the autocast state in force."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type  # which builds a string each time
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else tensor.dtype


def is_ordinary(value: object) -> bool:
    """Whether our ops can stand in for PyTorch's on this value. A sharded or quantised tensor knows only PyTorch's."""
    return type(value) in (*_REAL_TENSORS, *TRACING_TENSORS) and value.dtype in FLOAT_DTYPES  # type: ignore[attr-defined]


def can_read_values(tensor: Tensor) -> bool:
    """Whether the host can look at the values without waiting for a GPU or breaking a trace."""
    if torch.compiler.is_compiling():
        return False
    return type(tensor) in _REAL_TENSORS and tensor.is_cpu and not (in_dispatch_mode() or is_transformed())


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES,
    device: torch.device | None = None,
) -> None:
    """Raise unless `value` is such a tensor. A string in `shape` names an axis of any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(dtype_name, dtypes))}, got {dtype_name(value.dtype)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, got {value.device}")
    if shape is not None and not _matches(value.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    # PyTorch's own ops, such as a copy before our kernel, would crash the process.
    if not torch.compiler.is_compiling() and type(value) in _REAL_TENSORS and not is_transformed():
        check_memory(name, value)


def _matches(actual: Sequence[int], expected: Sequence[int | str]) -> bool:
    if len(actual) != len(expected):
        return False
    for size, want in zip(actual, expected, strict=True):  # noqa: SIM110 (a generator would double the time)
        if not isinstance(want, str) and size != want:
            return False
    return True


def check_memory(name: str, tensor: Tensor) -> None:
    """Raise if the storage is smaller than the tensor, as FSDP leaves a weight that it has resharded."""
    held = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if held >= tensor.numel() or tensor.numel() == 0:
        return
    if held <= sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but its memory has been freed")


def is_channels_last(x: Tensor) -> bool:
    """Whether PyTorch's convs and norms take this map or conv weight for channels-last. It need not be dense."""
    strides = x.stride()
    return len(strides) in (4, 5) and strides[1] == 1 and 1 < strides[-1] <= strides[-2]


def map_format(channels_last: bool, dims: int = 4) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if dims == 4 else torch.channels_last_3d


def dense_map(x: Tensor) -> tuple[Tensor, bool]:
    """An [N, C, *spatial] map with no gaps, and whether its channels are innermost."""
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return x, True
    if x.stride(1) == 1:
        return x.movedim(1, -1).contiguous().movedim(-1, 1), True
    return x.contiguous(), False


def in_format_of(tensor: Tensor, dense: Tensor) -> Tensor:
    """`tensor` with the dtype and the strides of `dense`. Copies only if it has others."""
    if tensor.dtype == dense.dtype:
        strides, wanted = tensor.stride(), dense.stride()
        if strides == wanted or all(n == 1 or a == b for n, a, b in zip(dense.shape, strides, wanted, strict=True)):
            return tensor
    return torch.empty_like(dense).copy_(tensor)


def unit_stride(tensor: Tensor) -> Tensor:
    """`tensor` with adjacent elements along its last axis, as a slice from `chunk` has already."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def unit_strides(*tensors: Tensor | None) -> list[Any]:
    return [x if x is None or x.stride(-1) == 1 else x.contiguous() for x in tensors]


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def per_channel(tensors: Sequence[Tensor | None]) -> list[tuple[int, int, int]]:
    """Address, dtype and sample stride, of [C], [1, C] or [N, C] tensors."""
    return [
        (0, 0, 0) if x is None else (x.data_ptr(), DTYPE_CODES[x.dtype], x.stride(0) if x.numel() > x.size(-1) else 0)
        for x in tensors
    ]


def conv_result_shape(form: str, x: Tensor, weight: Tensor, backward: bool = False) -> tuple[int, ...]:
    """For a `Conv.form`. Going `backward`, x is the result's gradient and this is the input's shape."""
    channels = weight.shape[1] if (form == "up") != backward else weight.shape[0]
    if form == "linear":
        return *x.shape[:-1], channels
    samples, _, height, width = x.shape
    if form == ("down" if backward else "up"):
        return samples, channels, 2 * height, 2 * width
    return (
        (samples, channels, height // 2, width // 2) if form in ("down", "up") else (samples, channels, height, width)
    )


def forward_results(
    form: str, dtype: torch.dtype, x: Tensor, weight: Tensor, residual: Tensor | None, wants_moments: bool
) -> tuple[Tensor, Tensor]:
    dtype = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
    y = new_map(form, conv_result_shape(form, x, weight), dtype, x.device)
    return y, y.new_empty((2, *y.shape[:2]), dtype=torch.float32) if wants_moments else x.new_empty(0)


def input_gradient_results(form: str, grad_y: Tensor, weight: Tensor, x: Tensor | None) -> tuple[Tensor, Tensor]:
    """The gradient, and the two sums of a norm of x."""
    shape = conv_result_shape(form, grad_y, weight, backward=True)
    grad = new_map(form, shape, grad_y.dtype if x is None else x.dtype, grad_y.device)
    return grad, grad.new_empty(0) if x is None else x.new_empty((x.shape[0], 2, x.shape[1]), dtype=torch.float32)


def is_dense(weight: Tensor) -> bool:
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def new_map(form: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=map_format(form != "linear"))


def for_launch(form: str, weight: Tensor, *maps: Tensor | None, samples: int = 1) -> list[Any]:
    """The form, the weight and the maps. Tokens become a row of pixels for each of `samples`."""
    if form == "linear":
        rows = [None if x is None else x.contiguous().view(samples, 1, -1, x.shape[-1]) for x in maps]
        return ["1x1", weight[:, :, None, None], *rows]
    return [form, weight, *(None if x is None else x.permute(0, 2, 3, 1).contiguous() for x in maps)]
