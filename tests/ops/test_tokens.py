"""adaLN, GELU and the head norms, on every backend."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import mmvto_fast as mf
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.tokens.api import AdaLNLinear, GeluLinear, SplitHeads, gelu
from mmvto_fast.ops.tokens.reference import EPS, adaln_formula, split_heads_formula
from tests.support.accuracy import assert_right
from tests.support.devices import DTYPES, device_for, threads

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
every_backend = pytest.mark.parametrize("backend", ["cpu", "triton", "reference"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
not_finite = pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
gelu_formula = functools.partial(F.gelu, approximate="tanh")


def leaf(backend, dtype, *shape, spread=1.0):
    return (torch.randn(shape) * spread).to(device_for(backend), dtype).requires_grad_()


def adaln_inputs(backend, shape, dtype=torch.float32, gated=True, appended=0, modulation_dtype=None):
    samples, tokens, width = shape
    gate, scale, shift = leaf(backend, modulation_dtype or dtype, samples, 3 * width, spread=0.5).chunk(3, 1)
    return {
        "x": leaf(backend, dtype, *shape),
        "branch": leaf(backend, dtype, *shape) if gated else None,
        "gate": gate if gated else None,
        "scale": scale,
        "shift": shift,
        "appended": leaf(backend, dtype, samples, tokens, appended) if appended else None,
    }


def linear_inputs(backend, dtype, width):
    return {"weight": leaf(backend, dtype, 20, width, spread=width**-0.5), "bias": leaf(backend, dtype, 20)}


def heads_inputs(backend, dtype, parts=3, extra=6, size=32, tokens=37):
    return {
        "packed": leaf(backend, dtype, 2, tokens, parts, 12, size),
        "extra": None if extra is None else leaf(backend, dtype, 2, extra, 2, 12, size),
        "log_gain": None if parts == 2 else leaf(backend, torch.float32, 12, spread=0.5),
    }


def adaln(backend, x, branch, gate, scale, shift, appended, weight=None, bias=None, keeps=False):
    linear = None if weight is None else Conv("linear", x.dtype, "library", keeps_operands=keeps)
    return AdaLNLinear.apply(x, branch, gate, scale, shift, appended, weight, bias, linear, backend, EPS)


def adaln_linear_formula(x, branch, gate, scale, shift, appended, weight=None, bias=None):
    stream = x if branch is None else (x + gate[:, None] * branch).to(x.dtype)
    y = adaln_formula(stream, scale, shift).to(x.dtype)
    y = y if appended is None else torch.cat([y, appended], 2)
    return y if weight is None else F.linear(y, weight, bias), stream


def gelu_linear(backend, x, weight, bias, keeps=False):
    return (GeluLinear.apply(x, weight, bias, Conv("linear", x.dtype, "library", keeps_operands=keeps), backend),)


def split_heads(backend, packed, extra, log_gain):
    return SplitHeads.apply(packed, extra, log_gain, backend, EPS)


def assert_adaln_right(backend, inputs, results=slice(None), keeps=False, **options):
    def fused(**given):
        return adaln(backend, **given, keeps=keeps)[results]

    assert_right(fused, lambda **given: adaln_linear_formula(**given)[results], inputs, **options)


def assert_gelu_right(backend, x, keeps=False):
    inputs = {"x": x} | linear_inputs(backend, x.dtype, x.shape[2])
    fused = functools.partial(gelu_linear, backend, keeps=keeps)
    assert_right(fused, lambda x, weight, bias: F.linear(gelu_formula(x), weight, bias), inputs)


def assert_heads_right(backend, inputs):
    assert_right(functools.partial(split_heads, backend), split_heads_formula, inputs)


def both_passes(function, inputs):
    outputs = function(**inputs)
    grads = [torch.linspace(-1, 2, out.numel()).view(out.shape).to(out) for out in outputs]
    return *outputs, *torch.autograd.grad(outputs, [x for x in inputs.values() if x is not None], grads)


def assert_spoils_as_pytorch_does(fused, formula, inputs):
    """A loss scaler looks for such values in the gradients."""
    results = list(zip(both_passes(fused, inputs), both_passes(formula, inputs), strict=True))
    assert not all(want.isfinite().all() for _, want in results)
    assert all(torch.equal(got.isfinite(), want.isfinite()) for got, want in results)


@every_backend
class TestAdaLN:
    @every_dtype
    @pytest.mark.parametrize(("gated", "appended"), [(False, 0), (True, 0), (True, 24)])
    def test_alone(self, backend, dtype, gated, appended):
        assert_adaln_right(backend, adaln_inputs(backend, (2, 45, 96), dtype, gated, appended))

    @every_dtype
    @pytest.mark.parametrize("keeps", [False, True])
    def test_with_a_linear_layer(self, backend, dtype, keeps):
        inputs = adaln_inputs(backend, (2, 21, 40), dtype, appended=8) | linear_inputs(backend, dtype, 48)
        assert_adaln_right(backend, inputs, keeps=keeps)

    @settings(max_examples=10)
    @given(st.integers(1, 3), st.integers(1, 200), st.integers(8, 2100), st.booleans(), st.booleans())
    def test_any_size(self, backend, samples, tokens, width, gated, has_stream):
        torch.manual_seed(width)
        inputs = adaln_inputs(backend, (samples, tokens % (20000 // width) + 1, width), gated=gated)
        assert_adaln_right(backend, inputs, slice(1 + has_stream))

    def test_modulation_in_fp32_and_shared_by_the_samples(self, backend):
        inputs = adaln_inputs(backend, (2, 9, 40), torch.bfloat16, modulation_dtype=torch.float32)
        assert_adaln_right(backend, inputs | {name: inputs[name][:1] for name in ("gate", "scale", "shift")})

    def test_far_from_zero(self, backend):
        inputs = adaln_inputs(backend, (2, 40, 250), gated=False)
        assert_adaln_right(backend, inputs | {"x": inputs["x"] * 0.01 + 100}, ordinary=False)

    @not_finite
    def test_a_value_that_is_not_finite(self, backend, bad):
        inputs = adaln_inputs(backend, (2, 5, 40))
        inputs["x"].detach()[1, 3, 37] = bad
        assert_spoils_as_pytorch_does(functools.partial(adaln, backend), adaln_linear_formula, inputs)

    @pytest.mark.parametrize("name", ["branch", "gate", "scale", "shift"])
    def test_an_operand_of_another_width_is_named(self, backend, name):
        inputs = adaln_inputs(backend, (2, 5, 40))
        with pytest.raises(ValueError, match=f"{name} must have shape"):
            adaln(backend, **inputs | {name: inputs[name][..., :8]})


@every_backend
@every_dtype
class TestGelu:
    @pytest.mark.parametrize("keeps", [False, True])
    def test_with_a_linear_layer(self, backend, dtype, keeps):
        assert_gelu_right(backend, leaf(backend, dtype, 2, 31, 45, spread=2), keeps)

    def test_each_value_from_tiny_to_huge_and_not_finite(self, backend, dtype):
        sizes = torch.cat([torch.linspace(0, 12, 500), torch.logspace(-6, 12, 40), torch.tensor([torch.nan])])
        x = torch.cat([sizes, -sizes]).to(device_for(backend), dtype)  # the largest are infinite in fp16
        y, derivative = gelu(x, torch.ones_like(x), True, backend)
        want = gelu_formula(exact := x.double().requires_grad_())
        close = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 2e-6, "equal_nan": True}
        torch.testing.assert_close(y.double(), want, **close)
        close["atol"] = 2e-6 if dtype == torch.float32 else 1e-4  # the derivative crosses 0
        torch.testing.assert_close(derivative.double(), torch.autograd.grad(want.sum(), exact)[0], **close)


@every_backend
class TestHeads:
    @every_dtype
    @pytest.mark.parametrize(
        ("parts", "extra", "size"), [(1, None, 32), (2, None, 24), (3, 6, 32), (3, 0, 128), (3, None, 16)]
    )
    def test_every_set_of_parts(self, backend, dtype, parts, extra, size):
        assert_heads_right(backend, heads_inputs(backend, dtype, parts, extra, size))

    def test_a_projection_with_other_strides(self, backend):
        packed = leaf(backend, torch.float32, 12, 7, 2, 3, 40).permute(2, 1, 3, 0, 4)[..., 3:35]
        assert_heads_right(backend, heads_inputs(backend, torch.float32) | {"packed": packed})

    def test_zero_keys_stay_zero(self, backend):
        k, v = split_heads(backend, torch.zeros(1, 5, 2, 2, 16, device=device_for(backend)), None, None)
        assert not k.any()
        assert not v.any()

    @not_finite
    def test_a_value_that_is_not_finite(self, backend, bad):
        inputs = heads_inputs(backend, torch.float32, tokens=5)
        inputs["packed"].detach()[1, 3, :2, 7, 30] = bad
        assert_spoils_as_pytorch_does(functools.partial(split_heads, backend), split_heads_formula, inputs)

    @pytest.mark.parametrize("name", ["extra", "log_gain"])
    def test_an_operand_of_another_shape_is_named(self, backend, name):
        inputs = heads_inputs(backend, torch.float32)
        with pytest.raises(ValueError, match=f"{name}.* must have shape"):
            split_heads(backend, **inputs | {name: inputs[name][:1]})


@pytest.mark.usefixtures("instruction_set")
@every_dtype
@pytest.mark.parametrize("width", [7, 75])
def test_every_instruction_set_over_several_splits(dtype, width):
    inputs = adaln_inputs("cpu", (2, 150, width), dtype, appended=3) | linear_inputs("cpu", dtype, width + 3)
    assert_adaln_right("cpu", inputs)
    assert_gelu_right("cpu", leaf("cpu", dtype, 2, 150, width, spread=2))
    assert_heads_right("cpu", heads_inputs("cpu", dtype, size=width, tokens=70))


def test_cpu_results_do_not_depend_on_the_thread_count():
    tokens, heads = adaln_inputs("cpu", (2, 700, 200)), heads_inputs("cpu", torch.float32, tokens=300)
    heads["log_gain"] = None  # PyTorch adds up its gradient
    heads["packed"], results = heads["packed"][:, :, 1:], []
    for count in (1, 3):
        with threads(count):
            results.append(both_passes(functools.partial(adaln, "cpu"), tokens))
            results[-1] += both_passes(functools.partial(split_heads, "cpu"), heads)
            results[-1] += gelu(tokens["x"].detach(), tokens["branch"].detach(), True, "cpu")
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_the_public_ops_take_any_eps_and_broadcast_rows(backend):
    def leaf(*shape):
        return torch.randn(shape).to(device_for(backend)).requires_grad_()

    def plain(x, scale, shift, branch, gate):
        stream = x + gate * branch
        return F.layer_norm(stream, (24,), eps=0.1) * (1 + scale) + shift, stream

    inputs = {
        "x": leaf(2, 9, 24),
        "scale": leaf(2, 1, 24),
        "shift": leaf(24),
        "branch": leaf(2, 9, 24),
        "gate": leaf(1, 24),
    }
    assert_right(functools.partial(mf.adaln, eps=0.1, backend=backend), plain, inputs)
    heads = {"x": leaf(2, 9, 16, 8), "log_gain": leaf(16)}
    ours = functools.partial(mf.qk_norm, eps=0.1, backend=backend)
    assert_right(ours, lambda x, log_gain: F.rms_norm(x, (8,), eps=0.1) * log_gain.exp()[:, None], heads)
    assert_right(ours, lambda x: F.rms_norm(x, (8,), eps=0.1), {"x": heads["x"]})
    with pytest.raises(ValueError, match=r"scale must have shape \[2, 24\] or \[2, 1, 24\]"):
        mf.adaln(inputs["x"], inputs["x"], inputs["shift"])
    with pytest.raises(ValueError, match="give both branch and gate"):
        mf.adaln(inputs["x"], inputs["scale"], inputs["shift"], gate=inputs["gate"])
