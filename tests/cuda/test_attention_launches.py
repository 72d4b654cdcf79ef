"""What the CUDA attention launches, how much work that is, and how it fails."""

import functools

import pytest
import torch

from mmvto_fast import _C
from mmvto_fast.ops.attention import attention_backend, cuda, garment_cross_attention, joined_attention
from tests.cuda.emulated import stream_of
from tests.ops.attention_cases import (
    FORMS,
    assert_attention_right,
    both_passes,
    deterministic,
    op_for,
    present_of,
    qkv,
    small_case,
    with_cond,
)
from tests.support.devices import HAS_GPU

pytestmark = pytest.mark.xdist_group("cuda_emulator")
without_a_gpu = pytest.mark.skipif(HAS_GPU, reason="the cases' tensors would be on the GPU")
BF16 = torch.bfloat16
_MMA_FLOPS = 2 * 16 * 8 * 16


def run(inputs, selection=None):
    return both_passes(functools.partial(op_for(inputs, selection, "zeros"), backend="cuda"), inputs)


@without_a_gpu
class TestOnTheEmulator:
    @pytest.mark.parametrize(("repeatable", "flops"), [(False, [4, 0, 10, 0]), (True, [4, 0, 8, 6])])
    def test_flops_for_each_query_and_present_key_are_as_documented(self, attention, repeatable, flops):
        with deterministic(repeatable):
            run(qkv((3, 128), (3, 3, 128), 1, 64, BF16), present_of([[1, 0, 1], [0, 0, 0], [0, 1, 0]]))
        pairs = 3 * 128 * 128
        assert [launch.mmas * _MMA_FLOPS / (pairs * 64) for launch in attention.launches] == flops

    @pytest.mark.parametrize(("gpu", "keys"), [("A100", 64), ("H100", 64), ("RTX 4090", 32)])
    def test_the_models_shapes_launch_as_documented(self, attention, gpu, keys):
        attention.gpu, attention.edge_blocks = gpu, 0
        q = torch.empty(1, 2048, 16, 128, dtype=BF16, requires_grad=True)
        run(with_cond({"q": q, "k": q, "v": q}, 6))
        assert [launch.blocks for launch in attention.launches] == [256, 256, 272, 256]
        assert f"ForwardTilingILi128ELi{keys}E" in attention.launches[0].kernel

    def test_a_grid_in_parts(self, attention):
        attention.gpu = "short grids"
        present = present_of([[1, 0], [0, 1], [0, 0]] * 2)
        assert_attention_right("cuda", qkv((6, 4), (6, 2, 4), 1, 64, BF16), present, "zeros")
        assert [launch.blocks for launch in attention.launches] == [5, 1, 5, 1, 5, 5, 2, 5, 1]

    def test_more_samples_than_a_grid_axis_holds(self, attention):
        attention.edge_blocks = 1
        inputs = qkv((65536 + 3, 1), (65536 + 3, 1), 1, 64, BF16)
        out = joined_attention(**inputs, backend="cuda")
        assert [launch.blocks for launch in attention.launches] == [65535, 4]
        assert torch.equal(out[[0, 65534, 65535, -1]], inputs["v"][[0, 65534, 65535, -1]])

    def test_launches_on_the_tensors_device_and_its_stream(self, attention):
        run(qkv((1, 4), (1, 4), 1, 64, BF16))
        assert attention.device != 0
        assert {(each.device, each.stream) for each in attention.launches} == {
            (attention.device, stream_of(attention.device))
        }
        assert attention.current_device == 0

    def test_a_gpu_with_too_little_shared_memory_raises_and_restores_the_device(self, attention):
        attention.gpu = "little shared memory"
        with pytest.raises(RuntimeError, match="CUDA failed while launching key_gradient_kernel: invalid argument"):
            run(qkv((1, 4), (1, 4), 1, 128, BF16))
        assert attention.current_device == 0

    def test_a_capture_takes_a_small_selection_on_the_cpu_and_refuses_a_large_one(self, attention, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        present = torch.arange(257).view(1, -1) == 255
        assert_attention_right("cuda", qkv((1, 4), (1, 256, 4), 1, 64, BF16), present[:, :256])
        with pytest.raises(ValueError, match=r"over 256 entries on .* while a CUDA graph is captured"):
            garment_cross_attention(**qkv((1, 4), (1, 257, 4), 1, 64, BF16), present=present, backend="cuda")

    def test_a_result_with_tokens_too_far_apart_is_refused(self, attention):
        attention.edge_blocks = 0
        q = torch.empty(2, 2**19 + 1, 1, 64, dtype=BF16).transpose(0, 1)
        with pytest.raises((ValueError, RuntimeError), match=r"over 2\^25 elements apart; pass contiguous tensors"):
            joined_attention(q, q[:, :0], q[:, :0], backend="cuda")


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1, 8, 2, 64), torch.float32, "it needs bfloat16 or float16, got float32"),
        ((1, 8, 2, 32), BF16, "it needs a head size of 64 or 128, got 32"),
        ((1, 8, 65536, 64), BF16, "it needs at most 65535 heads, got 65536"),
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_refused_with_the_reason(shape, dtype, reason):
    with pytest.raises(ValueError, match=f"backend 'cuda' cannot serve this call: {reason}"):
        attention_backend(torch.empty(shape, dtype=dtype, device="meta"), "cuda")


def test_it_is_traced_without_a_graph_break():
    q = torch.empty(1, 8, 2, 64, dtype=BF16, device="meta", requires_grad=True)
    out = torch.compile(joined_attention, fullgraph=True, backend="aot_eager")(q, q, q, backend="cuda")
    assert torch.autograd.grad(out, q, out)[0].shape == q.shape


@pytest.mark.skipif(HAS_GPU or not _C.CUDA_ARCHITECTURES, reason="needs a build with nvcc, and no GPU")
@pytest.mark.parametrize("form", FORMS)
def test_the_built_module_takes_the_arguments_as_far_as_the_missing_driver(monkeypatch, form):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream_of, raising=False)
    named, selection = small_case(form, BF16, 64)
    inputs = *(named.get(name) for name in ("q", "k", "v", "k_cond", "v_cond")), selection
    q, lse = named["q"], torch.zeros(3, 2, 20)
    no_driver = pytest.raises(RuntimeError, match="CUDA failed while reading the current device")
    with no_driver:
        cuda.forward(inputs, True, 0.1)
    with no_driver:
        cuda.backward(inputs, 0.1, q, q, lse)
