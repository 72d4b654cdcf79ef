"""The CUDA norm kernels on the emulator, against the fp64 oracle."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast import film_group_norm
from mmvto_fast.ops.norm.api import Norm, norm_forward, norm_gradients
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from tests.cuda.emulated_norm import BACKEND, THREE_LAUNCHES
from tests.ops.norm_cases import MEMORY_FORMATS, PARAMETERS, assert_norm_right, norm_inputs
from tests.support.accuracy import assert_right
from tests.support.devices import DTYPES

pytestmark = [pytest.mark.xdist_group("cuda_emulator"), pytest.mark.usefixtures("poisoned_outputs")]
every_format = pytest.mark.parametrize("memory_format", MEMORY_FORMATS)

# GPU, shape and groups that take each path in both memory formats and every dtype, with a ragged last iteration.
PATHS = {
    "block": ("no clusters", (2, 24, 56), 2),
    "cluster": ("clusters", (1, 24, 1160), 2),
    "streaming": ("no clusters", (1, 136, 104), 1),
    "narrow": ("no clusters", (1, 6, 333), 2),
}
every_path = pytest.mark.parametrize("path", PATHS)


def take_path(emulated, path):
    emulated.gpu, shape, groups = PATHS[path]
    return shape, groups


@every_path
@every_format
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_path_matches_the_oracle(emulated_twice, path, memory_format, dtype):
    shape, groups = take_path(emulated_twice, path)
    assert_norm_right(BACKEND, norm_inputs(BACKEND, shape, dtype, memory_format), groups)
    assert emulated_twice.kernels == 2 * (["on_chip"] if path in ("block", "cluster") else THREE_LAUNCHES)
    assert set(emulated_twice.widths) == {1 if path == "narrow" else 16 // dtype.itemsize}
    assert {launch.cluster_blocks > 1 for launch in emulated_twice.launches} == {path == "cluster"}


@every_path
def test_no_activation_and_no_parameters(emulated, path):
    shape, groups = take_path(emulated, path)
    assert_norm_right(BACKEND, norm_inputs(BACKEND, shape, parameters=[]), groups, None)


@every_path
@every_format
def test_given_moments_residual_gradient_and_rebuilt_result(emulated_twice, path, memory_format):
    shape, groups = take_path(emulated_twice, path)

    class WithResidual(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *parameters):
            moments = torch.stack(torch.var_mean(x.double(), 2, correction=0)[::-1]).float()
            y, coefficients = norm_forward(x, *parameters, moments, groups, 1e-5, BACKEND, True, True)
            assert "reduce" not in emulated_twice.kernels
            ctx.save_for_backward(x, *parameters, coefficients, y)
            return y, x.clone()

        @staticmethod
        def backward(ctx, grad_y, grad_residual):
            x, *parameters, coefficients, y = ctx.saved_tensors
            operands = Norm(groups, 1e-5, BACKEND), x, parameters, coefficients, grad_y, True, [True] * 5
            grad_x, grads, rebuilt = norm_gradients(*operands, grad_residual=grad_residual, rebuild=True)
            assert torch.equal(rebuilt, y)
            return grad_x, *grads

    assert_right(
        lambda **inputs: WithResidual.apply(*inputs.values()),
        lambda x, **parameters: (film_group_norm_formula(x.contiguous(), groups, **parameters), x.clone()),
        norm_inputs(BACKEND, shape, memory_format=memory_format),
        grad_output=torch.randn_like,
    )


@pytest.mark.parametrize("path", ["block", "streaming"])
@pytest.mark.parametrize("wanted", ["x", *PARAMETERS])
def test_one_gradient_alone(emulated, path, wanted):
    shape, groups = take_path(emulated, path)
    inputs = {name: tensor.requires_grad_(name == wanted) for name, tensor in norm_inputs(BACKEND, shape).items()}
    assert_norm_right(BACKEND, inputs, groups)
    if path == "streaming":
        assert emulated.kernels[3:] == THREE_LAUNCHES[: 3 if wanted == "x" else 2]


def test_shared_and_strided_parameters_in_other_dtypes(emulated):
    inputs = norm_inputs(BACKEND, (3, 16, 24), torch.bfloat16, parameter_dtype=torch.float32)
    inputs["scale"], inputs["shift"] = torch.randn(3, 32).half().requires_grad_().chunk(2, 1)
    inputs["pre_bias"] = torch.randn(16, requires_grad=True)
    assert_norm_right(BACKEND, inputs, 2)


@pytest.mark.parametrize("odd", ["x", "grad_y", "grad_residual"])
def test_one_map_at_an_odd_address_narrows_its_pass(emulated, odd):
    maps = {name: torch.randn(1, 8, 32).half() for name in ("x", "grad_y", "grad_residual")}

    def both_passes(x, grad_y, grad_residual):
        y, coefficients = norm_forward(x, *[None] * 6, 2, 1e-5, BACKEND, True, True)
        operands = Norm(2, 1e-5, BACKEND), x, [None] * 5, coefficients, grad_y, True, [False] * 5
        return y, norm_gradients(*operands, grad_residual=grad_residual)[0]

    want = both_passes(**maps)
    emulated.launches.clear()
    maps[odd] = torch.cat([maps[odd].new_zeros(1), maps[odd].flatten()])[1:].view(1, 8, 32)
    assert all(map(partial(torch.allclose, rtol=1e-3, atol=1e-6), both_passes(**maps), want))
    assert emulated.widths == ([1, 1, 1, 1] if odd == "x" else [8, 1, 1])


@every_format
@pytest.mark.parametrize(
    ("gpu", "shape", "groups"),
    [
        pytest.param("clusters", (1, 48, 32), 16, id="groups of 3"),
        pytest.param("clusters", (1, 80, 40), 8, id="groups of 10"),
        pytest.param("clusters", (1, 144, 16), 6, id="groups of 24"),
        pytest.param("clusters", (1, 200, 8), 2, id="a group wider than a warp"),
        pytest.param("no clusters", (1, 600, 8), 2, id="a group wider than a block"),
        pytest.param("no clusters", (1, 8, 72), 8, id="groups of 1"),
        pytest.param("no clusters", (1, 1, 1203), 1, id="one channel"),
        pytest.param("no clusters", (3, 24, 1), 2, id="one pixel"),
        pytest.param("no clusters", (9, 16, 8), 1, id="more strips than a wave"),
        pytest.param("H100", (1, 64, 528), 1, id="the largest cluster, with an empty split"),
        pytest.param("H100", (1, 129, 40), 1, id="more splits than rows of threads"),
        pytest.param("short grids", (3, 10, 7), 2, id="a grid in parts"),
        pytest.param("short grids", (2, 16, 1200), 1, id="a grid of clusters in parts"),
    ],
)
def test_awkward_shapes(emulated, memory_format, gpu, shape, groups):
    emulated.gpu = gpu
    names = PARAMETERS if groups < shape[1] else PARAMETERS[:4]  # a lone channel's pre_bias has no gradient to judge
    assert_norm_right(BACKEND, norm_inputs(BACKEND, shape, memory_format=memory_format, parameters=names), groups)


@given(
    gpu=st.sampled_from(["no clusters", "clusters", "short grids"]),
    samples=st.integers(1, 2),
    groups=st.integers(1, 4),
    group_size=st.sampled_from([3, 4, 6, 8, 10, 24]),
    pixels=st.integers(4, 500),
    pixel_unit=st.sampled_from([1, 8]),
    memory_format=st.sampled_from(list(MEMORY_FORMATS)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_shape(emulated, gpu, samples, groups, group_size, pixels, pixel_unit, memory_format, dtype):
    torch.manual_seed(pixels)
    emulated.gpu = gpu
    shape = samples, groups * group_size, pixels * pixel_unit
    assert_norm_right(BACKEND, norm_inputs(BACKEND, shape, dtype, memory_format), groups)


def _with_outlier(shape):
    x = torch.randn(shape)
    x[..., 0] = 3000
    return x


@every_path
@every_format
@pytest.mark.parametrize(
    ("make", "ordinary"),
    [
        pytest.param(lambda shape: torch.randn(shape) * 0.01 + 100, False, id="mean 100, spread 0.01"),
        pytest.param(lambda shape: torch.randn(shape) + 1000, False, id="mean 1000"),
        pytest.param(_with_outlier, True, id="an outlier in the first pixel"),
    ],
)
def test_variance_survives(emulated, path, memory_format, make, ordinary):
    shape, groups = take_path(emulated, path)
    inputs = norm_inputs(BACKEND, make(shape), memory_format=memory_format, parameters=PARAMETERS[:4])
    assert_norm_right(BACKEND, inputs, groups, ordinary=ordinary)


@every_format
def test_long_sums_do_not_drift(emulated, memory_format):
    emulated.gpu = "no clusters"
    assert_norm_right(
        BACKEND, norm_inputs(BACKEND, torch.rand(1, 4, 1024, 512), memory_format=memory_format, parameters=[]), 1
    )


@every_path
def test_a_constant_map_gives_the_bias(emulated, path):
    shape, groups = take_path(emulated, path)
    inputs = norm_inputs(BACKEND, torch.full(shape, 3.1), parameters=["weight", "bias"])
    y = film_group_norm(num_groups=groups, activation=None, backend=BACKEND, **inputs)
    assert torch.equal(y, inputs["bias"][:, None].expand_as(y))


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("dtype", DTYPES)
def test_silu_far_from_zero(dtype):
    inputs = norm_inputs(BACKEND, (1, 8, 80), dtype, parameters=["scale"])
    inputs["scale"] = inputs["scale"] + 200
    assert_norm_right(BACKEND, inputs, 2, ordinary=False)


@pytest.mark.usefixtures("emulated")
@every_format
@pytest.mark.parametrize("shape", [(2, 12, 48), (2, 9, 49)], ids=["on chip", "streaming"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_spoils_its_group_and_no_other(memory_format, shape, bad):
    x = torch.randn(shape)
    x[1, 4, 20] = bad
    y = film_group_norm(
        num_groups=shape[1] // 3, backend=BACKEND, **norm_inputs(BACKEND, x, memory_format=memory_format)
    )
    spoiled = torch.zeros(shape, dtype=torch.bool)
    spoiled[1, 3:6] = True
    assert torch.equal(y.isnan(), spoiled)
