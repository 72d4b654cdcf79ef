"""What the CUDA norm launches, where, and how it fails."""

from types import SimpleNamespace

import pytest
import torch

from mmvto_fast import _C, film_group_norm
from mmvto_fast.bench.check import relative_error
from mmvto_fast.ops.norm import native
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from tests.cuda.emulated import stream_of
from tests.cuda.emulated_norm import BACKEND, THREE_LAUNCHES
from tests.ops.norm_cases import MEMORY_FORMATS
from tests.support.devices import HAS_GPU

pytestmark = pytest.mark.xdist_group("cuda_emulator")


def untouched_map(shape, memory_format="channels_last"):
    """It takes no memory until it is written."""
    torch_format = torch.channels_last if memory_format == "channels_last" else torch.contiguous_format
    return torch.empty(shape, dtype=torch.bfloat16, memory_format=torch_format)


def both_passes(x, groups, function=film_group_norm, **options):
    y = function(x.requires_grad_(), groups, **options)
    return y.detach(), torch.autograd.grad(y, x, x.detach())[0]


@pytest.mark.parametrize(
    ("gpu", "shape", "blocks", "cluster_blocks"),
    [
        ("H100", (1, 128, 1024, 512), [263, 32, 263], 1),
        ("H100", (1, 128, 512, 256), [256, 32, 256], 1),
        ("H100", (1, 256, 256, 128), [256, 32, 256], 1),
        ("H100", (1, 512, 128, 64), [256], 8),
        ("H100", (1, 768, 64, 32), [256], 8),
        ("H100", (8, 768, 64, 32), [512], 2),
        ("A100", (1, 768, 64, 32), [192, 32, 192], 1),
        ("A100", (1, 768, 32, 16), [32], 1),
        ("H100 on sm_80 PTX", (1, 768, 64, 32), [192, 32, 192], 1),
    ],
)
def test_the_models_shapes_launch_as_documented(emulated, gpu, shape, blocks, cluster_blocks):
    emulated.gpu, emulated.edge_blocks = gpu, 0
    both_passes(untouched_map(shape), 32, backend=BACKEND)
    assert [launch.blocks for launch in emulated.launches] == 2 * blocks
    assert {launch.cluster_blocks for launch in emulated.launches} == {cluster_blocks}
    assert set(emulated.widths) == {8}


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize(("pixels", "kernels"), [(2**12, ["on_chip"]), (2**14, THREE_LAUNCHES)])
def test_offsets_past_2_to_the_32(emulated, memory_format, pixels, kernels):
    """The last sample lies wholly past 2^32 elements. Only the blocks at the ends of each grid run."""
    emulated.gpu, emulated.edge_blocks = "no clusters", 8 if memory_format == "contiguous" else 1
    x = untouched_map((2**32 // (8 * pixels) + 1, 8, pixels, 1), memory_format)
    last = x[-1:].normal_().double().contiguous()
    results = both_passes(x, 1, backend=BACKEND)
    assert emulated.kernels == 2 * kernels
    for got, want in zip(results, both_passes(last, 1, film_group_norm_formula), strict=True):
        assert relative_error(got[-1:], want) < 1e-2


def test_launches_on_the_tensors_device_and_its_stream(emulated):
    both_passes(torch.randn(1, 3, 5), 1, backend=BACKEND)
    assert emulated.device != 0
    assert {(launch.device, launch.stream) for launch in emulated.launches} == {
        (emulated.device, stream_of(emulated.device))
    }
    assert emulated.current_device == 0


def test_a_refused_launch_raises_and_restores_the_device(emulated):
    emulated.gpu = "small blocks"
    with pytest.raises(RuntimeError, match="CUDA failed while launching on_chip_kernel: invalid configuration"):
        film_group_norm(torch.randn(1, 8, 8), 1, backend=BACKEND)
    assert emulated.current_device == 0
    emulated.gpu = "clusters"
    assert film_group_norm(torch.randn(1, 8, 8), 1, backend=BACKEND).isfinite().all()


def test_a_build_without_nvcc_refuses_with_the_reason(monkeypatch):
    monkeypatch.setattr(_C, "CUDA_ARCHITECTURES", [])
    assert "nvcc" in native.CUDA.refusal(SimpleNamespace(is_cuda=True))
    assert native.CPU.refusal(torch.zeros(1)) is None


@pytest.mark.skipif(HAS_GPU or not _C.CUDA_ARCHITECTURES, reason="needs a build with nvcc, and no GPU")
def test_the_built_module_takes_the_arguments_as_far_as_the_missing_driver(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cpu = False

    x, coefficients = torch.zeros(1, 8, 8).as_subclass(OnGpu), torch.zeros(5, 1, 8)
    parameters = [*coefficients[:4], None]
    no_driver = pytest.raises(RuntimeError, match="CUDA failed while reading the current device")
    with no_driver:
        native.CUDA.forward(x, False, 2, parameters, True, 1e-5, None, x, coefficients)
    monkeypatch.setattr(native, "_workspace_bytes", lambda shape, device: 16)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stream_of, raising=False)
    with no_driver:
        native.CUDA.forward(x, False, 2, parameters, True, 1e-5, None, x, coefficients)
    with no_driver:
        native.CUDA.backward(x, False, 2, parameters, True, coefficients, x, None, None, x, None, parameters)
