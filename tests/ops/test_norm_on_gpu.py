"""What only a GPU can show: streams, devices and graph capture."""

import pytest
import torch

from mmvto_fast import film_group_norm
from tests.ops.norm_cases import assert_norm_right, norm_inputs
from tests.support.devices import backends

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", backends("triton", "cuda"))]
SHAPES = [(1, 768, 32, 16), (2, 128, 256, 128)]


def forward_and_backward(backend, inputs):
    y = film_group_norm(num_groups=32, backend=backend, **inputs)
    return y.detach(), *torch.autograd.grad(y, list(inputs.values()), inputs["x"].detach())


@pytest.mark.parametrize("shape", [*SHAPES, (1, 128, 1024, 512), (1, 256, 256, 128), (3, 512, 64, 32)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_models_shapes(backend, shape, dtype):
    assert_norm_right(backend, norm_inputs(backend, shape, dtype), 32)


@pytest.mark.parametrize("shape", SHAPES)
def test_runs_on_the_callers_stream(backend, shape):
    inputs = norm_inputs(backend, shape, torch.bfloat16)
    want = forward_and_backward(backend, inputs)
    late = {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
        got = forward_and_backward(backend, {n: t.copy_(inputs[n].detach()).requires_grad_() for n, t in late.items()})
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("shape", SHAPES)
def test_replays_in_a_cuda_graph(backend, shape):
    inputs = norm_inputs(backend, shape, torch.bfloat16)
    forward_and_backward(backend, {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = forward_and_backward(backend, inputs)
    for _ in range(2):
        inputs["x"].detach().normal_()
        graph.replay()
        assert all(map(torch.equal, got, forward_and_backward(backend, inputs)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device(backend):
    inputs = {name: t.detach().to("cuda:1").requires_grad_() for name, t in norm_inputs(backend, SHAPES[1]).items()}
    with torch.cuda.device(0):
        assert_norm_right(backend, inputs, 32)
        assert torch.cuda.current_device() == 0
