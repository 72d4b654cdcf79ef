"""Inputs that have broken other attention kernels. Absent garments hold NaN throughout."""

import functools

import pytest
import torch

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.attention import joined_attention
from tests.ops.attention_cases import (
    ABSENT,
    ALL,
    CPU,
    CUDA,
    FUSED,
    assert_attention_right,
    both_passes,
    deterministic,
    formula_for,
    head_size_for,
    op_for,
    present_of,
    qkv,
    running_on,
    small_case,
    with_cond,
)
from tests.support.devices import DEVICE, DTYPES, HAS_GPU

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
HALF = torch.float16


@pytest.mark.parametrize("backend", ALL)
class TestNoKeys:
    @pytest.mark.parametrize("absent", ABSENT)
    @pytest.mark.parametrize(
        ("keys", "selection"),
        [
            pytest.param((2, 3, 12), torch.zeros(2, 3, dtype=torch.bool), id="nothing present"),
            pytest.param((2, 0, 12), torch.zeros(2, 0, dtype=torch.bool), id="no slots"),
            pytest.param((2, 3, 0), present_of([[1, 0, 1], [0, 0, 0]]), id="empty garments"),
            pytest.param((0, 12), torch.full((2, 3), -1), id="empty pool"),
            pytest.param((2, 12), torch.full((2, 3), -1), id="unused pool"),
            pytest.param((2, 0), None, id="joined"),
        ],
    )
    def test_everything_is_zero(self, backend, absent, keys, selection):
        inputs = qkv((2, 20), keys, 2, head_size_for(backend), HALF)
        with running_on(backend, inputs["q"]) as name:
            results = both_passes(functools.partial(op_for(inputs, selection, absent), backend=name), inputs)
        assert all(map(torch.equal, results, map(torch.zeros_like, (inputs["q"], *inputs.values()))))

    @pytest.mark.parametrize(("keys", "cond_tokens"), [(12, 0), (0, 6), (0, 0)])
    def test_one_part_of_a_concatenation_is_empty(self, backend, keys, cond_tokens):
        inputs = qkv((2, 20), (2, keys), 2, head_size_for(backend), HALF)
        assert_attention_right(backend, with_cond(inputs, cond_tokens))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 129), (127, 2), (129, 127), (257, 145), (64, 192)])
def test_lengths_that_do_not_fill_a_tile(backend, queries, keys):
    inputs = qkv((2, queries), (2, 2, keys), 1, head_size_for(backend), HALF)
    assert_attention_right(backend, inputs, present_of([[1, 1], [0, 1]]), "zeros")


@pytest.mark.parametrize("backend", FUSED)
def test_a_single_key_is_copied_through(backend):
    inputs = qkv((2, 20), (2, 1), 2, head_size_for(backend), HALF)
    with running_on(backend, inputs["q"]) as name:
        out, grad_q, grad_k, _ = both_passes(functools.partial(joined_attention, backend=name), inputs)
    assert torch.equal(out, inputs["v"].expand_as(out))
    assert max(grad_q.abs().max(), grad_k.abs().max()) < 1e-4


def shifted_logits(inputs, level):
    """Move every logit by `level`, through the first channel alone, so that the rest of the problem stays ordinary."""
    for name, x in inputs.items():
        if name[0] != "v":
            x.detach()[..., 0] = 16 if name == "q" else level * x.shape[-1] ** 0.5 / 16
    return inputs


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(
    ("dtype", "level"), [(torch.float32, -120), (torch.bfloat16, -120), (HALF, -120), (HALF, -20), (HALF, 120)], ids=str
)
class TestLogitsFarFromZero:
    # 64 and 192 keys are 64 mod 128, where cuDNN before 9.26 gives NaN; 70 leave padded keys, whose logit is 0.
    @pytest.mark.parametrize("keys", [64, 70])
    @pytest.mark.parametrize("absent", ABSENT)
    def test_garments(self, backend, dtype, level, keys, absent):
        inputs = shifted_logits(qkv((2, 24), (2, 3, keys), 1, head_size_for(backend), dtype), level)
        assert_attention_right(backend, inputs, present_of([[1, 1, 1], [0, 1, 0]]), absent, ordinary=False)

    def test_conditioning_tokens(self, backend, dtype, level):
        inputs = shifted_logits(with_cond(qkv((1, 24), (1, 58), 2, head_size_for(backend), dtype), 6), level)
        assert_attention_right(backend, inputs, ordinary=False)


@pytest.mark.parametrize("backend", FUSED)
def test_the_largest_logit_arrives_in_the_last_tile(backend):
    inputs = qkv((1, 24), (1, 2, 140), 2, head_size_for(backend), HALF)
    inputs["k"].detach()[:, -1, -1] *= 30
    assert_attention_right(backend, inputs, ordinary=False)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_long_sums_do_not_drift(backend, dtype):
    """Equal weights on equal values: a 16-bit accumulator would stop growing."""
    inputs = qkv((1, 16), (1, 3, 2048), 1, head_size_for(backend), dtype)
    inputs["q"].detach().zero_()
    inputs["v"].detach().fill_(1.5)
    with running_on(backend, inputs["q"]) as name:
        assert (op_for(inputs)(**inputs, backend=name) == 1.5).all()


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("form", ["garments", "concat"])
@pytest.mark.parametrize(
    "grad_output",
    [
        pytest.param(lambda out: out.new_ones(()).expand_as(out), id="of a sum"),
        pytest.param(lambda out: torch.randn_like(out[:, :1]).expand_as(out), id="of a sum over tokens"),
        pytest.param(lambda out: torch.randn_like(out).transpose(1, 2).contiguous().transpose(1, 2), id="heads first"),
        pytest.param(lambda out: torch.randn_like(out).transpose(1, 3).contiguous().transpose(1, 3), id="tokens last"),
    ],
)
def test_a_gradient_with_other_strides(backend, form, grad_output):
    assert_attention_right(backend, *small_case(form, HALF, head_size_for(backend)), grad_output=grad_output)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("form", ["packed", "concat"])
def test_mixed_dtypes_under_autocast(backend, form):
    inputs, selection = small_case(form, head_size=head_size_for(backend))
    inputs["k"] = inputs["k"].detach().half().requires_grad_()
    rounded = {name: x.detach().bfloat16().requires_grad_() for name, x in inputs.items()}
    with running_on(backend, rounded["q"]) as name, torch.autocast(DEVICE.type, torch.bfloat16):
        op = functools.partial(op_for(inputs, selection, "zeros"), backend=name)
        out, *grads = both_passes(op, inputs)
        want = both_passes(op, rounded)
    assert [x.dtype for x in (out, *grads)] == [torch.bfloat16, *(x.dtype for x in inputs.values())]
    torch.testing.assert_close([x.bfloat16() for x in (out, *grads)], want)


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("form", ["packed", "concat"])
def test_every_call_gives_the_same_bits_when_asked_to(backend, form):
    inputs, selection = small_case(form, torch.bfloat16, head_size_for(backend))
    if HAS_GPU:  # enough programs to race
        inputs = {n: x.detach().repeat_interleave(64, -3).normal_().requires_grad_() for n, x in inputs.items()}
    with deterministic(), running_on(backend, inputs["q"]) as name:
        first, second = (both_passes(functools.partial(op_for(inputs, selection), backend=name), inputs) for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("backend", FUSED)
def test_more_samples_than_a_grid_axis_holds(backend):
    if backend in ("triton", "cuda") and not HAS_GPU:
        pytest.skip("it would take minutes without a GPU")
    assert_attention_right(backend, qkv((65536 + 3, 2), (65536 + 3, 3), 1, head_size_for(backend, 8), HALF))


@pytest.mark.parametrize("backend", ["triton", "sdpa", CPU, CUDA])
@pytest.mark.parametrize("axis", ["sample", "token", "head"])
def test_offsets_beyond_32_bits(backend, axis):
    """Small views that reach far into a 4 GiB buffer. On the CPU its untouched pages take no memory."""
    if backend == "cuda" and axis != "token" and not HAS_GPU:
        pytest.skip("the emulator is not sent whole buffers this large; tests/cuda has its own case")
    size = head_size_for(backend)
    shape, strides = (3, 3, 3, size), {"sample": 9 * size, "token": 3 * size, "head": size} | {axis: 2**30}
    storage = torch.UntypedStorage(2 * (2**31 + 3 * 32 * size), device=DEVICE)
    inputs = {}
    for index, name in enumerate("qkv"):
        view = torch.zeros(0, dtype=HALF, device=DEVICE).set_(storage, 32 * size * index, shape, (*strides.values(), 1))
        inputs[name] = view.copy_(torch.randn(shape)).requires_grad_()
    with running_on(backend, inputs["q"]):
        got = both_passes(functools.partial(joined_attention, backend=backend), inputs)
    want = both_passes(formula_for(), {name: x.detach().double().requires_grad_() for name, x in inputs.items()})
    assert all(error <= ERROR_LIMITS[HALF] for error in map(relative_error, got, want))
