"""Where each backend's tests run: on the card when there is one, and in Triton's interpreter when not."""

import contextlib

import pytest
import torch

from mmvto_fast import _C

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPES = [pytest.param(getattr(torch, name), id=name) for name in ("float32", "bfloat16", "float16")]


def device_for(backend):
    return torch.device("cpu") if backend == "cpu" else DEVICE


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def backends(*names):
    """Test parameters for these backends; those that only a card can run carry the `gpu` mark."""
    built = pytest.mark.skipif(not _C.CUDA_ARCHITECTURES, reason="mmvto_fast was built without nvcc")
    marks = {"cuda": [pytest.mark.gpu, built], "flash_attn": [pytest.mark.gpu]}
    return [pytest.param(name, marks=marks.get(name, [])) for name in names]


def slow_if_interpreted(names):
    """Test parameters, of which `triton` needs a GPU or --large."""
    return [pytest.param(name, marks=[pytest.mark.large] * (name == "triton" and not HAS_GPU)) for name in names]


def first_always(values, count=1):
    """Test parameters, of which the later ones run with --large."""
    return [pytest.param(value, marks=[pytest.mark.large] * (i >= count)) for i, value in enumerate(values)]
