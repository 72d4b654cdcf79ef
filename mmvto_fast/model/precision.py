"""The precision that a step computes in."""

import contextlib
from collections.abc import Iterator

import torch

PRECISIONS = ("auto", "bf16", "fp32")


def resolve_precision(precision: str, device: torch.device) -> str:
    """`auto` is bf16, except on a CPU with no bf16 instructions, where bf16 convs are far slower than fp32 ones."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if precision != "auto":
        return precision
    if device.type == "cpu" and not any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16")):
        return "fp32"
    return "bf16"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=resolve_precision(precision, device) == "bf16")


@contextlib.contextmanager
def exact_convs(precision: str) -> Iterator[None]:
    """To enclose the backward pass too. Left alone, cuDNN multiplies fp32 in TF32, which has 10 bits."""
    if precision != "fp32":
        yield
        return
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
