"""The Hopper convs: on such a GPU if there is one, and else on the emulator under ASan and UBSan."""

import pytest
import torch

import mmvto_fast as mf
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.conv.passes import accumulating_in_place
from mmvto_fast.ops.conv.reference import conv_formula
from tests.cuda.emulated_conv import BACKEND, EmulatedConv
from tests.ops.conv_cases import assert_conv_right, assert_norm_conv_right, conv_inputs, convolution, norm_conv_inputs
from tests.support.devices import HAS_GPU

ON_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [
    pytest.mark.usefixtures("poisoned_outputs"),
    *[pytest.mark.xdist_group("cuda_emulator")] * (not ON_HOPPER),
]
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an sm_90 GPU")
BF16 = torch.bfloat16


@pytest.fixture
def backend(monkeypatch):
    if ON_HOPPER:
        yield "cuda"
        return
    emulated = EmulatedConv(monkeypatch)
    yield BACKEND
    assert emulated.launches, "the test never reached the CUDA kernels"
    assert not any(launch.bank_conflicts for launch in emulated.launches)


# Samples, inputs, outputs, height and width. The emulated GPU has two SMs, so a block there walks over several tiles.
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        pytest.param((1, 8, 8, 1, 2), BF16, id="two pixels"),
        pytest.param((2, 24, 40, 7, 9), torch.float16, id="part of a chunk"),
        pytest.param((1, 72, 72, 33, 17), BF16, id="just past each tile"),
        pytest.param((1, 136, 136, 5, 9), BF16, id="three chunks and two blocks of channels"),
        pytest.param((3, 136, 200, 70, 37), torch.float16, id="ragged", marks=on_hopper),
        pytest.param((200, 64, 128, 4, 4), BF16, id="more blocks than SMs", marks=on_hopper),
        pytest.param((2, 128, 128, 256, 200), BF16, id="many tiles a block", marks=on_hopper),
        pytest.param((1, 768, 768, 64, 32), BF16, id="the deepest level", marks=on_hopper),
    ],
)
def test_a_norm_and_conv_with_every_epilogue(backend, sizes, dtype):
    assert_norm_conv_right(backend, 2, norm_conv_inputs(backend, 3, *sizes, dtype))


@pytest.mark.parametrize("weight_channels_last", [False, True])
def test_a_conv_alone(backend, weight_channels_last):
    assert_conv_right(backend, "3x3", conv_inputs(backend, "3x3", 1, 72, 16, 9, 11, BF16, False, weight_channels_last))


@pytest.mark.parametrize(("dtype", "mean"), [(BF16, 0), (torch.float16, 1000)])
def test_the_moments_are_those_of_the_result_as_stored(backend, dtype, mean):
    inputs = conv_inputs(backend, "3x3", 1, 8, 24, 35, 19, dtype)
    y, moments = convolution(backend, "3x3", **inputs | {"residual": inputs["residual"] + mean})
    variance, channel_mean = torch.var_mean(y.double(), (2, 3), correction=0)
    assert relative_error(moments[0], channel_mean) <= ERROR_LIMITS[torch.float32]
    assert relative_error(moments[1], variance) <= ERROR_LIMITS[torch.float32]


def test_an_fp32_gradient_is_added_in_place_and_repeats_bit_for_bit(backend):
    x, weight, *_ = conv_inputs(backend, "3x3", 2, 8, 16, 20, 9, BF16).values()
    weight = weight.detach().float().requires_grad_()
    grads = []
    for _ in range(2):
        with accumulating_in_place():
            convolution(backend, "3x3", x.detach(), weight)[0].sum().backward()
        grads.append(weight.grad.clone())
    exact = weight.detach().double().requires_grad_()
    conv_formula("3x3", x.detach().double(), exact).sum().backward()
    assert relative_error(grads[0], exact.grad) <= ERROR_LIMITS[torch.float32]
    assert torch.equal(grads[1], 2 * grads[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_value_reaches_what_it_should_and_no_other_sample(backend, value):
    inputs = conv_inputs(backend, "3x3", 2, 8, 8, 4, 5, BF16, False)
    inputs["x"].detach()[1, 1, 1, 1] = value
    want = conv_formula("3x3", inputs["x"].double().cpu(), inputs["weight"].double().cpu())
    assert torch.equal(convolution(backend, "3x3", **inputs)[0].isfinite().cpu(), want.isfinite())


def test_a_map_at_an_odd_address(backend):
    inputs = norm_conv_inputs(backend, 3, 1, 8, 8, 3, 4, BF16)
    x = inputs["x"].detach()
    shifted = x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x)
    assert_norm_conv_right(backend, 2, inputs | {"x": shifted.requires_grad_()})


@on_hopper
@pytest.mark.large
def test_offsets_past_2_to_the_31():
    inputs = norm_conv_inputs("cuda", 3, 1, 128, 128, 1024, 512, BF16)
    inputs = {name: x.detach() for name, x in inputs.items()} | {"scale": None, "shift": None, "residual": None}
    results = []
    for samples in (1, 33):
        x, weight = torch.cat([inputs["x"]] * samples).requires_grad_(), inputs["conv_weight"].requires_grad_()
        y = mf.norm_conv(**inputs | {"x": x}, num_groups=32, backend="cuda")
        grad_x, grad_weight = torch.autograd.grad(y, (x, weight), x.detach())
        results.append((y[-1].detach().clone(), grad_x[-1].clone(), grad_weight.float() / samples))
    assert max(map(relative_error, *results)) < ERROR_LIMITS[BF16]


@pytest.mark.parametrize(
    ("kernel", "channels", "dtype", "reason"),
    [(1, 8, BF16, "3×3 convs"), (3, 12, BF16, "multiples of 8"), (3, 8, torch.float32, "bfloat16 or float16")],
)
def test_what_it_was_not_made_for_is_refused(kernel, channels, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        mf.norm_conv(num_groups=2, backend="cuda", **norm_conv_inputs("cuda", kernel, 1, channels, 8, 3, 4, dtype))
