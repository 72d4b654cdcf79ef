"""Runs a real second optimiser step, and prints its peak memory beside `plan`'s: `python -m benchmarks.peak_memory`.

The step is in bf16 autocast, with two micro-batches of one three-garment sample and no EMA. The first
step only has to make Adam allocate, so it runs on small pictures. On a CPU the figure is the growth of the process's
resident memory; on a GPU it is the allocator's peak.
"""

import ctypes
import json
import re
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.command import run
from mmvto_fast import UDiT, UDiTConfig, diffusion_loss
from mmvto_fast.bench.rows import stamped
from mmvto_fast.cli import options
from mmvto_fast.environment import default_device
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.model.synthetic import random_batch, randomize
from mmvto_fast.training.optimizer import make_optimizer, weight_dtype
from mmvto_fast.training.plan import GIB, Setup, plan_step
from mmvto_fast.training.step import accumulate_gradients, update_if_finite

_MMAP_THRESHOLD_OPTION = -3  # M_MMAP_THRESHOLD in glibc's malloc.h


class MatmulsInFloat32(TorchDispatchMode):
    """For a CPU with no bf16 instructions, where this step would take many hours.

    Each conv, matmul and attention call widens its bf16 operands and rounds its results back. Every tensor that
    outlives a call is as it would be anyway, and the wide copies only add to the measured peak.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        is_matmul = name in ("mm", "addmm", "bmm") or name.startswith(("convolution", "attention"))
        if not is_matmul or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs)
        if name.startswith("convolution") and len(args[0]) > 1:
            return self._sample_by_sample(op, args)
        result = op(*tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args), **kwargs)
        if name == "attention_forward":  # its log-sum-exp stays fp32
            return result[0].bfloat16(), result[1]
        return tree_map_only(Tensor, Tensor.bfloat16, result)

    def _sample_by_sample(self, op: Any, args: Any) -> Any:
        """Keeps the wide copies to one sample's."""
        batched = 1 if op is torch.ops.aten.convolution.default else 2
        samples = zip(*(tensor.split(1) for tensor in args[:batched]), strict=True)
        results = [self.__torch_dispatch__(op, (), (*sample, *args[batched:])) for sample in samples]
        if batched == 1:
            return torch.cat(results)
        grads_x, grads_weight, _ = zip(*results, strict=True)
        return torch.cat(grads_x) if args[-1][0] else None, sum(grads_weight) if args[-1][1] else None, None


def _process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def main(
    preset: Annotated[str, options.PRESET] = "paper",
    resolution: options.Resolution = "1024x512",
    recompute: Annotated[str, options.RECOMPUTE] = "block",
    optimizer: Annotated[str, options.OPTIMIZER] = "adam",
    quantize: Annotated[str, options.QUANTIZE] = "none",
    backend: Annotated[str, options.BACKEND] = "auto",
) -> None:
    device, config, size = default_device(), UDiTConfig.preset(preset), options.parse_resolution(resolution)
    settings = {"backend": backend, "recompute": recompute, "quantize": quantize}
    plan = plan_step(Setup(config, size, 2, **settings, optimizer=optimizer, ema="off", device_type=device.type))
    # Left alone, glibc keeps freed blocks of up to 32 MB, which would count as resident.
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD_OPTION, 2**18)
    before = _process_bytes("VmRSS")
    with device:
        model = UDiT(config, **settings).to(weight_dtype(optimizer))
    randomize(model)
    adam = make_optimizer(model.parameters(), optimizer, 1e-5)
    widened = resolve_precision("auto", device) == "fp32" and backend != "cpu"

    def step(size: tuple[int, int]) -> float:
        losses = [(0.5, partial(diffusion_loss, model, *random_batch([3], size, device))) for _ in range(2)]
        with MatmulsInFloat32() if widened else torch.enable_grad():
            loss, norm = accumulate_gradients(model, losses, "bf16")
        assert update_if_finite(adam, norm.item())
        return loss.item()

    step((4 * config.stride, 2 * config.stride))
    start, loss = time.monotonic(), step(size)
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _process_bytes("VmHWM") - before
    row = {"op": "peak memory", "preset": preset, "resolution": resolution, **settings}
    row |= {"optimizer": optimizer, "measured_gib": peak / GIB, "planned_gib": plan.peak / GIB, "loss": loss}
    print(json.dumps(stamped(row | {"elapsed": round(time.monotonic() - start), "matmuls_in_fp32": widened}, device)))


if __name__ == "__main__":
    run(main)
