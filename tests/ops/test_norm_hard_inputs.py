"""Inputs that have broken other GroupNorm kernels."""

import pytest
import torch

from mmvto_fast import film_group_norm
from mmvto_fast.bench.check import relative_error
from tests.ops.norm_cases import FUSED_BACKENDS, MEMORY_FORMATS, PARAMETERS, assert_norm_right, norm_inputs
from tests.support.devices import DTYPES, HAS_GPU

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.parametrize("backend", FUSED_BACKENDS)]
every_format = pytest.mark.parametrize("memory_format", MEMORY_FORMATS)


def interpreted(backend):
    return backend == "triton" and not HAS_GPU


@every_format
@pytest.mark.parametrize(("spread", "mean"), [(0.01, 100), (1, 1000)])
def test_variance_survives_a_large_mean(backend, memory_format, spread, mean):
    inputs = norm_inputs(
        backend, torch.randn(4, 16, 40, 24) * spread + mean, memory_format=memory_format, parameters=PARAMETERS[:4]
    )
    assert_norm_right(backend, inputs, 4, ordinary=False)


@every_format
def test_an_outlier_in_the_first_pixel(backend, memory_format):
    x = torch.randn(1, 8, 96, 96)
    x[..., 0, 0] = 3000
    assert_norm_right(backend, norm_inputs(backend, x, memory_format=memory_format, parameters=PARAMETERS[:4]), 2)


@every_format
def test_a_constant_map_gives_the_bias(backend, memory_format):
    inputs = norm_inputs(
        backend, torch.full((2, 8, 30, 30), 3.0), memory_format=memory_format, parameters=["weight", "bias"]
    )
    y = film_group_norm(num_groups=2, activation=None, backend=backend, **inputs)
    assert torch.equal(y, inputs["bias"][:, None, None].expand_as(y))


@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_far_from_zero(backend, dtype):
    inputs = norm_inputs(backend, (2, 8, 9, 9), dtype, parameters=["scale"])
    inputs["scale"] = inputs["scale"] + 200
    assert_norm_right(backend, inputs, 2, ordinary=False)


@every_format
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_its_group_and_no_other(backend, memory_format, bad):
    x = torch.randn(2, 12, 7, 7)
    x[1, 4, 3, 3] = bad
    y = film_group_norm(num_groups=4, backend=backend, **norm_inputs(backend, x, memory_format=memory_format))
    spoiled = torch.zeros(x.shape, dtype=torch.bool)
    spoiled[1, 3:6] = True
    assert torch.equal(y.isnan().cpu(), spoiled)


@every_format
def test_long_sums_do_not_drift(backend, memory_format):
    inputs = norm_inputs(backend, torch.rand(1, 4, 1024, 512), memory_format=memory_format, parameters=[])
    inputs["x"].requires_grad_(not interpreted(backend))
    assert_norm_right(backend, inputs, 1)


@every_format
@pytest.mark.parametrize(("shape", "groups"), [((1, 48, 32, 32), 16), ((1, 768, 4, 4), 32), ((1, 320, 7, 5), 32)])
def test_group_sizes_that_are_no_power_of_two(backend, memory_format, shape, groups):
    assert_norm_right(backend, norm_inputs(backend, shape, torch.bfloat16, memory_format), groups)


@every_format
@pytest.mark.parametrize(
    ("shape", "groups", "stand_in"),
    [
        pytest.param((1, 65536, 10, 16), 32, (1, 4096, 2, 2), id="more channels than a grid's y axis holds"),
        pytest.param((66000, 8, 3, 2), 2, (20, 8, 3, 2), id="more samples than a grid's y axis holds"),
        pytest.param((512, 640, 16, 16), 32, (4, 640, 2, 2), id="more strips than programs wanted"),
    ],
)
def test_extreme_proportions(backend, memory_format, shape, groups, stand_in, request):
    if interpreted(backend):  # it has no grid limits and would take an hour; the proportions are kept
        shape, groups = stand_in, 2
    elif not HAS_GPU and not request.config.getoption("--large"):  # the fp64 oracle is what takes the time
        shape = (min(shape[0], 2**24 // (shape[1] * shape[2] * shape[3])), *shape[1:])
    assert_norm_right(backend, norm_inputs(backend, shape, memory_format=memory_format), groups)


@every_format
@pytest.mark.parametrize("grad_format", [*MEMORY_FORMATS, "expanded"])
def test_gradient_in_any_memory_format(backend, memory_format, grad_format):
    def grad_output(out):
        if grad_format == "expanded":
            return out.new_ones(()).expand(out.shape)
        return MEMORY_FORMATS[grad_format](torch.randn_like(out))

    assert_norm_right(
        backend, norm_inputs(backend, (2, 16, 9, 7), memory_format=memory_format), 4, grad_output=grad_output
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parameter_dtype", [torch.float32, torch.bfloat16])
def test_mixed_dtypes(backend, dtype, parameter_dtype):
    inputs = norm_inputs(backend, (2, 16, 9, 7), dtype, parameter_dtype=parameter_dtype)
    for name in PARAMETERS:  # a bf16 gradient cannot meet a finer dtype's limit
        inputs[name].requires_grad_(parameter_dtype in (torch.float32, dtype))
    assert_norm_right(backend, inputs, 4)


@pytest.mark.large
@every_format
def test_offsets_past_2_to_the_31(backend, memory_format):
    """The last of 33 samples lies wholly past 2^31 elements, and must come out as it does alone."""
    if interpreted(backend):
        pytest.skip("test_norm_far_offsets.py covers the interpreter")
    last = norm_inputs(backend, (1, 128, 1024, 512), torch.bfloat16, memory_format, parameters=[])["x"]
    torch_format = torch.channels_last if memory_format == "channels_last" else torch.contiguous_format
    x = torch.empty((33, *last.shape[1:]), dtype=last.dtype, device=last.device, memory_format=torch_format)
    x[:32], x[32] = 1, last.detach()[0]
    results = []
    for batch in (last, x.requires_grad_()):
        y = film_group_norm(batch, 32, backend=backend)
        results.append([y[-1].detach(), torch.autograd.grad(y, batch, batch.detach())[0][-1]])
    assert all(relative_error(got, want) < 1e-3 for want, got in zip(*results, strict=True))
