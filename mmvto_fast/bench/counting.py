"""Counts the bytes and FLOPs of the real model's forward and backward pass on fake tensors, which hold no memory.

Fake CUDA tensors cannot run backward, so the model runs on fake CPU tensors under the rules that differ on a GPU.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops import costs
from mmvto_fast.ops.conv import library as convs

# Products of query and key length that each makes; a flash backward pass computes the scores again.
_ATTENTION_PRODUCTS = {
    "_scaled_dot_product_flash_attention_for_cpu": 2,
    "_scaled_dot_product_flash_attention_for_cpu_backward": 5,
}
_MOVE_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach", "device", "lift_fresh"}


@dataclass(frozen=True)
class PassCount:
    """One forward and backward pass. The byte counts leave out the weights and the batch."""

    saved: int  # held between the two passes
    peak: int  # without the parameters' gradients
    peak_with_gradients: int  # when each gradient is allocated as the backward pass reaches it
    flops: int  # in convs, products and attention
    traffic: Counter[str]  # read and written by every other op, by the op's name


@functools.cache
def count_pass(
    config: UDiTConfig,
    resolution: tuple[int, int],
    garment_counts: tuple[int, ...],
    backend: str = "auto",
    recompute: str = "cheap",
    precision: str = "bf16",
) -> PassCount:
    """`precision` is "bf16" for autocast over fp32 weights, "fp32", or "all bf16" for weights in bf16."""
    dtype = torch.bfloat16 if precision == "all bf16" else torch.float32
    with fake_model(config, resolution, garment_counts, backend, dtype) as (model, images, conditions):
        model.configure(recompute=recompute)
        counter = _Counter()
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(counter.take_gradient)
        with counter:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = diffusion_loss(model, images, conditions)
            saved = counter.live
            loss.backward()
    return PassCount(saved, counter.peak, counter.peak_with_gradients, counter.flops, counter.traffic)


@contextlib.contextmanager
def fake_model(
    config: UDiTConfig,
    resolution: tuple[int, int],
    garment_counts: tuple[int, ...],
    backend: str = "auto",
    dtype: torch.dtype = torch.float32,
) -> Iterator[tuple[UDiT, Tensor, Conditions]]:
    """A model, images and conditions that take no memory, to be run inside this block."""
    present = random_batch(garment_counts, (1, 1))[1].present  # the model reads it, so it stays real
    with FakeTensorMode(allow_non_fake_inputs=True), _gpu_rules():
        with torch.device("meta"):
            model = UDiT(config, backend)
        model.load_state_dict(
            {n: torch.empty(p.shape, dtype=dtype) for n, p in model.state_dict().items()}, assign=True
        )
        images, conditions = random_batch(garment_counts, resolution)
        yield model, images, conditions._replace(present=present)


def count_flops(call: Callable[[], object]) -> int:
    """In the convs, products and attention of a call."""
    with _Counter() as counter:
        call()
    return counter.flops


@contextlib.contextmanager
def _gpu_rules() -> Iterator[None]:
    """CUDA's autocast runs the norms in fp32, and its products can write fp32."""

    def in_fp32(op: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return op(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)

    library, devices = torch.library.Library("aten", "IMPL"), convs.WIDE_MATMUL_DEVICES
    for name in ("group_norm", "layer_norm", "rms_norm"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):
            library.impl(name, functools.partial(in_fp32, getattr(torch.ops.aten, name)), "AutocastCPU")
    convs.WIDE_MATMUL_DEVICES = ("cpu",)
    try:
        yield
    finally:
        convs.WIDE_MATMUL_DEVICES = devices
        library._destroy()


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.gradients = self.peak = self.peak_with_gradients = self.flops = 0
        self.traffic: Counter[str] = Counter()

    def take_gradient(self, parameter: Tensor) -> None:
        self.gradients += parameter.nbytes
        parameter.grad = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        inputs, outputs = ([t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in ((args, kwargs), result))
        known = [tensor.untyped_storage() for tensor in inputs]
        for storage in {tensor.untyped_storage() for tensor in outputs}.difference(known):
            self._allocate(storage)
        if name in _ATTENTION_PRODUCTS:
            self.flops += 2 * _ATTENTION_PRODUCTS[name] * _attention_multiplies(name, args)
        elif op.overloadpacket in flop_registry:
            operands = args[:2] if name == "mm" else args
            self.flops += flop_registry[op.overloadpacket](*operands, out_val=result)
        elif op.overloadpacket in costs.TRAFFIC:
            self.traffic[name] += costs.TRAFFIC[op.overloadpacket](*args, out_val=result)
        elif not op.is_view and name not in _MOVE_NOTHING:
            self.traffic[name] += sum(map(_distinct_bytes, _passes(name, args, inputs) + outputs))
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


def _passes(name: str, args: Any, inputs: list[Tensor]) -> list[Tensor]:
    """The tensors that an op reads, once for each pass over them. PyTorch's own ops are granted a single pass."""
    if name in ("copy_", "zero_", "fill_", "normal_") or name.startswith("new_") or name.endswith("_like"):
        return inputs[1:]
    return inputs


def _distinct_bytes(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def _attention_multiplies(name: str, args: Any) -> int:
    """In one product of queries and keys. Each of the model's packed garments belongs to one sample."""
    q, k = args[1:3] if name.endswith("backward") else args[:2]
    return q.shape[2] * k.numel()
