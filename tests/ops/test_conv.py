"""Every form of conv, alone and after a norm, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import mmvto_fast as mf
from mmvto_fast.bench.check import ERROR_LIMITS, judge, relative_error, require_accuracy
from mmvto_fast.ops.conv.passes import accumulating_in_place
from mmvto_fast.ops.conv.reference import conv_formula, norm_conv_formula
from tests.ops.conv_cases import (
    BACKENDS,
    FORMS,
    OWN_BACKENDS,
    assert_conv_right,
    assert_norm_conv_right,
    conv_inputs,
    convolution,
    norm_conv_inputs,
)
from tests.support.devices import DTYPES

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
own_backends = pytest.mark.parametrize("backend", OWN_BACKENDS)
every_form = pytest.mark.parametrize("form", FORMS)


def gradients(y, inputs):
    leaves = [x for x in inputs.values() if x is not None and x.requires_grad]
    return torch.autograd.grad(y, leaves, torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))


@every_backend
@every_form
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_form(backend, form, dtype):
    assert_conv_right(backend, form, conv_inputs(backend, form, 2, 24, 40, 7, 9, dtype))


@every_backend
@pytest.mark.parametrize(("inputs", "outputs"), [(3, 16), (21, 16), (16, 3)], ids=["stem", "stem with a pose", "head"])
def test_the_stems_and_the_head(backend, inputs, outputs):
    assert_conv_right(backend, "3x3", conv_inputs(backend, "3x3", 1, inputs, outputs, 12, 8, torch.bfloat16, False))


@every_backend
def test_a_down_conv_leaves_out_an_odd_row_and_column(backend):
    inputs = conv_inputs(backend, "down", 2, 8, 12, 4, 5, torch.float32, False)
    assert_conv_right(backend, "down", inputs | {"x": inputs["x"][:, :, 1:, 1:]})


@own_backends
@settings(max_examples=12)
@given(st.sampled_from(list(FORMS)), st.tuples(*(st.integers(1, most) for most in (3, 70, 70, 9, 9))), st.booleans())
def test_any_size(backend, form, sizes, weight_channels_last):
    torch.manual_seed(sum(sizes))
    inputs = conv_inputs(backend, form, *sizes, torch.float32, weight_channels_last=weight_channels_last)
    assert_conv_right(backend, form, inputs)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
@pytest.mark.parametrize("kernel", [3, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norm_conv(backend, kernel, dtype):
    assert_norm_conv_right(backend, 4, norm_conv_inputs(backend, kernel, 2, 24, 20, 9, 7, dtype))


@every_backend
def test_a_map_far_from_zero(backend):
    inputs = norm_conv_inputs(backend, 3, 1, 16, 16, 12, 10, torch.float32)
    inputs["x"] = (inputs["x"].detach() * 0.01 + 100).requires_grad_()
    assert_norm_conv_right(backend, 2, inputs, ordinary=False)


@own_backends
@pytest.mark.parametrize("form", ["3x3", "down", "up"])
@pytest.mark.parametrize(("dtype", "spread", "mean"), [(torch.bfloat16, 1, 0), (torch.float32, 0.01, 100)])
def test_the_moments_are_those_of_the_result_as_stored(backend, form, dtype, spread, mean):
    inputs = conv_inputs(backend, form, 2, 8, 20, 13, 11, dtype)
    inputs |= {"x": inputs["x"] * spread, "residual": inputs["residual"] * spread + mean}
    y, moments = convolution(backend, form, **inputs)
    variance, channel_mean = torch.var_mean(y.double(), (2, 3), correction=0)
    assert relative_error(moments[0], channel_mean) <= ERROR_LIMITS[torch.float32]
    assert relative_error(moments[1], variance) <= ERROR_LIMITS[torch.float32]


@every_backend
@pytest.mark.parametrize("map_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("contiguous", [False, True])
def test_it_follows_autocast_and_memory_formats_as_conv2d_does(backend, map_dtype, contiguous):
    inputs = norm_conv_inputs(backend, 3, 2, 16, 24, 8, 6, torch.float32)
    for name in ("x", "residual"):
        x = inputs[name].detach().to(map_dtype)
        inputs[name] = (x.contiguous() if contiguous else x).requires_grad_()
    exact = {name: x.detach().double().contiguous().requires_grad_() for name, x in inputs.items()}
    want = norm_conv_formula(num_groups=4, **exact)
    with torch.autocast(inputs["x"].device.type, torch.bfloat16):
        got, plain = mf.norm_conv(num_groups=4, backend=backend, **inputs), norm_conv_formula(num_groups=4, **inputs)
    assert (got.dtype, got.stride()) == (map_dtype, inputs["residual"].stride())
    runs = [(y, *gradients(y, leaves)) for y, leaves in ((got, inputs), (plain, inputs), (want, exact))]
    require_accuracy([judge(name, *three, torch.bfloat16) for name, *three in zip(["y", *inputs], *runs, strict=True)])


@every_backend
@pytest.mark.parametrize("trained", ["x", "conv_weight", "conv_bias", "scale", "residual"])
def test_each_gradient_alone(backend, trained):
    inputs = norm_conv_inputs(backend, 3, 1, 8, 8, 5, 4, torch.float32)
    assert_norm_conv_right(backend, 2, {name: x.requires_grad_(name == trained) for name, x in inputs.items()})


@every_backend
def test_an_expanded_gradient_and_sliced_operands(backend):
    inputs = norm_conv_inputs(backend, 3, 2, 16, 16, 6, 10, torch.float32)
    inputs |= {name: inputs[name][..., ::2] for name in ("x", "residual")}
    inputs["conv_weight"] = inputs["conv_weight"].transpose(0, 1)
    assert_norm_conv_right(backend, 2, inputs, grad_output=lambda y: y.new_ones(()).expand_as(y))


@every_backend
def test_of_the_maps_only_x_is_saved(backend):
    inputs, saved = norm_conv_inputs(backend, 3, 2, 8, 8, 6, 5, torch.float32), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, torch.autocast(inputs["x"].device.type, torch.bfloat16):
        mf.norm_conv(num_groups=2, backend=backend, **inputs)
    known = {x.data_ptr() for name, x in inputs.items() if name != "residual"}
    assert [tuple(x.shape) for x in saved if x.data_ptr() not in known] == [(5, 2, 8)]


@own_backends
@every_form
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_reaches_what_it_should_and_no_other_sample(backend, form, value):
    inputs = conv_inputs(backend, form, 2, 5, 6, 4, 5, torch.bfloat16, False)
    inputs["x"].detach()[(1,) * inputs["x"].dim()] = value
    y, _ = convolution(backend, form, **inputs)
    want = conv_formula(form, inputs["x"].double(), inputs["weight"].double())
    assert torch.equal(y.isfinite(), want.isfinite())
    assert not gradients(y, inputs)[1].isfinite().all()


@every_backend
@every_form
def test_flops_are_declared(backend, form):
    inputs, counts = conv_inputs(backend, form, 2, 8, 12, 3, 5, torch.float32, False), []
    for run in (lambda: convolution(backend, form, **inputs)[0], lambda: conv_formula(form, **inputs)):
        with FlopCounterMode(display=False) as counter:
            gradients(run(), inputs)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] == 3 * 2 * 2 * 3 * 5 * inputs["weight"].numel()


@own_backends
@every_form
def test_a_gradient_is_added_in_place_only_when_asked_and_no_hook_must_see_it(backend, form):
    inputs = conv_inputs(backend, form, 2, 8, 12, 3, 5, torch.float32, False)
    weight, seen = inputs["weight"], []

    def backward():
        y, _ = convolution(backend, form, **inputs)
        y.grad_fn.register_hook(lambda grads, _: seen.append(grads[1] is not None))
        y.square().sum().backward()

    backward()
    once = weight.grad.clone()
    backward()
    with accumulating_in_place():
        backward()
        with weight.register_hook(lambda grad: 5 * grad):
            backward()
    assert seen == [True, True, False, True]
    torch.testing.assert_close(weight.grad, 8 * once)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 8, 4)}, ValueError, r"x must have shape \[N, C, H, W\]"),
        ({"conv_weight": torch.zeros(8, 4, 3, 3)}, ValueError, r"conv_weight must have shape \[C_out, 8, k, k\]"),
        ({"conv_weight": torch.zeros(8, 8, 5, 5)}, ValueError, "conv_weight must be a 3×3 or 1×1 kernel"),
        ({"conv_weight": torch.zeros(8, 8, 1, 1).half()}, TypeError, "outside autocast, x must be float16"),
        ({"conv_bias": torch.zeros(7)}, ValueError, r"conv_bias must have shape \[8\]"),
        ({"residual": torch.zeros(2, 8, 4, 3)}, ValueError, r"residual must have shape \[2, 8, 4, 4\]"),
        ({"scale": torch.zeros(3, 8)}, ValueError, "scale must have shape"),
        ({"num_groups": 3}, ValueError, "num_groups must be a positive integer that divides"),
        ({"backend": "sdpa"}, ValueError, "backend must be one of auto, reference, library"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        mf.norm_conv(**{"x": torch.zeros(2, 8, 4, 4), "num_groups": 2, "conv_weight": torch.zeros(8, 8, 3, 3)} | change)
