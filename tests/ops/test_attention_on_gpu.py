"""What only a GPU can show: the model's shapes, streams, devices, syncs and graph capture."""

import functools

import pytest
import torch

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.attention import packed_garment_attention
from tests.ops.attention_cases import (
    CUDA,
    FUSED,
    assert_attention_right,
    both_passes,
    deterministic,
    formula_for,
    op_for,
    present_of,
    qkv,
    running_on,
    with_cond,
)

pytestmark = pytest.mark.gpu
SLOTS = torch.tensor([[0, 1, -1], [2, -1, -1]])
BF16 = torch.bfloat16


def pool(dtype=BF16):
    return qkv((2, 512), (3, 512), heads=4, head_size=128, dtype=dtype)


def assert_matches_the_oracle(got, inputs, selection):
    want = both_passes(
        formula_for(selection, "zeros"), {n: x.detach().double().requires_grad_() for n, x in inputs.items()}
    )
    assert all(error <= ERROR_LIMITS[BF16] for error in map(relative_error, got, want))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(("tokens", "head_size"), [(2048, 128), (512, 64)])
@pytest.mark.usefixtures("poisoned_outputs")
class TestTheModelsShapes:
    def test_packed_garments(self, backend, tokens, head_size):
        assert_attention_right(backend, qkv((2, tokens), (3, tokens), 4, head_size, BF16), SLOTS, "zeros")

    def test_dense_garments(self, backend, tokens, head_size):
        inputs = qkv((2, tokens), (2, 3, tokens), 4, head_size, BF16)
        assert_attention_right(backend, inputs, present_of([[1, 1, 1], [1, 0, 1]]), "zeros")

    def test_joined_keys(self, backend, tokens, head_size):
        assert_attention_right(backend, qkv((2, tokens), (2, tokens + 6), 4, head_size, BF16))

    def test_conditioning_tokens(self, backend, tokens, head_size):
        assert_attention_right(backend, with_cond(qkv((2, tokens), (2, tokens), 4, head_size, BF16), 6))

    def test_the_deterministic_backward_pass(self, backend, tokens, head_size):
        with deterministic():
            assert_attention_right(backend, qkv((2, tokens + 5), (3, tokens + 6), 4, head_size, BF16), SLOTS, "zeros")


@pytest.mark.parametrize("backend", FUSED)
def test_runs_on_the_callers_stream_without_a_sync(backend):
    inputs = pool()
    late = {name: torch.zeros_like(x) for name, x in inputs.items()}
    with running_on(backend, inputs["q"]) as name:
        op = functools.partial(op_for(inputs, SLOTS, "zeros"), backend=name)
        both_passes(op, inputs)  # compiles, and builds cuDNN's graphs
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
                got = both_passes(op, {n: x.copy_(inputs[n].detach()).requires_grad_() for n, x in late.items()})
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_matches_the_oracle(got, inputs, SLOTS)


@pytest.mark.parametrize("backend", ["auto", CUDA])
@pytest.mark.parametrize("selection_device", ["cpu", "cuda"])
def test_replays_in_a_cuda_graph(backend, selection_device):
    """A selection on the GPU is read again at each replay. One on the CPU is part of the graph."""
    inputs, slots = pool(), SLOTS.to(selection_device)
    op = functools.partial(op_for(inputs, slots, "zeros"), backend=backend)
    both_passes(op, {name: x.detach().requires_grad_() for name, x in inputs.items()})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = both_passes(op, inputs)
    for outfits in (SLOTS, torch.tensor([[-1, -1, -1], [2, 0, 1]]) if slots.is_cuda else SLOTS):
        inputs["q"].detach().normal_()
        slots.copy_(outfits)
        graph.replay()
        assert_matches_the_oracle(got, inputs, outfits)


@pytest.mark.parametrize("backend", ["auto", CUDA])
def test_compiles_with_a_selection_on_the_gpu(backend):
    inputs = pool()
    op = torch.compile(packed_garment_attention, fullgraph=True)
    got = both_passes(functools.partial(op, slots=SLOTS.cuda(), absent="zeros", backend=backend), inputs)
    assert_matches_the_oracle(got, inputs, SLOTS)


@pytest.mark.parametrize("backend", [CUDA])
def test_a_selection_on_the_cpu_that_is_too_large_for_the_kernels_parameters(backend):
    present = torch.rand(100, 3) < 0.6
    assert_attention_right(backend, qkv((100, 20), (100, 3, 12), 1, 64, BF16), present, "zeros")


@pytest.mark.parametrize("backend", [CUDA])
@pytest.mark.parametrize("repeatable", [False, True], ids=["atomic", "deterministic"])
@pytest.mark.parametrize(("head_size", "dtype"), [(128, BF16), (64, torch.float16)], ids=str)
def test_a_few_ragged_tiles_of_every_kernel(backend, repeatable, head_size, dtype):
    """Small enough for compute-sanitizer, under which `make gpu-check` runs it."""
    with deterministic(repeatable):
        assert_attention_right(backend, qkv((2, 261), (3, 150), 2, head_size, dtype), SLOTS.cuda(), "zeros")
        assert_attention_right(backend, with_cond(qkv((1, 261), (1, 256), 2, head_size, dtype), 6))


def test_triton_uses_tf32_when_it_is_allowed(request):
    inputs = pool(torch.float32)
    want = packed_garment_attention(**inputs, slots=SLOTS, backend="triton")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert 1e-5 < relative_error(packed_garment_attention(**inputs, slots=SLOTS, backend="triton"), want) < 5e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", FUSED)
def test_tensors_on_another_device(backend):
    inputs = {name: x.detach().to("cuda:1").requires_grad_() for name, x in pool().items()}
    with torch.cuda.device(0):
        assert_attention_right(backend, inputs, SLOTS, "zeros")
        assert torch.cuda.current_device() == 0
