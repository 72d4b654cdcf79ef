"""`python -m benchmarks.host_time`: the host's time for a micro-batch of `paper`'s depth, without CUDA graphs.

The model has every layer of `paper` at a toy width, so that PyTorch's own ops on the CPU take little more than their
dispatch. Triton does all that it does for a launch, up to the driver's call, but compiles and launches nothing.
"""

import os
import statistics
import time
from dataclasses import replace
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)  # read when triton is imported

import torch
import triton

from benchmarks.static.offline_triton import AbsentCard
from mmvto_fast import UDiT, UDiTConfig, diffusion_loss
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.ops.dispatch import overriding

_ROUNDS = 15


def main() -> None:
    launches = []
    kernel = SimpleNamespace(function=0, packed_metadata=0, launch_metadata=lambda *_: None)
    kernel.run = lambda *_: launches.append(None)
    triton.runtime.driver.set_active(AbsentCard(90))
    triton.JITFunction._do_compile = lambda jit, key, _, device, *rest: jit.device_caches[device][0].setdefault(
        key, kernel
    )
    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = False
    os.environ["TRITON_INTERPRET"] = "1"  # only so that the ops take tensors on the CPU
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # the kernels' results are never written
    toy = replace(UDiTConfig.preset("paper"), widths=(8,) * 5, dit_width=16, heads=2, embedding_width=16)
    model, batch, seconds = UDiT(toy), random_batch((2,), (16, 16)), []
    rules = [{"family": "conv", "backends": ["library"]}, {"family": "attention", "backends": ["sdpa"]}]
    with overriding(*rules, {"backends": ["triton"]}):
        for _ in range(_ROUNDS):
            launches.clear()
            start = time.perf_counter()
            with torch.autocast("cpu", torch.bfloat16):
                loss = diffusion_loss(model, *batch)
            loss.backward()
            seconds.append(time.perf_counter() - start)
    print(f"{statistics.median(seconds) * 1e3:.0f} ms and {len(launches)} Triton launches a pass")


if __name__ == "__main__":
    main()
