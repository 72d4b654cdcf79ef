"""`quantize="saved"` in the UDiT and in an accelerated model."""

import pytest
import torch
from torch import nn

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from tests.model.common import mixed_batch, random_model, results
from tests.nn import twins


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
