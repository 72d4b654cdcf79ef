"""The `flash_attn` backend: the optional FlashAttention packages, versions 2, 3 and 4.

Their public functions keep the backward pass to themselves, and it has to see the corrected result and log-sum-exp. So
this calls the functions one level down, as ring attention does.
"""

import functools
import importlib
from importlib import metadata
from types import ModuleType

import torch
from torch import Tensor

from mmvto_fast.ops.attention.dense import DenseKernel
from mmvto_fast.ops.attention.strides import empty_as
from mmvto_fast.ops.dispatch import architecture_name
from mmvto_fast.ops.torch_internals import constant_when_traced

# Version: distribution, module. Version 2 ships an early copy of version 4's module, so both must be there.
PACKAGES = {
    2: ("flash-attn", "flash_attn.flash_attn_interface"),
    3: ("flash-attn-3", "flash_attn_interface"),
    4: ("flash-attn-4", "flash_attn.cute.interface"),
}
# The versions to try on a GPU, best first. Version 4 has no backward pass before Hopper.
_VERSIONS = {"sm_90": (3, 4, 2), "sm_100": (4, 2), "sm_103": (4, 2), "sm_120": (2, 4)}
_LARGEST_HEAD_SIZE = {2: 256, 3: 256, 4: 128}


def refusal(q: Tensor) -> str | None:
    if not q.is_cuda:
        return f"it needs CUDA tensors, got {q.device.type}"
    if q.dtype == torch.float32:
        return "it needs bfloat16 or float16, got float32"
    limit, problems = _largest_head_size(q.device)
    if not limit:
        return problems or "it has no deterministic backward pass for this GPU"
    if q.shape[-1] % 8 != 0 or q.shape[-1] > limit:
        return f"it needs a head size that is a multiple of 8 and at most {limit}, got {q.shape[-1]}"
    return None


def choose_kernel(q: Tensor, k: Tensor, v: Tensor) -> DenseKernel:
    return KERNELS[version_for(q)]


def version_for(q: Tensor) -> int:
    """The version that serves a call which `refusal` has accepted."""
    fitting = (version for version in _versions(q.device) if q.shape[-1] <= _head_size_limit(version, q.device))
    return next(version for version in fitting if _import_problem(version) is None)


def _head_size_limit(version: int, device: torch.device) -> int:
    """Version 3's deterministic backward pass stops at 192, and version 4 has none for sm_120."""
    if torch.are_deterministic_algorithms_enabled():
        if version == 3:
            return 192
        if version == 4 and architecture_name(device) == "sm_120":
            return 0
    return _LARGEST_HEAD_SIZE[version]


def _versions(device: torch.device) -> tuple[int, ...]:
    return _VERSIONS.get(architecture_name(device), (2,))


@constant_when_traced
def _largest_head_size(device: torch.device) -> tuple[int, str]:
    """0 if no version for this GPU imports, and why not."""
    problems = {version: _import_problem(version) for version in _versions(device)}
    limits = [_head_size_limit(version, device) for version, problem in problems.items() if problem is None]
    return max(limits, default=0), "; ".join(filter(None, problems.values()))


@functools.cache
def _import_problem(version: int) -> str | None:
    distribution, _ = PACKAGES[version]
    try:
        metadata.version(distribution)
        _module(version)
    except metadata.PackageNotFoundError:
        return f"{distribution} is not installed"
    except Exception as error:  # a build for another torch or CUTLASS fails in many ways
        return f"{distribution} does not import: {error}"
    return None


def _module(version: int) -> ModuleType:
    return importlib.import_module(PACKAGES[version][1])


def _forward_2(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _module(2)._flash_attn_forward(q, k, v, **_options_2(scale), return_softmax=False)
    return out, lse


def _backward_2(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    grads = empty_as(q), empty_as(k), empty_as(v)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _module(2)._flash_attn_backward(
        grad_out.contiguous(), q, k, v, out, lse, *grads, **_options_2(scale), deterministic=deterministic
    )
    return grads


def _options_2(scale: float) -> dict[str, object]:
    no_mask = {"causal": False, "window_size_left": -1, "window_size_right": -1, "alibi_slopes": None}
    return {"softmax_scale": scale, "dropout_p": 0.0, "softcap": 0.0, **no_mask}


# Version 3 has renamed arguments between releases but kept their order, so these two pass them by position. The runs
# of None are its options for caches, ragged batches, rotary embeddings and fp8.
def _forward_3(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _module(3)._flash_attn_forward(q, k, v, *[None] * 20, scale, False)
    return out, lse


def _backward_3(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    grads = empty_as(q), empty_as(k), empty_as(v)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _module(3)._flash_attn_backward(
        grad_out.contiguous(), q, k, v, out, lse, *[None] * 6, *grads, scale, False, deterministic=deterministic
    )
    return grads


# Version 4 launches on the current device, wherever the tensors are.
def _forward_4(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(q):
        out, lse, *_ = _module(4)._flash_attn_fwd(q, k, v, softmax_scale=scale, return_lse=True)
    return out, lse


def _backward_4(
    grad_out: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, ...]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    with torch.cuda.device_of(q):
        return _module(4)._flash_attn_bwd(
            q, k, v, out, grad_out.contiguous(), lse, softmax_scale=scale, deterministic=deterministic
        )


KERNELS = {
    2: DenseKernel(_forward_2, _backward_2),
    3: DenseKernel(_forward_3, _backward_3),
    4: DenseKernel(_forward_4, _backward_4),
}
