"""`train --profile`: a trace of one step with the model's parts marked, and the kernels that took the longest."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import DeviceType

from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops.torch_internals import after_backward
from mmvto_fast.publishing import write_file
from mmvto_fast.training.watching import say

PARTS = ("person_encoder", "garment_encoder", "image_encoder", "dit", "decoder")
TOP_KERNELS, _NAME_COLUMNS = 15, 56


@contextmanager
def traced(path: Path, model: UDiT) -> Iterator[None]:
    """Write a `torch.profiler` trace of the host and the device, for Perfetto or chrome://tracing."""
    device = model.garment_kinds.device
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler, _marking(model):
        yield
        torch.get_device_module(device).synchronize(device)
    write_file(path, lambda draft: profiler.export_chrome_trace(str(draft)))
    say(f"wrote {path}\n{top_kernels(profiler, device)}")


def top_kernels(profiler: Any, device: torch.device) -> str:
    """On a CPU they are ops, each without the time of those that it calls."""
    times, calls = Counter[str](), Counter[str]()
    for event in profiler.events():
        if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == (device.type == "cuda"):
            times[event.name] += event.device_time if device.type == "cuda" else event.self_cpu_time_total
            calls[event.name] += 1
    lines = [f"{'ms':>9} {'share':>6} {'calls':>6}  {times.total() / 1000:.1f} ms in {calls.total()} kernels"]
    for name, time in times.most_common(TOP_KERNELS):
        short = name.removeprefix("void ").replace("(anonymous namespace)::", "")[:_NAME_COLUMNS]
        lines.append(f"{time / 1000:9.2f} {time / times.total():6.1%} {calls[name]:6}  {short}")
    return "\n".join(lines)


@contextmanager
def _marking(model: UDiT) -> Iterator[None]:
    """By global hooks, which leave the fused pass as it is. A part's backward pass lasts until the next starts."""
    names, current = {model.get_submodule(name): name for name in PARTS}, ExitStack()

    def mark(name: str) -> None:
        current.close()
        current.enter_context(torch.profiler.record_function(name))

    def mark_backward(name: str) -> None:
        mark(f"{name} backward")
        after_backward(current.close)

    def before(module: nn.Module, _: Any) -> None:
        if module in names:
            mark(names[module])

    def after(module: nn.Module, _: Any, result: Tensor | list[Tensor]) -> None:
        if module in names:
            current.close()
            if (last := result if isinstance(result, Tensor) else result[-1]).grad_fn:
                last.grad_fn.register_prehook(lambda _: mark_backward(names[module]))

    with current, register_module_forward_pre_hook(before), register_module_forward_hook(after):
        yield
