"""Counts the bytes and FLOPs of the real model's forward and backward pass on fake tensors, which hold no memory.

Fake CUDA tensors cannot run backward, so a GPU's pass runs on fake CPU tensors under the rules that differ there.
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
from torch.utils.flop_counter import flop_registry

from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops import BACKENDS, auto_table, costs, torch_internals
from mmvto_fast.ops.conv import library as convs
from mmvto_fast.ops.dispatch import overriding

_MOVE_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "detach", "device", "lift_fresh"}


@dataclass(frozen=True)
class PassCount:
    """One forward and backward pass. The byte counts leave out the weights and the batch."""

    saved: int  # held between the two passes
    peak: int  # without the parameters' gradients
    peak_with_gradients: int  # when each gradient is allocated as the backward pass reaches it
    flops: int  # in convs, matmuls and attention
    traffic: Counter[str]  # read and written beyond their operands and results, by the op's name


@functools.cache
def count_pass(
    config: UDiTConfig,
    resolution: tuple[int, int],
    garment_counts: tuple[int, ...],
    backend: str = "auto",
    recompute: str = "cheap",
    precision: str = "bf16",
    device_type: str = "cuda",
    quantize: str = "none",
) -> PassCount:
    """`precision` is "bf16" for autocast over fp32 weights, "fp32", or "all bf16" for weights in bf16."""
    dtype = torch.bfloat16 if precision == "all bf16" else torch.float32
    with fake_model(config, resolution, garment_counts, backend, dtype, device_type) as (model, images, conditions):
        model.configure(recompute=recompute, quantize=quantize)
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
    device_type: str = "cuda",
) -> Iterator[tuple[UDiT, Tensor, Conditions]]:
    """A model, images and conditions that take no memory, to be run inside this block."""
    present = random_batch(garment_counts, (1, 1))[1].present  # the model reads it, so it stays real
    # Of a fused model's backends, only the convs' change what is kept and moved.
    rules = [{"family": "conv", "backends": [backend]}] if backend in BACKENDS["conv"] else []
    device_rules = _gpu_rules() if device_type == "cuda" else contextlib.nullcontext()
    with torch_internals.FakeTensorMode(allow_non_fake_inputs=True), device_rules, overriding(*rules):
        with torch.device("meta"):
            model = UDiT(config, backend if backend == "reference" else "auto")
        model.load_state_dict(
            {n: torch.empty(p.shape, dtype=dtype) for n, p in model.state_dict().items()}, assign=True
        )
        images, conditions = random_batch(garment_counts, resolution)
        yield model, images, conditions._replace(present=present)


def count_flops(call: Callable[[], object]) -> int:
    """In the convs, matmuls and attention of a call."""
    with _Counter() as counter:
        call()
    return counter.flops


@contextlib.contextmanager
def _gpu_rules() -> Iterator[None]:
    """The committed table's picks for a GPU, whose autocast runs the norms in fp32 and whose matmuls can write fp32."""

    def in_fp32(op: Any, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return op(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args), **kwargs)

    norms = {
        n: functools.partial(in_fp32, getattr(torch.ops.aten, n)) for n in ("group_norm", "layer_norm", "rms_norm")
    }
    rules = auto_table.rules_for("sm_90")
    devices, convs.WIDE_MATMUL_DEVICES = convs.WIDE_MATMUL_DEVICES, ("cpu",)
    try:
        with torch_internals.cpu_autocast_as_on_cuda(norms), overriding(*(rule | {"arch": "cpu"} for rule in rules)):
            yield
    finally:
        convs.WIDE_MATMUL_DEVICES = devices


class _Counter(torch_internals.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.gradients = self.peak = self.peak_with_gradients = self.flops = 0
        self.traffic: Counter[str] = Counter()

    def take_gradient(self, parameter: Tensor) -> None:
        self.gradients += parameter.nbytes
        parameter.grad = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        packet, name = op.overloadpacket, op.overloadpacket.__name__
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        for storage in {x.untyped_storage() for x in outputs} - {x.untyped_storage() for x in inputs}:
            self._allocate(storage)
        if packet in costs.TRAFFIC:
            self.traffic[name] += costs.TRAFFIC[packet](*args, out_val=result)
        if packet in torch_internals.CPU_SDPA_MATMULS:
            q, k = args[1:3] if name.endswith("backward") else args[:2]
            self.flops += 2 * torch_internals.CPU_SDPA_MATMULS[packet] * q.shape[2] * k.numel()
        elif packet in flop_registry:
            self.flops += flop_registry[packet](*(args[:2] if name == "mm" else args), out_val=result)
        elif not (packet in (*costs.TRAFFIC, torch_internals.UNMARKED_VIEW) or op.is_view or name in _MOVE_NOTHING):
            # One pass over each tensor that it reads and writes.
            is_first_unread = name in ("copy_", "zero_", "fill_", "normal_") or name.startswith("new_")
            self.traffic[name] += costs.nbytes(*inputs[is_first_unread or name.endswith("_like") :], *outputs)
        return result

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)
        self.peak_with_gradients = max(self.peak_with_gradients, self.live + self.gradients)
        weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live -= size


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_internals.tree_leaves(tree) if isinstance(leaf, Tensor)]
