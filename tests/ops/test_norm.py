"""film_group_norm on ordinary inputs."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast import film_group_norm
from mmvto_fast.ops.norm.api import NORM
from tests.ops.norm_cases import FUSED_BACKENDS, MEMORY_FORMATS, PARAMETERS, assert_norm_right, norm_inputs
from tests.support.devices import DTYPES, threads

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
every_backend = pytest.mark.parametrize("backend", FUSED_BACKENDS)
every_format = pytest.mark.parametrize("memory_format", MEMORY_FORMATS)


@pytest.mark.parametrize("backend", [*FUSED_BACKENDS, "reference"])
@every_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", None])
def test_matches_the_oracle(backend, memory_format, dtype, activation):
    assert_norm_right(backend, norm_inputs(backend, (2, 32, 19, 13), dtype, memory_format), 4, activation)


@every_backend
@every_format
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((3, 24), 2), ((2, 12, 77), 3), ((2, 8, 3, 5, 7), 2), ((1, 200, 5, 3), 1), ((2, 6, 9, 9), 6), ((2, 1, 40, 30), 1)],
)
def test_any_rank_and_group_size(backend, memory_format, shape, groups):
    names = PARAMETERS if groups < shape[1] else PARAMETERS[:4]  # a lone channel's pre_bias has no gradient to judge
    assert_norm_right(backend, norm_inputs(backend, shape, memory_format=memory_format, parameters=names), groups)


@every_backend
@given(
    samples=st.integers(1, 3),
    groups=st.integers(1, 3),
    group_size=st.integers(3, 20),
    pixels=st.integers(4, 300),
    memory_format=st.sampled_from(list(MEMORY_FORMATS)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    parameters=st.sets(st.sampled_from(PARAMETERS)),
)
def test_any_shape_with_any_parameters(backend, samples, groups, group_size, pixels, memory_format, dtype, parameters):
    torch.manual_seed(pixels)
    inputs = norm_inputs(backend, (samples, groups * group_size, pixels), dtype, memory_format, sorted(parameters))
    assert_norm_right(backend, inputs, groups)


@every_backend
@pytest.mark.parametrize("shape", [(8,), (1, 8), (3, 8), (8, 1, 1), (1, 8, 1, 1), (3, 8, 1, 1), (3, 8, 1)])
def test_every_documented_parameter_shape(backend, shape):
    inputs = norm_inputs(backend, (3, 8, 5, 6))
    for name in ("scale", "shift", "pre_bias"):
        inputs[name] = torch.randn(shape, device=inputs["x"].device, requires_grad=True)
    assert_norm_right(backend, inputs, 2)


@every_backend
def test_strided_inputs(backend):
    inputs = norm_inputs(backend, (3, 16, 8, 12))
    device = inputs["x"].device
    inputs["x"] = inputs["x"][:, :, 1:, ::2]
    inputs["scale"], inputs["shift"] = torch.randn(3, 32, device=device, requires_grad=True).chunk(2, 1)
    inputs["pre_bias"] = torch.randn(16, 3, device=device, requires_grad=True).T
    inputs["weight"] = torch.randn(1, device=device, requires_grad=True).expand(16)
    assert_norm_right(backend, inputs, 4)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_map_at_an_odd_address(backend, dtype):
    inputs = norm_inputs(backend, (2, 16, 8, 8), dtype, "contiguous")
    inputs["x"] = torch.cat([inputs["x"].new_zeros(1), inputs["x"].flatten()])[1:].view(2, 16, 8, 8)
    assert_norm_right(backend, inputs, 4)


@every_backend
@pytest.mark.parametrize("wanted", ["x", *PARAMETERS])
def test_one_gradient_alone(backend, wanted):
    inputs = {name: t.requires_grad_(name == wanted) for name, t in norm_inputs(backend, (2, 8, 6, 5)).items()}
    assert_norm_right(backend, inputs, 2)


@pytest.mark.parametrize("backend", [*FUSED_BACKENDS, "reference"])
@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_result_keeps_dtype_and_memory_format_under_autocast(backend, memory_format, dtype):
    inputs = norm_inputs(backend, (2, 8, 6, 5), dtype, memory_format, parameter_dtype=torch.float32)
    with torch.autocast(inputs["x"].device.type, torch.bfloat16):
        y = film_group_norm(num_groups=2, backend=backend, **inputs)
    assert (y.dtype, y.stride()) == (dtype, inputs["x"].stride())


@every_backend
def test_saves_only_x_and_small_tensors(backend):
    inputs = norm_inputs(backend, (2, 8, 16, 16))
    y = film_group_norm(num_groups=2, backend=backend, **inputs)  # in torch 2.11 only y keeps its node alive
    saved = y.grad_fn.saved_tensors
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 5 * 2 * 8] == [inputs["x"].data_ptr()]


def _results(backend, inputs):
    y = film_group_norm(num_groups=4, backend=backend, **inputs)
    return y, *torch.autograd.grad(y, list(inputs.values()), inputs["x"].detach().sin())


@every_backend
def test_results_repeat_bit_for_bit(backend):
    inputs = norm_inputs(backend, (2, 32, 24, 24))
    assert all(map(torch.equal, _results(backend, inputs), _results(backend, inputs)))


@every_format
def test_cpu_results_do_not_depend_on_the_thread_count(memory_format):
    inputs = norm_inputs("cpu", (2, 24, 300, 301), memory_format=memory_format)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(_results("cpu", inputs))
    assert all(map(torch.equal, *results))


@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set():
    for dtype, memory_format in itertools.product((torch.float32, torch.bfloat16, torch.float16), MEMORY_FORMATS):
        assert_norm_right("cpu", norm_inputs("cpu", (2, 30, 61, 47), dtype, memory_format), 3)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cpu_conversions_agree_with_torch_on_every_value_and_tie(dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    ties = (every_value[:-1].double() / 2 + every_value[1:].double() / 2).float()
    for shift in (
        every_value,
        ties,
        ties.nextafter(torch.tensor(0.0)),
        torch.tensor([65519.9, 65520.0, 1e-30, 3.4e38]),
    ):
        y = film_group_norm(torch.zeros(1, len(shift), dtype=dtype), 1, shift=shift, activation=None, backend="cpu")
        torch.testing.assert_close(y[0], shift.to(dtype), rtol=0, atol=0, equal_nan=True)


@every_backend
@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (1, 8, 0, 4), (3, 8, 0, 4)])
def test_empty_maps(backend, shape):
    y, grad_x, *grads = _results(backend, norm_inputs(backend, shape))
    assert y.shape == grad_x.shape == shape
    assert not any(grad.any() for grad in grads)


def test_auto_takes_the_native_kernel_on_a_cpu():
    assert NORM.select("auto", torch.empty(1, 8, 4, 4)) == "cpu"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(8)}, ValueError, r"x must have shape \[N, C, \*spatial\]"),
        ({"x": torch.zeros(2, 8, 4).double()}, TypeError, "x must be float32 or bfloat16 or float16, got float64"),
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"num_groups": 3}, ValueError, "num_groups must be .* divides x's 8 channels, got 3"),
        ({"num_groups": 0}, ValueError, "num_groups must be a positive integer"),
        ({"num_groups": 2.0}, ValueError, "num_groups must be a positive integer"),
        ({"weight": torch.zeros(4)}, ValueError, r"weight must have shape \[8\], got \[4\]"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias must be on cpu, got meta"),
        ({"scale": torch.zeros(3, 8)}, ValueError, r"scale must have shape \[2, 8\], \[1, 8\] or \[8\]"),
        ({"shift": torch.zeros(2, 8, 4)}, ValueError, "shift must have shape"),
        ({"pre_bias": torch.zeros(8).long()}, TypeError, "pre_bias must be float32"),
        ({"eps": -1.0}, ValueError, "eps must be 0 or more"),
        ({"activation": "relu"}, ValueError, "activation must be 'silu' or None"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
        ({"backend": "cuda"}, ValueError, "backend 'cuda' cannot serve this call"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        film_group_norm(**{"x": torch.zeros(2, 8, 4), "num_groups": 2} | change)
