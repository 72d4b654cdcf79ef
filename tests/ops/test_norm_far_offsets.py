"""The Triton norm kernels at offsets past 2^31, in the interpreter.

The map is real, but only its last sample is touched and only that sample's programs run, so the rest costs no memory.
"""

import pytest
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from mmvto_fast import film_group_norm
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from tests.support.devices import HAS_GPU

SAMPLE = (16, 32, 32)
SAMPLES = 2**31 // (16 * 32 * 32) + 1


@pytest.fixture
def last_sample_only(monkeypatch):
    """Every norm kernel numbers its programs sample by sample."""
    launch, program_id, skipped = GridExecutor.__call__, InterpreterBuilder.create_get_program_id, [0]

    def launch_tail(executor, *args, **kwargs):
        programs = executor.grid[0] // SAMPLES
        executor.grid, skipped[0] = (programs,), executor.grid[0] - programs
        return launch(executor, *args, **kwargs)

    def shifted_id(builder, axis):
        own = program_id(builder, axis)
        return TensorHandle(own.data + skipped[0], own.dtype)

    monkeypatch.setattr(GridExecutor, "__call__", launch_tail)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)  # it would copy each map onto itself
    monkeypatch.setattr(InterpreterBuilder, "create_get_program_id", shifted_id)


@pytest.mark.skipif(HAS_GPU, reason="with --large the GPU runs the whole map")
@pytest.mark.usefixtures("last_sample_only")
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_the_sample_past_2_to_the_31(memory_format):
    x = torch.empty((SAMPLES, *SAMPLE), dtype=torch.bfloat16, memory_format=memory_format)
    grad_y = torch.empty_like(x)
    x[-1], grad_y[-1] = torch.randn(2, *SAMPLE)

    def last_results(x, grad_y, backend):
        y = film_group_norm(x.requires_grad_(), 4, backend=backend)
        return y[-1], torch.autograd.grad(y, x, grad_y)[0][-1]

    want = last_results(x[-1:].float(), grad_y[-1:].float(), "reference")
    for got, wanted in zip(last_results(x, grad_y, "triton"), want, strict=True):
        assert relative_error(got, wanted) <= ERROR_LIMITS[torch.bfloat16]
