"""`quantize` in the UDiT, in sampling and in an accelerated model."""

import pytest
import torch
from torch import nn

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from mmvto_fast.tryon import Sampling, TryOnPipeline
from tests.model.common import RESOLUTION, mixed_batch, random_model, results
from tests.nn import twins

WIDE = mf.UDiTConfig((16, 64), (1, 1), dit_depth=1, dit_width=64, heads=2, embedding_width=16)  # enough for INT8


def assert_same_output_and_near_gradients(got, want):
    assert torch.equal(got.pop("output"), want.pop("output"))
    got, want = (torch.cat([grad.flatten() for grad in grads.values()]) for grads in (got, want))
    assert 0 < relative_error(got, want) < 0.02


@pytest.mark.parametrize("recompute", RECOMPUTE_LEVELS)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_at_every_level_the_prediction_stays_and_the_gradients_move_a_little(recompute, autocast):
    model = random_model("auto", recompute)
    want = results(model, *mixed_batch(), autocast)
    model.configure(quantize="saved")
    assert_same_output_and_near_gradients(results(model, *mixed_batch(), autocast), want)


def test_nothing_is_rounded_where_no_backward_pass_follows():
    model = random_model()
    model.configure(quantize="saved")
    assert twins.ops_run(model, *mixed_batch())["to_eight_bits"] > 0
    assert twins.ops_run(torch.no_grad()(model), *mixed_batch())["to_eight_bits"] == 0
    assert twins.ops_run(model.requires_grad_(False), *mixed_batch())["to_eight_bits"] == 0


@pytest.mark.large
def test_it_compiles_as_one_graph_for_every_outfit():
    torch.compiler.reset()
    config = mf.UDiTConfig((8,), (1,), dit_depth=1, dit_width=16, heads=2, embedding_width=8)
    model, exact = (random_model(config=config) for _ in range(2))
    model.configure(quantize="saved")
    for each in (model, exact):
        each.compile(fullgraph=True, backend="aot_eager")
    for counts in ((2, 1), (0, 0)):
        assert_same_output_and_near_gradients(*(results(each, *mixed_batch(counts)) for each in (model, exact)))


@pytest.mark.parametrize("memory_format", twins.FORMATS)
def test_accelerate_sets_it_and_takes_it_back(memory_format):
    _, model = twins.twins(nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1)))
    x = twins.randn(2, 8, 16, 16, memory_format=memory_format)
    want, exact_bytes = twins.results(model, x), twins.saved_bytes(model, x)
    mf.accelerate(mf.accelerate(model, quantize="saved"))
    assert twins.saved_bytes(model, x) < 0.3 * exact_bytes
    assert_same_output_and_near_gradients(twins.results(model, x), want)
    assert twins.saved_bytes(mf.accelerate(model, quantize="none"), x) == exact_bytes


def assert_near(got, want):
    assert 1e-3 < relative_error(got.pop("output"), want.pop("output")) < 0.03
    got, want = (torch.cat([grad.flatten() for grad in grads.values()]) for grads in (got, want))
    assert relative_error(got, want) < 0.08


@pytest.mark.parametrize("recompute", RECOMPUTE_LEVELS)
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_in_int8_every_level_is_near_the_exact_pass_and_repeats(recompute, autocast):
    model = random_model("auto", recompute, WIDE)
    want = results(model, *mixed_batch(), autocast)
    model.configure(quantize="all")
    got, again = (results(model, *mixed_batch(), autocast) for _ in range(2))
    assert torch.equal(got["output"], again["output"])
    assert got["output"].is_cuda or all(map(torch.equal, got.values(), again.values()))
    assert_near(got, want)


def test_the_blocks_multiply_in_int8_in_all_three_passes_and_the_rest_do_not():
    model = random_model(config=WIDE)
    model.configure(quantize="all")
    ops = twins.ops_run(results, model, *mixed_batch())
    layers = 2 * 2 * 4 + 7 + 2  # two convs in each ResBlock; a DiT block's linear layers; into the DiT and out
    assert ops["int8_input_gradient"] == ops["int8_weight_gradient"] == layers
    assert ops["int8_forward"] == layers + 1  # the garments' K and V are projected again


def test_int8_compiles_as_one_graph_for_every_outfit():
    torch.compiler.reset()
    config = mf.UDiTConfig((16,), (1,), dit_depth=1, dit_width=64, heads=2, embedding_width=8)
    model, plain = (random_model(config=config) for _ in range(2))
    for each in (model, plain):
        each.configure(quantize="all")
    model.compile(fullgraph=True, backend="aot_eager")
    for counts in ((2, 1), (0, 0)):
        got, want = (results(each, *mixed_batch(counts)) for each in (model, plain))
        assert all(relative_error(got[name], want[name]) < 1e-3 for name in want)


def test_sampling_rounds_each_weight_once_and_a_picture_does_not_depend_on_its_batch(monkeypatch):
    model, conditions = random_model(config=WIDE), mixed_batch((1, 2, 3))[2]

    def pictures(pipeline, count=3):
        return pipeline(type(conditions)(*(field[:count] for field in conditions)), sampling=Sampling("ddim", 2))

    exact = pictures(TryOnPipeline(model, RESOLUTION, precision="fp32"))
    model.configure(quantize="all")
    state = torch.get_rng_state()
    pipeline, other = (TryOnPipeline(model, RESOLUTION, precision="fp32") for _ in range(2))
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr("mmvto_fast.ops.conv.int8._rounded", pytest.fail)
    got = pictures(pipeline)
    assert 1e-3 < relative_error(got, exact) < 0.1
    assert relative_error(pictures(other, 1), got[:1]) < 0.3 * relative_error(got, exact)


@pytest.mark.parametrize("memory_format", twins.FORMATS)
def test_an_accelerated_block_multiplies_in_int8_but_for_its_shortcut(memory_format):
    resnet = pytest.importorskip("diffusers.models.resnet")
    plain, fused = twins.twins(resnet.ResnetBlock2D(in_channels=32, out_channels=48, temb_channels=8, groups=8))
    inputs = twins.randn(2, 32, 9, 7, memory_format=memory_format), twins.randn(2, 8)
    assert twins.ops_run(mf.accelerate(fused, quantize="all"), *inputs)["int8_forward"] == 2
    got, want = (twins.results(model, *inputs) for model in (fused, plain))
    twins.assert_same_kind(got["output"], want["output"])
    assert_near(got, want)
