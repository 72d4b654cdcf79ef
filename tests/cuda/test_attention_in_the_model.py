"""The model's `backend="cuda"` and the CUDA attention."""

import pytest
import torch

from mmvto_fast.bench.check import relative_error
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.nn.blocks import Context, DiTBlock
from tests.support.devices import HAS_GPU

pytestmark = [pytest.mark.xdist_group("cuda_emulator"), pytest.mark.skipif(HAS_GPU, reason="runs on the emulator")]


def block_results(heads, dtype, **execution):
    """The output and every gradient of one block of width 64, where two samples share a garment."""
    torch.manual_seed(0)
    block = DiTBlock(64, heads, 8, 8)
    randomize(block)
    block.configure(**execution)
    x, *conditions = (torch.randn(shape) for shape in ((2, 12, 64), (2, 8), (2, 6, 8), (2, 12, 8), (2, 12, 8)))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        out = block(x, Context(*conditions, slots=torch.tensor([[0, 1, -1], [-1, 1, -1]])))
    return out, *torch.autograd.grad(out, list(block.parameters()), x.to(out.dtype))


@pytest.mark.parametrize("recompute", ["none", "cheap"])
def test_both_attentions_of_a_block_reach_the_kernels(attention, recompute):
    got = block_results(1, torch.float16, backend="cuda", recompute=recompute)
    assert (attention.kernels.count("forward"), attention.kernels.count("key_gradient")) == (2, 2)
    want, peer = (block_results(1, dtype) for dtype in (torch.float32, torch.float16))
    errors, peer_errors = (max(map(relative_error, results, want)) for results in (got, peer))
    assert errors < 2 * peer_errors


@pytest.mark.parametrize(("heads", "dtype"), [(1, torch.float32), (2, torch.float16)], ids=["fp32", "head size 32"])
def test_attention_that_the_kernels_refuse_stays_on_auto(attention, heads, dtype):
    assert all(map(torch.equal, block_results(heads, dtype, backend="cuda"), block_results(heads, dtype)))
    assert attention.launches == []
