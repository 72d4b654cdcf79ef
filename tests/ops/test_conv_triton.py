"""What is particular to the Triton conv kernels: tiles, splits, long sums and far offsets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.kernels.conv import maps, tiles
from mmvto_fast.kernels.conv import weight_gradient as weights
from mmvto_fast.ops.conv.reference import conv_formula
from tests.ops.conv_cases import assert_conv_right, assert_norm_conv_right, conv_inputs, convolution, norm_conv_inputs
from tests.support.devices import DEVICE, HAS_GPU


def split_every(monkeypatch, pixels):
    monkeypatch.setattr(weights, "split_length", lambda *_: pixels)


def as_launched(*feature_maps):
    return [x.detach().permute(0, 2, 3, 1) for x in feature_maps]


def exact_weight_gradient(form, x, grad_y, shape):
    weight = torch.zeros(shape, dtype=torch.float64, device=x.device, requires_grad=True)
    return torch.autograd.grad(conv_formula(form, x.double(), weight), weight, grad_y.double())[0]


@pytest.mark.usefixtures("poisoned_outputs")
class TestTileEdges:
    @pytest.mark.parametrize(("form", "inputs", "outputs"), [("1x1", 136, 136), ("down", 40, 8), ("up", 8, 40)])
    def test_one_pixel_and_eight_channels_past_a_tile(self, form, inputs, outputs):
        assert_conv_right("triton", form, conv_inputs("triton", form, 1, inputs, outputs, 3, 43, torch.float16))

    @pytest.mark.parametrize(("height", "width"), [(1, 1), (67, 1), (1, 67), (16, 8)])
    def test_padding_between_rows_and_samples(self, height, width):
        assert_conv_right("triton", "3x3", conv_inputs("triton", "3x3", 2, 3, 2, height, width, torch.float16))

    def test_the_norms_sums_over_several_tiles_and_strips(self):
        assert_norm_conv_right("triton", 2, norm_conv_inputs("triton", 1, 2, 40, 8, 3, 43, torch.float16))

    def test_programs_past_one_group_of_tiles(self, monkeypatch):
        monkeypatch.setattr(tiles, "_FP32", tiles.Tiles(16, 16, 32, 4, 2))
        inputs = conv_inputs("triton", "1x1", 3, 8, 24, 5, 7, torch.float32)
        assert relative_error(convolution("triton", "1x1", **inputs)[0], conv_formula("1x1", **inputs)) < 1e-6

    def test_a_down_conv_leaves_out_an_odd_row_and_column(self):
        inputs = conv_inputs("triton", "down", 2, 4, 4, 3, 4, torch.float32, epilogue=False)
        assert_conv_right("triton", "down", inputs | {"x": inputs["x"].detach()[:, :, 1:, 1:]})

    def test_moments_merged_in_several_rounds_far_from_zero(self, monkeypatch):
        monkeypatch.setattr(maps, "_FINALIZE_PARTS", 4)
        inputs = conv_inputs("triton", "up", 1, 8, 8, 10, 13, torch.float32)
        y, moments = convolution("triton", "up", **inputs | {"bias": inputs["bias"] + 1e5})
        variance, mean = torch.var_mean(y.double(), (2, 3), correction=0)
        assert relative_error(moments[0], mean) < 1e-7
        assert relative_error(moments[1], variance) < 1e-6


@pytest.mark.usefixtures("poisoned_outputs")
@pytest.mark.parametrize(
    ("form", "split_pixels", "dtype", "memory_format", "adds"),
    [
        ("3x3", 64, torch.float32, torch.contiguous_format, True),
        ("3x3", 64, torch.bfloat16, torch.channels_last, False),
        ("3x3", 192, torch.float16, torch.channels_last, True),
        ("down", 64, torch.float16, torch.contiguous_format, False),
        ("up", 128, torch.float32, torch.channels_last, True),
    ],
)
def test_splits_go_into_any_gradient_and_repeat(monkeypatch, form, split_pixels, dtype, memory_format, adds):
    split_every(monkeypatch, split_pixels)  # of 3 × 45 pixels, so they start within samples and within rows
    inputs = conv_inputs("triton", form, 3, 5, 6, 5, 9, torch.bfloat16)
    x, grad_y, shape = inputs["x"], inputs["residual"], inputs["weight"].shape
    before = torch.randn(shape).to(DEVICE, dtype, memory_format=memory_format)
    grad, again = before.clone(), before.clone()
    for result in (grad, again):
        weights.weight_gradient(form, x.dtype, *as_launched(grad_y, x), None, result, adds)
    assert relative_error(grad, exact_weight_gradient(form, x, grad_y, shape) + before * adds) <= ERROR_LIMITS[dtype]
    assert torch.equal(grad, again)


@given(st.integers(1, 2**33), st.integers(1, 2**28))
def test_the_scratch_is_bounded(pixels, elements):
    split_pixels = weights.split_length(pixels, 64, -(-elements // 128**2), elements, torch.device("meta"))
    assert split_pixels % 64 == 0
    assert -(-pixels // split_pixels) * 4 * elements <= max(weights.MOST_SCRATCH_BYTES, 4 * elements)


def test_a_long_fp32_sum_keeps_small_terms(monkeypatch):
    """After the first pixel, each step adds less than half a unit in the last place of the total."""
    split_every(monkeypatch, 2048)
    x, grad = torch.full((1, 1, 2048, 8), 2.0**-30, device=DEVICE), torch.empty(8, 8, 1, 1, device=DEVICE)
    x[0, 0, 0] = 1
    weights.weight_gradient("1x1", x.dtype, torch.ones_like(x), x, None, grad, False)
    assert relative_error(grad, torch.full_like(grad, 1 + 2047 * 2.0**-30, dtype=torch.float64)) < 2.0**-23


@pytest.mark.skipif(HAS_GPU, reason="it picks programs in the interpreter")
@pytest.mark.parametrize(("form", "side"), [("3x3", 3), ("down", 2)])
def test_the_sample_past_2_to_the_31(monkeypatch, form, side):
    """The maps are real, but only their last sample is touched and only its program runs, so the rest costs nothing."""
    launch, program_id, skipped = GridExecutor.__call__, InterpreterBuilder.create_get_program_id, [0]

    def launch_last(executor, *args, **kwargs):
        if "finalize" not in executor.fn.__name__:
            executor.grid, skipped[0] = (1,), executor.grid[0] - 1
        launch(executor, *args, **kwargs)
        skipped[0] = 0

    def shifted_id(builder, axis):
        own = program_id(builder, axis)
        return TensorHandle(own.data + skipped[0], own.dtype)

    monkeypatch.setattr(GridExecutor, "__call__", launch_last)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)  # it would copy each map onto itself
    monkeypatch.setattr(InterpreterBuilder, "create_get_program_id", shifted_id)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # the partial of the split that is skipped
    dtype, coarse = torch.bfloat16, (16, 8) if form == "3x3" else (8, 4)
    samples = 2**31 // (16 * 8 * 8) + 1
    split_every(monkeypatch, (samples - 1) * coarse[0] * coarse[1])
    x, y = (torch.empty(samples, *size, 8, dtype=dtype) for size in ((16, 8), coarse))
    weight, grad = torch.randn(8, 8, side, side).to(dtype), torch.empty(8, 8, side, side)
    x[-1] = torch.randn(x.shape[1:])
    last_x, exact = x[-1:].permute(0, 3, 1, 2).double().requires_grad_(), weight.double().requires_grad_()

    maps.forward(form, dtype, x, None, weight, None, None, y, None)
    weights.weight_gradient(form, dtype, y, x, None, grad, False)
    maps.input_gradient(form, dtype, y, weight, None, None, x, None, None)
    want_y, last_y = conv_formula(form, last_x, exact), y[-1:].permute(0, 3, 1, 2)
    wanted = want_y, *torch.autograd.grad(want_y, (last_x, exact), last_y.double())
    for got, want in zip((last_y, x[-1:].permute(0, 3, 1, 2), grad), wanted, strict=True):
        assert relative_error(got, want) <= ERROR_LIMITS[dtype]
