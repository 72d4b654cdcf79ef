"""What is particular to the `cpu` backend: instruction sets, threads and blocks. It also runs the shared tests."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast import _C
from mmvto_fast.ops.attention import cpu, joined_attention
from tests.ops.attention_cases import assert_attention_right, both_passes, formula_for, present_of, qkv
from tests.support.devices import DTYPES, threads

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
attend = functools.partial(joined_attention, backend="cpu")


def on_cpu(*arguments):
    return {name: x.detach().cpu().requires_grad_() for name, x in qkv(*arguments).items()}


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtype", DTYPES)
class TestEveryInstructionSet:
    @settings(max_examples=10)
    @given(
        queries=st.integers(4, 700),
        keys=st.integers(4, 450),
        heads=st.integers(1, 3),
        head_size=st.integers(7, 140),
        thread_count=st.integers(1, 5),
    )
    def test_any_shape_on_any_threads(self, dtype, queries, keys, heads, head_size, thread_count):
        torch.manual_seed(0)
        inputs = on_cpu((2, queries), (2, 2, keys), heads, head_size, dtype)
        with threads(thread_count):
            assert_attention_right("cpu", inputs, present_of([[1, 1], [0, 1]]), "zeros")

    def test_nothing_beside_a_view_is_read(self, dtype):
        inputs = on_cpu((2, 37), (2, 193), 2, 40, dtype)
        views = {}
        for name, x in inputs.items():
            surrounded = torch.full((2, x.shape[1] + 2, 2, 80), torch.nan, dtype=dtype)
            views[name] = surrounded[:, 1:-1, :, 8:48].copy_(x.detach()).requires_grad_()
        assert all(map(torch.equal, both_passes(attend, views), both_passes(attend, inputs)))

    @pytest.mark.parametrize("thread_count", [1, 3])
    def test_nothing_is_written_beside_the_workspace(self, monkeypatch, dtype, thread_count):
        partition, margin, buffers = cpu._partition, 2**16, []

        def with_margins(*arguments, **options):
            *rest, workspace = partition(*arguments, **options)
            buffers.append(torch.full((len(workspace) + 2 * margin,), 7.0))
            return *rest, buffers[-1][margin:-margin]

        monkeypatch.setattr(cpu, "_partition", with_margins)
        with threads(thread_count):
            both_passes(attend, on_cpu((1, 645), (1, 590), 1, 40, dtype))
        assert len(buffers) == 2
        assert all((x[:margin] == 7).all() and (x[-margin:] == 7).all() for x in buffers)

    @pytest.mark.parametrize("name", "qkv")
    @pytest.mark.parametrize("bad", [torch.nan, torch.inf])
    def test_a_value_that_is_not_finite_spoils_what_it_spoils_in_pytorch(self, dtype, name, bad):
        """A loss scaler looks for them in the gradients."""
        inputs = on_cpu((2, 20), (2, 201), 2, 16, dtype)
        inputs[name].detach()[1, 7, 0, 3] = bad
        for got, want in zip(both_passes(attend, inputs), both_passes(formula_for(), inputs), strict=True):
            assert torch.equal(got.isfinite().all((1, 3)), want.isfinite().all((1, 3)))


@pytest.mark.parametrize("thread_count", [2, 3, 7])
def test_threads_change_only_the_rounding_of_the_query_gradient(thread_count):
    inputs = on_cpu((5, 200), (5, 1400), 1, 32)
    used, parts, _ = _C.attention_partition_cpu((5, 200, 1400, 1, 32), 0, True, thread_count)
    assert used == thread_count
    assert parts > 1
    with threads(1):
        out, grad_q, *grads = both_passes(attend, inputs)
    with threads(thread_count):
        first, second = both_passes(attend, inputs), both_passes(attend, inputs)
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, (first[0], *first[2:]), (out, *grads)))
    torch.testing.assert_close(first[1], grad_q)


def test_the_workspace_does_not_grow_with_the_keys_or_the_batch():
    def floats(samples, keys, backward):
        return _C.attention_partition_cpu((samples, 2048, keys, 16, 128), 0, backward, 2)[2]

    assert all(floats(1, 512, backward) == floats(64, 2**20, backward) for backward in (False, True))
