"""The CPU convs where they cut their work up: tiles, slices, panels, blocks and threads, on each instruction set."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast import norm_conv
from mmvto_fast.bench.check import relative_error
from mmvto_fast.ops.conv import native
from mmvto_fast.ops.conv.reference import conv_formula
from mmvto_fast.ops.native import C
from tests.ops.conv_cases import (
    FORMS,
    assert_conv_right,
    assert_norm_conv_right,
    conv_inputs,
    convolution,
    norm_conv_inputs,
)

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _guarded_workspace(monkeypatch):
    """It starts as NaN, and the kernel must leave what lies round it alone."""

    def run(self, kernel, problem, device):
        margin, held = 1024, []

        def allocate(floats):
            held.append(torch.full((floats + 2 * margin,), torch.nan))
            return held[0][margin:].data_ptr()

        getattr(C, f"{kernel}_cpu")(problem, self.rounding, torch.get_num_threads(), allocate)
        assert torch.cat([held[0][:margin], held[0][-margin:]]).isnan().all()

    monkeypatch.setattr(native.Cpu, "run", run)


def both_passes(form, inputs):
    y, moments = convolution("cpu", form, **inputs)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, moments, *torch.autograd.grad(y, (inputs["x"], inputs["weight"]), grad)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(3, 5, 19, 37, 131), (1, 531, 150, 3, 7), (1, 37, 530, 5, 3)],
    ids=["many tiles", "many inputs", "many outputs"],
)
def test_every_cut(use_threads, form, dtype, sizes):
    use_threads(3)
    assert_conv_right("cpu", form, conv_inputs("cpu", form, *sizes, dtype, weight_channels_last=sizes[1] == 37))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("kernel", [3, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_norm_is_applied_to_each_tile_and_never_to_the_padding(kernel, dtype):
    assert_norm_conv_right("cpu", 3, norm_conv_inputs("cpu", kernel, 3, 141, 70, 19, 35, dtype))


@settings(max_examples=40)
@given(
    st.sampled_from(list(FORMS)),
    st.tuples(*(st.integers(1, most) for most in (3, 140, 140, 40, 70))),
    st.integers(1, 5),
)
def test_any_size_in_bf16_on_any_threads(use_threads, form, sizes, threads):
    torch.manual_seed(sum(sizes))
    use_threads(threads)
    inputs = conv_inputs("cpu", form, *sizes, torch.bfloat16, False, weight_channels_last=sum(sizes) % 2)
    y, _, *grads = both_passes(form, inputs)
    x, weight = (inputs[name].detach().float().requires_grad_() for name in ("x", "weight"))
    want = conv_formula(form, x, weight)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    for got, exact in zip((y, *grads), (want, *torch.autograd.grad(want, (x, weight), grad)), strict=True):
        torch.testing.assert_close(got.float(), exact, rtol=2**-8, atol=1e-4 * exact.abs().max().item())


@pytest.mark.parametrize("form", ["3x3", "up"])
def test_a_call_repeats_and_only_the_weight_gradient_depends_on_the_threads(use_threads, form):
    inputs, runs = conv_inputs("cpu", form, 2, 72, 136, 33, 40, torch.float32), []
    for threads in (4, 4, 1):
        use_threads(threads)
        runs.append(both_passes(form, inputs))
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    torch.testing.assert_close(runs[0][:-1], runs[2][:-1], rtol=0, atol=0)


def test_long_sums_do_not_drift():
    inputs = conv_inputs("cpu", "3x3", 1, 2, 2, 1024, 1024, torch.float32, False)
    inputs["x"].detach().uniform_()
    assert_conv_right("cpu", "3x3", inputs, grad_output=torch.rand_like)


def test_no_lane_reads_beyond_its_tensor():
    """Each operand lies among NaN, with channel counts that fill no register."""

    def among_nan(x):
        flat = x.detach().permute(0, 2, 3, 1).flatten() if x.dim() == 4 else x.detach().flatten()
        nan = flat.new_full((64,), torch.nan)
        return torch.cat([nan, flat, nan]).as_strided(x.shape, x.stride(), 64).requires_grad_()

    inputs = norm_conv_inputs("cpu", 3, 2, 6, 5, 3, 3, torch.bfloat16)
    assert_norm_conv_right("cpu", 2, {name: among_nan(x) for name, x in inputs.items()})


def test_one_compiled_graph_serves_every_size():
    def op(x, weight):
        return norm_conv(x, 2, weight, residual=x, backend="cpu")

    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in ((2, 8, 8, 5, 7), (4, 8, 8, 9, 6)):
            x, weight, *_ = conv_inputs("cpu", "3x3", *sizes, torch.float32).values()
            got, want = ([y, *torch.autograd.grad(y, (x, weight), x)] for y in (compiled(x, weight), op(x, weight)))
            torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_peak_is_a_rate():
    assert 0 < C.matmul_peak_flops(1, 1) < float("inf")


@pytest.mark.large
def test_offsets_past_2_to_the_31(monkeypatch):
    monkeypatch.undo()  # no poison: the zeros take no memory until they are written
    shape = 2**31 // (8 * 1024 * 512) + 1, 1024, 512, 8
    x = torch.zeros(shape, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    x[-1].normal_()
    weight = conv_inputs("cpu", "3x3", 1, 8, 8, 1, 1, torch.bfloat16)["weight"]
    last = x[-1:].double().requires_grad_()
    y, _ = convolution("cpu", "3x3", x.requires_grad_(), weight)
    grad_x, grad_weight = torch.autograd.grad(y, (x, weight), y.detach())
    exact = weight.detach().double().requires_grad_()
    want = conv_formula("3x3", last, exact)
    wanted = want, *torch.autograd.grad(want, (last, exact), y[-1:].detach().double())
    assert max(map(relative_error, (y[-1:], grad_x[-1:], grad_weight), wanted)) < 1e-2
