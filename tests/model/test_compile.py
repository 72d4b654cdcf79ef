"""The fused blocks under torch.compile, each as one graph."""

import pytest
import torch

from mmvto_fast.nn.blocks import DiTBlock, ResBlock
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from tests.model.common import assert_same, mixed_batch, random_model, results


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64):
        yield


def compiled(model, names, backend):
    for name in names:
        block = model.get_submodule(name)
        assert isinstance(block, ResBlock | DiTBlock)
        block.compile(fullgraph=True, backend=backend)
    return model


BLOCKS = ("image_encoder.levels.0.1", "garment_encoder.levels.1.0", "dit.blocks.1")


@pytest.mark.parametrize("recompute", RECOMPUTE_LEVELS)
def test_blocks_trace_whole(recompute):
    model = compiled(random_model("auto", recompute), BLOCKS, "aot_eager")
    assert_same(results(model, *mixed_batch()), results(random_model("reference"), *mixed_batch()))


def test_blocks_under_inductor():
    model = compiled(random_model(), BLOCKS[::2], "inductor")
    assert_same(results(model, *mixed_batch()), results(random_model("reference"), *mixed_batch()))


def test_the_whole_model_traces_on_encoded_conditions():
    model, (z_t, t, conditions) = random_model(), mixed_batch()
    want = results(model, z_t, t, model.encode(conditions))
    features = model.encode(conditions)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same(results(model, z_t, t, features), want)
