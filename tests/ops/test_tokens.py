"""adaLN and the head norms, on Triton and on their PyTorch twins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast.ops.tokens.api import AdaLNLinear, SplitHeads
from mmvto_fast.ops.tokens.reference import adaln_formula, split_heads_formula
from tests.support.accuracy import assert_right
from tests.support.devices import DEVICE, DTYPES

pytestmark = [pytest.mark.usefixtures("poisoned_outputs"), pytest.mark.parametrize("backend", ["triton", "reference"])]


def leaf(*shape, dtype, spread=1.0):
    return (torch.randn(shape) * spread).to(DEVICE, dtype).requires_grad_()


def adaln_inputs(samples, tokens, width, dtype, gated, appended):
    gate, scale, shift = leaf(samples, 3 * width, dtype=dtype, spread=0.5).chunk(3, 1)
    return {
        "x": leaf(samples, tokens, width, dtype=dtype),
        "branch": leaf(samples, tokens, width, dtype=dtype) if gated else None,
        "gate": gate if gated else None,
        "scale": scale,
        "shift": shift,
        "appended": leaf(samples, tokens, appended, dtype=dtype) if appended else None,
    }


def assert_adaln_right(backend, inputs, has_stream=True, **options):
    def formula(x, branch, gate, scale, shift, appended):
        stream = x if branch is None else x + gate[:, None] * branch
        y = adaln_formula(stream, scale, shift)
        return (y if appended is None else torch.cat([y, appended], 2), stream)[: 1 + has_stream]

    assert_right(
        lambda **given: AdaLNLinear.apply(*given.values(), None, None, None, backend)[: 1 + has_stream],
        formula,
        inputs,
        **options,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("gated", "appended"), [(False, 0), (True, 0), (True, 24)])
def test_adaln(backend, dtype, gated, appended):
    assert_adaln_right(backend, adaln_inputs(2, 45, 96, dtype, gated, appended))


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(1, 70), st.integers(8, 2100), st.booleans(), st.booleans())
def test_adaln_at_any_size(backend, samples, tokens, width, gated, has_stream):
    torch.manual_seed(width)
    assert_adaln_right(
        backend, adaln_inputs(samples, tokens % (20000 // width) + 1, width, torch.float32, gated, 0), has_stream
    )


def test_adaln_far_from_zero(backend):
    inputs = adaln_inputs(2, 40, 256, torch.float32, False, 0)
    assert_adaln_right(backend, inputs | {"x": inputs["x"] * 0.01 + 100}, ordinary=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("parts", "extra", "size"), [(1, None, 32), (2, None, 24), (3, 6, 32), (3, 0, 128), (3, None, 16)]
)
def test_split_heads(backend, dtype, parts, extra, size):
    inputs = {
        "packed": leaf(2, 37, parts, 12, size, dtype=dtype),
        "extra": None if extra is None else leaf(2, extra, 2, 12, size, dtype=dtype),
        "log_gain": None if parts == 2 else leaf(12, dtype=torch.float32, spread=0.5),
    }
    assert_right(lambda **given: SplitHeads.apply(*given.values(), backend), split_heads_formula, inputs)


def test_zero_keys_stay_zero(backend):
    k, v = SplitHeads.apply(torch.zeros(1, 5, 2, 2, 16, device=DEVICE), None, None, backend)
    assert not k.any()
    assert not v.any()
