"""The cases hand each contender what they claim to, and their checks tell right from wrong."""

import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast.bench import attention, recording, trials
from mmvto_fast.bench.attention_cases import ConcatCase, GarmentCase
from mmvto_fast.bench.norm import NormCase, _inputs_and_truth
from mmvto_fast.ops import attention as attention_ops
from mmvto_fast.ops.tensors import FLOAT_DTYPES

CPU = torch.device("cpu")
dtypes, passes, sizes = st.sampled_from(FLOAT_DTYPES), st.sampled_from(trials.PASSES), st.integers


@given(st.lists(sizes(2, 5), min_size=1, max_size=3), sizes(1, 4), dtypes, passes, st.tuples(*[st.booleans()] * 3))
def test_any_norm_case_passes_its_check_in_its_layout(spatial, groups, dtype, passes, switches):
    channels_last, film, silu = switches
    case = NormCase((2, 2 * groups, *spatial), dtype, channels_last, groups, film, silu)
    x = _inputs_and_truth(case, CPU)[0][0]
    assert (x.shape, x.dtype, x.stride(1) == 1) == (case.shape, dtype, channels_last)
    for contender in ("ours", "eager"):
        assert len(case.trial(contender, passes, CPU).call()) == (1 if passes == "forward" else 4 + 2 * film)


@given(
    sizes(1, 9),
    sizes(2, 9),
    dtypes,
    st.booleans(),
    passes,
    st.lists(st.text("01", min_size=2, max_size=2), min_size=1, max_size=2),
)
def test_any_attention_case_passes_its_check_in_its_layout(queries, keys, dtype, heads_first, passes, outfits):
    shared = (2, queries, 2, 8), dtype, heads_first, keys
    for case in (GarmentCase(*shared, tuple(outfits)), ConcatCase(*shared, cond_tokens=keys % 3)):
        k = case.operands(CPU)[1]
        assert (k.movedim(-2, 1) if heads_first else k).is_contiguous()
        for contender in ("ours", case.other_contenders(CPU)[0], "sdpa flash"):
            assert case.trial(contender, passes, CPU).call()[0].shape == case.shape


def test_flops_count_present_keys_only():
    case = GarmentCase((3, 5, 2, 8), keys=7, outfits=("110", "001"))
    for contender in ("ours", "eager"):
        assert case.trial(contender, "backward", CPU).facts["flops"] == 10 * 8 * 2 * 5 * 7 * (2 + 1 + 2)


def test_the_oracle_may_take_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "_ORACLE_SCORES", 100)
    assert ConcatCase((1, 23, 1, 8), torch.float32).trial("ours", trials.BOTH, CPU).facts["error"] < 1e-6


def test_a_wrong_gradient_of_the_values_is_caught(monkeypatch):
    right = attention_ops.garment_cross_attention
    monkeypatch.setattr(
        attention_ops, "garment_cross_attention", lambda q, k, v, **o: right(q, k, 2 * v - v.detach(), **o)
    )
    with pytest.raises(trials.WrongResultError, match="result 3 of ours"):
        GarmentCase((1, 8, 1, 8)).trial("ours", trials.BOTH, CPU)


def test_scores_that_cannot_fit_rule_out_only_those_who_hold_them(monkeypatch):
    monkeypatch.setattr(trials, "free_bytes", lambda device: 2**30)
    case = GarmentCase((1, 2**15, 1, 64))
    case.require_room("ours", CPU)
    with pytest.raises(trials.UnavailableError, match=r"1\.0 GiB free"):
        case.trial("eager", "forward", CPU)


def test_the_interpreter_is_never_timed():
    with pytest.raises(trials.UnavailableError, match="needs a GPU"):
        NormCase((1, 32, 4)).trial("ours, triton", "forward", CPU)


def test_the_varlen_peer_on_a_stand_in(monkeypatch):
    def varlen_attn(q, k, v, query_offsets, key_offsets, most_queries, most_keys):
        assert (most_queries, most_keys) == (5, 14)
        parts = [
            x.tensor_split(at[1:-1].tolist()) for x, at in ((q, query_offsets), (k, key_offsets), (v, key_offsets))
        ]
        samples = [[x.transpose(0, 1) for x in sample] for sample in zip(*parts, strict=True)]
        return torch.cat([F.scaled_dot_product_attention(*sample).transpose(0, 1) for sample in samples])

    monkeypatch.setattr(trials, "optional_module", lambda name: types.SimpleNamespace(varlen_attn=varlen_attn))
    case = GarmentCase((3, 5, 2, 8), torch.float32, keys=7, outfits=("101", "010"))
    assert case.trial("varlen", trials.BOTH, CPU).facts["error"] < 1e-5


@pytest.mark.parametrize("contender", ["apex, no FiLM", "Liger"])
def test_the_norm_libraries_on_stand_ins(monkeypatch, contender):
    def apex(groups, channels, act):
        module = torch.nn.GroupNorm(groups, channels)
        module.register_forward_hook(lambda module, inputs, y: getattr(F, act)(y))
        return module

    library = types.SimpleNamespace(
        GroupNorm=apex, LigerGroupNorm=lambda c, g, eps, bias: torch.nn.GroupNorm(g, c, eps)
    )
    monkeypatch.setattr(trials, "optional_module", lambda name: library)
    assert NormCase((2, 64, 3, 5), torch.float32).trial(contender, trials.BOTH, CPU).facts["error"] < 1e-5


def test_a_row_is_the_median_round_and_each_samples_share(monkeypatch):
    times = iter([1.0, 4.0, 1.0, 2.0])  # the first sizes the rounds
    monkeypatch.setattr(recording, "seconds_per_call", lambda *_: next(times))
    row = recording.timed_row(lambda: None, CPU, samples=4)
    assert (row["seconds"], row["spread"], row["rounds"]) == (0.5, 1.5, 3)
