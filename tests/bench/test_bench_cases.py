"""The cases hand each contender what they claim to, and their checks tell right from wrong."""

import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mmvto_fast.bench import case as harness
from mmvto_fast.bench import timing
from mmvto_fast.bench.case import Trial, UnavailableError, WrongResultError
from mmvto_fast.bench.cases import (
    ConcatCase,
    ConvCase,
    GarmentCase,
    NormCase,
    NormConvCase,
    attention,
    attention_peers,
    norm,
)
from mmvto_fast.bench.check import BOTH, PASSES
from mmvto_fast.bench.counting import count_flops
from mmvto_fast.ops import attention as attention_ops
from mmvto_fast.ops.tensors import FLOAT_DTYPES

CPU = torch.device("cpu")
dtypes, passes, sizes = st.sampled_from(FLOAT_DTYPES), st.sampled_from(PASSES), st.integers


@given(st.lists(sizes(2, 5), min_size=1, max_size=3), sizes(1, 4), dtypes, passes, st.tuples(*[st.booleans()] * 3))
def test_any_norm_case_passes_its_check_in_its_layout(spatial, groups, dtype, passes, switches):
    channels_last, film, silu = switches
    case = NormCase((2, 2 * groups, *spatial), dtype, channels_last, groups, film, silu)
    x = case.inputs(CPU)["x"]
    assert (x.shape, x.dtype, x.stride(1) == 1) == (case.shape, dtype, channels_last)
    for contender in ("ours", "eager"):
        assert case.trials(contender, passes, CPU)
        assert len(next(case.start(contender, passes, CPU)).results) == (1 if passes == "forward" else 4 + 2 * film)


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
        k = case.inputs(CPU)["k"]
        assert (k.movedim(-2, 1) if heads_first else k).is_contiguous()
        for contender in ("ours", case.contenders(CPU)[-1], "sdpa flash"):
            assert case.trials(contender, passes, CPU)[0].facts["case"] == str(case)


def test_flops_count_present_keys_only():
    case = GarmentCase((3, 5, 2, 8), keys=7, outfits=("110", "001"))
    for contender in ("ours", "eager"):
        assert case.trials(contender, "backward", CPU)[0].facts["flops"] == 10 * 8 * 2 * 5 * 7 * (2 + 1 + 2)


def test_the_oracle_may_take_a_few_queries_at_a_time(monkeypatch):
    monkeypatch.setattr(attention, "_ORACLE_SCORES", 100)
    assert ConcatCase((1, 23, 1, 8), torch.float32).trials("ours", BOTH, CPU)[0].facts["error"] < 1e-6


def test_a_wrong_gradient_of_the_values_is_caught(monkeypatch):
    right = attention_ops.garment_cross_attention
    monkeypatch.setattr(
        attention_ops, "garment_cross_attention", lambda q, k, v, *a, **o: right(q, k, 2 * v - v.detach(), *a, **o)
    )
    with pytest.raises(WrongResultError, match="grad of v"):
        GarmentCase((1, 8, 1, 8)).trials("ours", BOTH, CPU)


def test_scores_that_cannot_fit_rule_out_only_those_who_hold_them(monkeypatch):
    monkeypatch.setattr(harness, "free_bytes", lambda device: 2**30)
    case = GarmentCase((1, 2**15, 1, 64))
    case.require_room("ours", CPU)
    with pytest.raises(UnavailableError, match=r"1\.0 GiB free"):
        case.trials("eager", "forward", CPU)


def test_the_interpreter_is_never_timed():
    with pytest.raises(UnavailableError, match="needs a GPU"):
        NormCase((1, 32, 4)).trials("ours, triton", "forward", CPU)


def test_the_varlen_peer_on_a_stand_in(monkeypatch):
    def varlen_attn(q, k, v, query_offsets, key_offsets, most_queries, most_keys):
        assert (most_queries, most_keys) == (5, 14)
        parts = [
            x.tensor_split(at[1:-1].tolist()) for x, at in ((q, query_offsets), (k, key_offsets), (v, key_offsets))
        ]
        samples = [[x.transpose(0, 1) for x in sample] for sample in zip(*parts, strict=True)]
        return torch.cat([F.scaled_dot_product_attention(*sample).transpose(0, 1) for sample in samples])

    monkeypatch.setattr(attention_peers, "optional_module", lambda name: types.SimpleNamespace(varlen_attn=varlen_attn))
    case = GarmentCase((3, 5, 2, 8), torch.float32, keys=7, outfits=("101", "010"))
    assert case.trials("varlen", BOTH, CPU)[0].facts["error"] < 1e-5


@pytest.mark.parametrize("contender", ["apex, no FiLM", "Liger"])
def test_the_norm_libraries_on_stand_ins(monkeypatch, contender):
    def apex(groups, channels, act):
        module = torch.nn.GroupNorm(groups, channels)
        module.register_forward_hook(lambda module, inputs, y: getattr(F, act)(y))
        return module

    library = types.SimpleNamespace(
        GroupNorm=apex, LigerGroupNorm=lambda c, g, eps, bias: torch.nn.GroupNorm(g, c, eps)
    )
    monkeypatch.setattr(norm, "optional_module", lambda name: library)
    assert NormCase((2, 64, 3, 5), torch.float32).trials(contender, BOTH, CPU)[0].facts["error"] < 1e-5


@pytest.mark.parametrize("passes", ConvCase.passes)
@pytest.mark.parametrize("form", ["3x3", "1x1", "down", "up", "linear"])
def test_a_conv_pass_does_the_flops_that_its_row_claims(form, passes):
    case = ConvCase((2, 6, 8) if form == "linear" else (2, 8, 6, 4), torch.float32, form)
    for contender in ("ours, library", "eager"):
        [trial] = case.trials(contender, passes, CPU)
        assert count_flops(trial.call) == trial.facts["flops"]


def test_a_peer_of_norm_conv_gets_both_memory_formats():
    case = NormConvCase((2, 8, 6, 4), torch.float32, groups=2, out_channels=5)
    assert [t.facts["memory_format"] for t in case.trials("eager", BOTH, CPU)] == ["contiguous", "channels-last"]
    [ours] = case.trials("ours", BOTH, CPU)
    assert count_flops(ours.call) == ours.facts["flops"] == 3 * 2 * (2 * 6 * 4) * 8 * 5 * 9


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(contender, times)` is a trial whose calls take those times. `scripted.order` lists who was called."""
    monkeypatch.setattr(timing, "seconds_per_call", lambda call, *_: call())

    def trial(contender, times, case="a, 2 garments", **facts):
        times = iter(times)
        names = {"op": "step", "case": case, "passes": BOTH, "contender": contender}
        return Trial(lambda: trial.order.append(contender) or next(times), {}, names | facts)

    trial.order = []
    return trial


def test_a_row_is_the_median_of_interleaved_rounds_and_each_samples_share(scripted):
    trials = [scripted("ours", [9.0, 4.0, 1.0, 2.0], samples=4), scripted("eager", [3.0] * 4)]  # the first is a warm-up
    ours, _ = timing.timed_rows(trials, CPU)
    assert (ours["seconds"], ours["spread"], ours["rounds"]) == (0.5, 1.5, 3)
    assert scripted.order == ["ours", "eager"] * 4


def test_a_peer_gets_its_best_setting_and_a_hopeless_one_is_dropped(scripted):
    settings = {"slow": [5.0] * 2, "close": [3.1] * 4, "best": [3.3, 3.0, 3.0, 3.0]}
    [row] = timing.timed_rows([scripted("eager", times, setting=name) for name, times in settings.items()], CPU)
    assert (row["setting"], row["seconds"]) == ("best", 3.0)


def test_the_same_work_in_two_cases_is_timed_once(scripted):
    two = scripted("eager", [2.0] * 4, flops=2e12)
    three = two._replace(facts=two.facts | {"case": "a, 3 garments", "flops": 3e12})
    rows = timing.timed_rows([two, three], CPU)
    assert [(row["case"], row["tflop_per_s"]) for row in rows] == [("a, 2 garments", 1), ("a, 3 garments", 1.5)]
