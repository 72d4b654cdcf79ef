"""The `sdpa` backend: PyTorch's own flash kernels, called directly because the public function hides the log-sum-exp.

They take [B, H, L, D] views. Their backward passes want the dropout's random state, which is not read without dropout.
"""

import functools
import os
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mmvto_fast.ops.attention.dense import DenseKernel, from_heads_first
from mmvto_fast.ops.attention.strides import swapped, with_strides_of
from mmvto_fast.ops.dispatch import architecture_name, setting
from mmvto_fast.ops.torch_internals import constant_when_traced
from mmvto_fast.ops.torch_internals import sdpa as _aten

_EFFICIENT_LSE_MULTIPLE = 32
_FIRST_CUDNN_WITHOUT_NAN_FAULT = 92600


def refusal(q: Tensor) -> str | None:
    if not q.is_cuda:
        return None if q.is_cpu or q.is_meta else f"it needs CUDA or CPU tensors, got {q.device.type}"
    if q.shape[-1] % 8 != 0:
        return f"on a GPU it needs a head size that is a multiple of 8, got {q.shape[-1]}"
    return None if enabled_kernels(q) else "none of PyTorch's enabled attention kernels takes this dtype and head size"


def enabled_kernels(q: Tensor) -> tuple[str, ...]:
    """Those that take these queries now, in the auto table's order. A backward pass gets its forward pass's."""
    listed = setting("sdpa_kernels", "attention", q) if q.is_cuda else ()
    return tuple([name for name in listed if q.shape[-1] <= _head_size_limit(name, q.device, q.dtype)])


def misfit(q: Tensor, span: int, spans: int, keys: Sequence[Tensor] = ()) -> str | None:
    """Why it could not serve every outfit of up to `spans` spans of so many keys, with only cuDNN enabled."""
    if enabled_kernels(q) == ("cudnn",):
        for count in range(1, spans + 1):
            if fault := _cudnn_fault(q, count * span, keys):
                return f"cudnn {fault}, and PyTorch's other kernels are disabled"
    return None


def choose_kernel(q: Tensor, k: Tensor, v: Tensor, enabled: Sequence[str] = ()) -> DenseKernel:
    return KERNELS[kernel_name(q, k, v, enabled)]


def kernel_name(q: Tensor, k: Tensor, v: Tensor, enabled: Sequence[str] = ()) -> str:
    """The first that has no known fault on this dense call, of the `enabled` or else of those enabled now."""
    if not q.is_cuda:
        return "cpu"
    fault = None
    for name in enabled or enabled_kernels(q):
        if name != "cudnn" or not (fault := _cudnn_fault(q, k.shape[1], (k, v))):
            return name
    raise ValueError(f"backend 'sdpa' cannot serve this call: {f'cudnn {fault}' if fault else refusal(q)}")


@constant_when_traced
def _head_size_limit(name: str, device: torch.device, dtype: torch.dtype) -> int:
    """0 if the kernel cannot run at all. `torch.nn.attention.sdpa_kernel` switches kernels off here too."""
    if name not in GPU_KERNELS:
        raise ValueError(f"the auto table's sdpa_kernels must be among {', '.join(GPU_KERNELS)}, got {name!r}")
    if name == "efficient":
        return 65536 if torch.backends.cuda.mem_efficient_sdp_enabled() else 0
    if dtype == torch.float32:
        return 0
    if name == "flash":
        # Above 192 its backward pass needs more shared memory than consumer GPUs have.
        limit = 256 if architecture_name(device) in ("sm_80", "sm_90") else 192
        return limit if torch.backends.cuda.flash_sdp_enabled() else 0
    usable = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    # With this switch PyTorch stores the log-sum-exp token by token, and reads any that it is given in that order.
    is_ragged = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
    return 128 if usable and not is_ragged and _cudnn_version() else 0


def _cudnn_fault(q: Tensor, keys: int, others: Sequence[Tensor]) -> str | None:
    if keys == 1 or q.shape[1] == 1:
        return "does not take a single key or query"
    if keys % 128 == 64 and _cudnn_version() < _FIRST_CUDNN_WITHOUT_NAN_FAULT:
        return "before 9.26 gives NaN gradients for very negative logits when the key length is 64 mod 128"
    if any(stride == 0 for x in (q, *others) for stride in x.stride()):
        return "is not given expanded tensors"
    return None


@functools.cache
def _cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _aten.cudnn(q, k, v, None, True, scale=scale)
    return out, lse.squeeze(3)


def _cudnn_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    # PyTorch caches cuDNN's graph by the strides of q, k and v alone, so out and grad_out must follow q's strides.
    tensors = swapped((with_strides_of(grad_out, q), q, k, v, with_strides_of(out, q)))
    state = q.new_empty((), dtype=torch.int64)
    grads = _aten.cudnn_backward(
        *tensors, lse.unsqueeze(3), state, state, None, None, None, q.shape[1], k.shape[1], 0.0, False, scale=scale
    )
    return swapped(grads)


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _aten.flash(q, k, v, scale=scale)
    return out, lse


def _flash_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    tensors = swapped((grad_out, q, k, v, out))
    state = q.new_empty(2, dtype=torch.uint64)
    grads = _aten.flash_backward(
        *tensors, lse, None, None, q.shape[1], k.shape[1], 0.0, False, state, state, scale=scale
    )
    return swapped(grads)


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _aten.efficient(q, k, v, None, True, scale=scale)
    return out, lse[:, :, : q.shape[2]]


def _efficient_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    # It assumes that out is contiguous, and reads the log-sum-exp in whole tiles: inf gives the extra rows no weight.
    grad_out, *inputs, out = swapped((grad_out, q, k, v, out.contiguous()))
    lse = functional.pad(lse, (0, -q.shape[1] % _EFFICIENT_LSE_MULTIPLE), value=torch.inf)
    state = q.new_empty((), dtype=torch.int64)
    grads = _aten.efficient_backward(
        grad_out, *inputs, None, out, lse, state, state, 0.0, [True, True, True, False], scale=scale
    )
    return swapped(grads[:3])


@functools.cache
def _cpu_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without 16-bit instructions the CPU kernel's backward pass is several times slower than in fp32."""
    native = torch.cpu.get_capabilities().get("avx512_bf16" if dtype == torch.bfloat16 else "amx_fp16")
    return dtype if native else torch.float32


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if (dtype := _cpu_compute_dtype(q.dtype)) is not q.dtype:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _aten.cpu(q, k, v, scale=scale)


def _cpu_backward(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    tensors = swapped(x.to(_cpu_compute_dtype(q.dtype)) for x in (grad_out, q, k, v, out))
    grads = _aten.cpu_backward(*tensors, lse, 0.0, False, scale=scale)
    return swapped(grads)


GPU_KERNELS = {
    "cudnn": from_heads_first(_cudnn_forward, _cudnn_backward),
    "flash": from_heads_first(_flash_forward, _flash_backward),
    "efficient": from_heads_first(_efficient_forward, _efficient_backward),
}
KERNELS = GPU_KERNELS | {"cpu": from_heads_first(_cpu_forward, _cpu_backward)}
