"""INT8 convs and linear layers: exact integer sums on every backend, the recipe's error, and hard inputs."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast import norm_conv
from mmvto_fast.bench.check import relative_error, run_passes
from mmvto_fast.ops.conv import int8, passes
from mmvto_fast.ops.conv.api import Convolution
from mmvto_fast.ops.conv.reference import conv_formula, norm_conv_formula
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.quantize.api import QUANTIZE
from tests.ops.conv_cases import OWN_BACKENDS, conv_inputs, norm_conv_inputs
from tests.support.devices import DTYPES, device_for, slow_if_interpreted, threads

pytestmark = pytest.mark.usefixtures("poisoned_outputs")

BACKENDS = [*OWN_BACKENDS, "reference"]
FORMS = ["3x3", "1x1", "linear"]
RECIPE_ERROR = 0.02  # on normal values, each of two operands is off by about 1%


def in_int8(backend, form, x, weight, bias=None, residual=None):
    return Convolution.apply(x, weight, bias, residual, Conv(form, x.dtype, backend, int8=True))[0]


def results(function, inputs, grad=None):
    """On the CPU: the output, then each gradient."""
    leaves = {name: x for name, x in inputs.items() if x is not None}
    noise = lambda y: torch.randn(y.shape, generator=torch.Generator().manual_seed(1))  # noqa: E731
    incoming = lambda outputs: [(noise(outputs[0]) if grad is None else grad).to(outputs[0])]  # noqa: E731
    return [x.cpu() for x in run_passes(lambda: function(**leaves), leaves, incoming=incoming)[1].values()]


def moved(inputs, *to):
    return {name: None if x is None else x.detach().to(*to).requires_grad_() for name, x in inputs.items()}


def assert_the_reference_s_sums(backend, form, *sizes, dtype=torch.float32, **options):
    inputs = conv_inputs(backend, form, *sizes, dtype, epilogue=False, **options)
    y, grad_x, grad_weight = results(functools.partial(in_int8, backend, form), inputs)
    want = results(functools.partial(in_int8, "reference", form), moved(inputs, "cpu"))
    assert torch.equal(y, want[0])
    assert torch.equal(grad_x, want[1])
    assert relative_error(grad_weight, want[2]) < 4 * torch.finfo(dtype).eps  # the parts of its sum are added as floats


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_backend_gives_the_integer_formula_s_bits(backend, form, dtype):
    assert_the_reference_s_sums(backend, form, 2, 48, 32, 13, 11, dtype=dtype)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(3, 16, 32, 37, 67), (1, 528, 144, 3, 7), (2, 32, 272, 5, 3)], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_so_does_each_instruction_set_however_the_work_is_cut(form, sizes, count):
    with threads(count):
        assert_the_reference_s_sums("cpu", form, *sizes, weight_channels_last=count == 1)


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@settings(max_examples=8)
@given(
    form=st.sampled_from(FORMS),
    sizes=st.tuples(*(st.integers(1, most) for most in (3, 9, 9, 20, 20))),
    last=st.booleans(),
)
def test_and_so_does_any_shape(backend, form, sizes, last):
    samples, inputs, outputs, *size = sizes
    assert_the_reference_s_sums(backend, form, samples, 16 * inputs, 16 * outputs, *size, weight_channels_last=last)


@pytest.mark.parametrize("backend", BACKENDS)
def test_operands_that_lie_on_their_grids_give_the_plain_integer_conv(backend):
    x, grad, weight = (torch.randint(-127, 128, shape).float() for shape in ((1, 16, 5, 7),) * 2 + ((16, 16, 3, 3),))
    x[..., 0, :2] = grad[..., 0, :2] = weight[..., 0, :2] = torch.tensor([127.0, -127.0])
    inputs = moved({"x": x, "weight": weight}, device_for(backend))
    got = results(functools.partial(in_int8, backend, "3x3"), inputs, grad)
    want = results(functools.partial(conv_formula, "3x3"), moved(inputs, "cpu", torch.float64), grad)
    assert all(torch.equal(a.double().round(), b) for a, b in zip(got, want, strict=True))


def fused_and_exact(backend, inputs, grad=None):
    fused = functools.partial(norm_conv, num_groups=4, quantize="all", backend=backend)
    exact = functools.partial(norm_conv_formula, num_groups=4)
    return results(fused, inputs, grad), results(exact, moved(inputs, "cpu", torch.float64), grad)


def assert_near(got, want, limit=RECIPE_ERROR):
    errors = [relative_error(a, b) for a, b in zip(got, want, strict=True)]
    assert all(error < limit for error in errors), errors


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("kernel", [3, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_after_a_norm_the_result_and_every_gradient_are_near_the_exact_ones(backend, kernel, dtype):
    got, want = fused_and_exact(backend, norm_conv_inputs(backend, kernel, 2, 32, 48, 13, 11, dtype))
    assert_near(got, want, 0.04)  # FiLM and the norm's weight spread the channels' sizes
    assert relative_error(got[0], want[0]) > 1e-3


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_after_a_norm_the_backends_differ_by_far_less_than_the_recipe_s_error(backend, monkeypatch):
    inputs = norm_conv_inputs(backend, 3, 2, 32, 48, 13, 11, torch.float32)
    got, _ = fused_and_exact(backend, inputs)
    monkeypatch.setitem(int8.LAUNCHERS, backend, int8.LAUNCHERS["reference"])
    assert_near(got, fused_and_exact(backend, inputs)[0], 2e-3)


def conv_and_exact(backend, form, change, size=(12, 12)):
    """`change(x, weight, grad)` alters the three in place. Their channels are on axis 1."""
    inputs = conv_inputs(backend, form, 2, 64, 64, *size, torch.float32, epilogue=False)
    grad, x = torch.randn_like(inputs["x"]), inputs["x"].detach()
    change(
        *(x.transpose(1, 2) if form == "linear" else x, inputs["weight"].detach()),
        grad.transpose(1, 2) if form == "linear" else grad,
    )
    got = results(functools.partial(in_int8, backend, form), inputs, grad)
    return got, results(functools.partial(conv_formula, form), moved(inputs, "cpu", torch.float64), grad)


HARD = {
    "an outlier channel": lambda x, weight, grad: (x[:, 3].mul_(100), grad[:, 5].mul_(100)),
    "an outlier channel that the weight undoes": lambda x, weight, grad: (x[:, 3].mul_(1e4), weight[:, 3].div_(1e4)),
    "an outlier output that the gradient undoes": lambda x, weight, grad: (weight[7].mul_(1e4), grad[:, 7].div_(1e4)),
    "outlier outputs": lambda x, weight, grad: weight[7].mul_(1e4),
    "an outlier pixel": lambda x, weight, grad: (x[0, :, 2].mul_(1e4), grad[1, :, 3].mul_(1e4)),
    "constant maps": lambda x, weight, grad: (x.fill_(3), grad.fill_(-0.1)),
    "a zero map": lambda x, weight, grad: x.zero_(),
    "a zero weight": lambda x, weight, grad: weight.zero_(),
    "a zero gradient": lambda x, weight, grad: grad.zero_(),
    "tiny values": lambda x, weight, grad: (weight.mul_(1e-9), grad.mul_(1e-12)),
    "huge values": lambda x, weight, grad: (x.mul_(1e15), grad.mul_(1e15)),
}


@pytest.mark.parametrize("backend", slow_if_interpreted(BACKENDS))
@pytest.mark.parametrize("form", ["3x3", "linear"])
@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(backend, form, name):
    got, want = conv_and_exact(backend, form, HARD[name])
    assert_near(got, want, 0.05)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["3x3", "linear"])
def test_samples_of_very_different_scale_each_keep_their_digits(backend, form):
    got, want = conv_and_exact(backend, form, lambda x, weight, grad: (x[0].mul_(1e6), grad[1].mul_(1e6)))
    assert_near([*got[0], *got[1], got[2]], [*want[0], *want[1], want[2]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_outlier_token_coarsens_no_other(backend):
    got, want = conv_and_exact(
        backend, "linear", lambda x, weight, grad: (x[:, :, 0].mul_(1e4), grad[:, :, 0].mul_(1e4))
    )
    assert_near([x[:, 1:] for x in got[:2]], [x[:, 1:] for x in want[:2]], 0.05)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", ["3x3", "linear"])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("operand", range(3))
def test_no_result_that_an_inf_or_a_nan_reaches_is_finite(backend, form, value, operand):
    def spoil(*operands):
        operands[operand][(1,) * operands[operand].dim()] = value

    got, want = conv_and_exact(backend, form, spoil, size=(4, 4))
    assert sum(not x.isfinite().all() for x in want) == 2
    assert not any((a.isfinite() & ~b.isfinite()).any() for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_nor_is_one_through_a_norm(backend, value):
    inputs = norm_conv_inputs(backend, 3, 2, 16, 16, 4, 4, torch.float32)
    inputs["x"].detach()[1, 1, 1, 1] = value
    got, want = fused_and_exact(backend, inputs)
    assert got[0][0].isfinite().all()
    assert not any((a.isfinite() & ~b.isfinite()).any() for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("backend", slow_if_interpreted(OWN_BACKENDS))
def test_the_longest_sums_do_not_overflow(backend, monkeypatch):
    """Every code is at its greatest, over the widest layer and over more pixels than int32 could sum."""
    ones = functools.partial(torch.ones, device=device_for(backend))
    y = in_int8(backend, "linear", ones(1, 1, int8.MOST_TERMS), ones(16, int8.MOST_TERMS))
    assert relative_error(y, torch.full((1, 1, 16), int8.MOST_TERMS)) < 1e-6
    monkeypatch.setattr("mmvto_fast.kernels.conv.weight_gradient.MOST_SCRATCH_BYTES", 0)  # one split
    x = ones(1, 140_000, 16)
    grad = passes.weight_gradient(Conv("linear", x.dtype, backend, int8=True), x, x, ones(16, 16))
    assert relative_error(grad, torch.full((16, 16), 140_000)) < 1e-6


@pytest.mark.parametrize(
    ("form", "channels", "suits"),
    [
        *[("3x3", (16, 32), True), ("1x1", (16, 16), True), ("linear", (64, 2**16), True)],
        *[("3x3", (128, 3), False), ("3x3", (128, 21), False), ("3x3", (3, 128), False), ("down", (64, 64), False)],
        *[("linear", (64, 48), False), ("linear", (64, 2**16 + 16), False), ("3x3", (7296, 16), False)],
    ],
)
def test_which_layers_multiply_in_int8(form, channels, suits):
    assert int8.suits(form, torch.empty(channels, device="meta")) == suits


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_an_empty_batch_gives_zero_gradients(backend):
    got, _ = fused_and_exact(backend, norm_conv_inputs(backend, 3, 0, 16, 16, 4, 4, torch.float32))
    assert got[0].shape == (0, 16, 4, 4)
    assert not got[2].any()


@pytest.mark.parametrize("backend", OWN_BACKENDS)
def test_the_weight_gradient_can_be_added_in_place(backend):
    inputs = conv_inputs(backend, "3x3", 2, 16, 16, 6, 5, torch.float32, epilogue=False)
    with passes.accumulating_in_place():
        in_int8(backend, "3x3", **inputs).sum().backward()
        once = inputs["weight"].grad.clone()
        in_int8(backend, "3x3", **inputs).sum().backward()
    assert relative_error(inputs["weight"].grad, 2 * once) < 1e-6


@pytest.mark.parametrize("backend", OWN_BACKENDS)
@pytest.mark.parametrize("shape", [(1, 1, 16), (3, 2, 48), (2, 301, 400), (70, 1, 1040)], ids=str)
@pytest.mark.parametrize("scaled", [False, True])
def test_the_ranges_are_the_reference_s(backend, shape, scaled):
    values = (torch.randn(shape) + 3 * torch.randn(shape[2])).bfloat16()
    rows, columns = (torch.rand(size) + 0.5 if scaled else None for size in (shape[0] * shape[1], shape[2]))

    def ranges(name):
        x, by_row, by_column = (
            None if x is None else x.to(device_for(backend) if name == backend else "cpu")
            for x in (values, rows, columns)
        )
        launchers = QUANTIZE.backends[name]
        grids = launchers.row_grids(x[:, :2].contiguous(), by_column)
        return [x.cpu() for x in (*launchers.column_extremes(x, by_row).aminmax(dim=1), grids)]

    assert all(map(torch.equal, ranges(backend), ranges("reference")))
