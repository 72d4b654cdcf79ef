"""The attention that ours is timed against. Each function takes and returns [B, L, H, D], in some view."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mmvto_fast.bench.case import UnavailableError, compiled, optional_module
from mmvto_fast.ops.attention.flash_attn import PACKAGES

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_SDPA_KERNELS = {
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa flash in fp32": SDPBackend.FLASH_ATTENTION,
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# These skip absent garments too. Neither kind has a backward pass on the CPU.
SKIPPING_PEERS = ("flex", "varlen", "varlen flash-attn 2", "varlen flash-attn 3")


def sdpa_peers(device: torch.device, dtype: torch.dtype) -> list[str]:
    if device.type == "cuda":
        return ["sdpa flash", "sdpa cudnn", "sdpa efficient"]
    # On a CPU without 16-bit instructions fp32 is faster, casts included.
    return ["sdpa flash", *(["sdpa flash in fp32"] if dtype != torch.float32 else [])]


def dense_peer(name: str) -> Attend:
    """Attention to every key."""
    if name in _SDPA_KERNELS:
        return _tokens_first(functools.partial(_sdpa, _SDPA_KERNELS[name], name.endswith("fp32")))
    return _tokens_first(_eager) if name == "eager" else compiled(_tokens_first(_eager))


def flex_peer(q: Tensor, present: Tensor, keys: int) -> Attend:
    """Attention to [B, G · `keys`, H, D] under a block mask."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    on_device = present.to(q.device)
    sizes = len(q), None, q.shape[1], present.shape[1] * keys
    mask = create_block_mask(lambda sample, head, query, key: on_device[sample, key // keys], *sizes, q.device)
    return _tokens_first(functools.partial(compiled(flex_attention), block_mask=mask))


def varlen_peer(name: str, q: Tensor, present: Tensor, keys: int) -> Attend:
    """Attention to the present garments' keys, packed as [P, `keys`, H, D]."""
    if name == "varlen":
        attend = optional_module("torch.nn.attention.varlen").varlen_attn
    else:
        version = int(name[-1])
        if version == 3 and torch.cuda.get_device_capability(q.device) != (9, 0):
            raise UnavailableError("flash-attn 3 is for Hopper")
        attend = optional_module(PACKAGES[version][1]).flash_attn_varlen_func
    lengths = [[q.shape[1]] * len(q), (keys * present.sum(1)).tolist()]
    offsets = [torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32, device=q.device) for each in lengths]

    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *offsets, *map(max, lengths))
        return (out[0] if isinstance(out, tuple) else out).view_as(q)

    return function


def _eager(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v


def _sdpa(kernel: SDPBackend, in_fp32: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(kernel):
        if in_fp32:
            return scaled_dot_product_attention(q.float(), k.float(), v.float()).to(q.dtype)
        return scaled_dot_product_attention(q, k, v)


def _tokens_first(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)
