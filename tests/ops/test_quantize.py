"""The 8-bit format on every backend, and `norm_conv` with its input kept in it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.ops.quantize.api import RUN, from_eight_bits, to_eight_bits
from tests.support.devices import DTYPES, device_for, threads

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
every_backend = pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
every_format = pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)


def round_trip(x, backend):
    return from_eight_bits(*to_eight_bits(x.to(device_for(backend)), backend), x.dtype, backend).cpu()


def runs_of(x):
    return (x.flatten(2) if x.dim() == 4 else x.transpose(1, 2)).double().split(RUN, 2)


def assert_within_half_a_step(x, backend):
    back = round_trip(x, backend)
    assert (back.dtype, back.shape) == (x.dtype, x.shape)
    for got, want in zip(runs_of(back), runs_of(x), strict=True):
        least, greatest = want.aminmax(dim=2, keepdim=True)
        rounding = torch.finfo(x.dtype).eps * (want.abs() + torch.finfo(x.dtype).tiny)
        assert ((got - want).abs() <= 0.503 * (greatest - least) / 255 + rounding).all()
    return back


@every_backend
@given(
    shape=st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 16, 33, 64, 136]), st.integers(1, 30), st.integers(1, 20)
    ),
    kind=st.sampled_from(["channels-last", "contiguous", "tokens", "strided"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_any_tensor_comes_back_within_half_a_step(backend, shape, kind, dtype):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    forms = {"channels-last": x.contiguous(memory_format=torch.channels_last), "contiguous": x, "strided": x[..., ::2]}
    assert_within_half_a_step(forms.get(kind, x.flatten(2).transpose(1, 2).contiguous()), backend)


@every_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [4, 16, 144])
@pytest.mark.usefixtures("instruction_set")
def test_every_instruction_set_keeps_the_format_whatever_the_threads(memory_format, dtype, channels):
    x = torch.randn(2, channels, 37, 7).to(dtype, memory_format=memory_format)
    back = assert_within_half_a_step(x, "cpu")
    assert back.stride() == x.stride()
    with threads(3):
        assert torch.equal(round_trip(x, "cpu"), back)


@every_backend
@every_format
def test_outliers_and_other_scales_coarsen_their_own_run_alone(backend, memory_format):
    x = torch.randn(3, 8, 24, 24)
    x[0, 0] *= 1e6
    x[0, 1, 0, 0] = 1e6
    x[0, 2] = 0.01 * x[0, 2] + 100
    x[1] *= 1e-20
    x[2] *= 1e20
    back = assert_within_half_a_step(x.contiguous(memory_format=memory_format), backend)
    assert relative_error(back[0, 1, 12:], x[0, 1, 12:]) < 0.01


@every_backend
@every_format
@pytest.mark.parametrize("value", [0, -3.25, 1e-38])
def test_a_constant_map_comes_back_exactly(backend, memory_format, value):
    x = torch.full((1, 5, 20, 15), value, dtype=torch.float32).contiguous(memory_format=memory_format)
    assert torch.equal(round_trip(x, backend), x)


@every_backend
@every_format
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("pixel", [0, 100, 299])
@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
def test_inf_and_nan_never_become_finite(backend, memory_format, value, pixel, channels):
    x = torch.randn(1, channels, 300, 1)
    x[0, 1, pixel] = value
    x[0, 2] = value
    is_finite = round_trip(x.contiguous(memory_format=memory_format), backend).isfinite()
    assert is_finite[0, 0].all()
    assert not is_finite[0, 1, pixel]
    assert not is_finite[0, 2].any()


@every_backend
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3), (0, 5, 8)])
def test_an_empty_tensor(backend, shape):
    assert round_trip(torch.zeros(shape), backend).shape == shape


@pytest.mark.large
@every_format
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_sample_past_2_to_the_31(backend, memory_format):
    x = torch.empty((2**11 + 1, 64, 128, 128), dtype=torch.bfloat16, memory_format=memory_format)
    x[-1] = torch.randn(x.shape[1:])
    assert torch.equal(round_trip(x, backend)[-1:], round_trip(x[-1:], backend))


def norm_conv_results(backend, memory_format, quantize, x=None):
    torch.manual_seed(0)
    device, kept = device_for(backend), []
    layer = mf.nn.NormConv(2, 8, 8, device=device, backend=backend, quantize=quantize)
    x = (torch.randn(2, 8, 16, 16) if x is None else x).to(device, memory_format=memory_format).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        y = layer(x)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], torch.randn(y.shape).to(device))
    return y, grads, [saved.dtype for saved in kept if saved.shape == x.shape]


@every_format
@pytest.mark.parametrize("backend", ["library", "cpu", "triton"])
def test_norm_conv_keeps_its_result_and_saves_bytes_in_place_of_x(backend, memory_format):
    (y, grads, kept), (exact_y, exact_grads, _) = (
        norm_conv_results(backend, memory_format, quantize) for quantize in ("saved", "none")
    )
    assert torch.equal(y, exact_y)
    assert kept == [torch.uint8]
    # The parameters count as one: the error of a few values is luck.
    got, want = ((grad_x, torch.cat([grad.flatten() for grad in rest])) for grad_x, *rest in (grads, exact_grads))
    assert all(0 < error < 0.01 for error in map(relative_error, got, want))


def test_a_nan_reaches_the_gradients():
    x = torch.randn(2, 8, 16, 16)
    x[1, 3, 5, 5] = torch.nan
    _, (grad_x, *_, grad_weight, _), _ = norm_conv_results("auto", torch.channels_last, "saved", x)
    assert grad_x[0].isfinite().all()
    assert grad_x[1].isnan().any()
    assert grad_weight.isnan().any()


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match="quantize must be one of none, saved, all, got 'int8'"):
        mf.norm_conv(torch.ones(1, 2, 2, 2), 1, torch.ones(2, 2, 1, 1), quantize="int8")
