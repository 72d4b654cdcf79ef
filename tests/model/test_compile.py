"""The fused model and its blocks under torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mmvto_fast as mf
from mmvto_fast.nn.blocks import DiTBlock, ResBlock
from tests.model.common import assert_same, mixed_batch, random_model, results
from tests.support.devices import first_always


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


@pytest.mark.parametrize("recompute", first_always(["cheap", "block", "none", "max"], 2))
def test_blocks_trace_whole(recompute):
    model = compiled(random_model("auto", recompute), BLOCKS, "aot_eager")
    assert_same(results(model, *mixed_batch()), results(random_model("reference"), *mixed_batch()))


@pytest.mark.large
def test_blocks_under_inductor():
    model = compiled(random_model(), BLOCKS[::2], "inductor")
    assert_same(results(model, *mixed_batch()), results(random_model("reference"), *mixed_batch()))


ONE_BLOCK_EACH = mf.UDiTConfig((8,), (1,), dit_depth=1, dit_width=16, heads=2, embedding_width=8)
OUTFITS = [(2, 1), (1, 0), (0, 0), (3, 3)]


@pytest.mark.parametrize(
    ("backend", "recompute"),
    [
        ("aot_eager", "cheap"),
        pytest.param("aot_eager", "max", marks=pytest.mark.large),
        pytest.param("inductor", "cheap", marks=pytest.mark.large),
    ],
)
def test_one_graph_of_the_whole_model_serves_every_outfit_and_skips_absent_garments(backend, recompute):
    model, reference = (random_model(name, recompute, ONE_BLOCK_EACH) for name in ("auto", "reference"))
    model.compile(fullgraph=True, backend=(counter := CompileCounterWithBackend(backend)))
    for counts in OUTFITS:
        z_t, t, conditions = mixed_batch(counts)
        want = results(reference, z_t, t, conditions)
        conditions.garments[~conditions.present] = torch.nan  # an encoder that read them would have NaN gradients
        assert_same(results(model, z_t, t, conditions), want)
    assert counter.frame_count == 1


def test_an_exported_model_loads_and_serves_every_outfit(tmp_path):
    model = random_model(config=ONE_BLOCK_EACH)
    torch.export.save(torch.export.export(model, mixed_batch(OUTFITS[0])), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    with torch.no_grad():
        for batch in map(mixed_batch, OUTFITS):
            torch.testing.assert_close(loaded(*batch), model(*batch))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_it_trains_with_bf16_for_weights_inputs_and_the_default_dtype(backend, request):
    """Which is what Lightning's `bf16-true` arranges."""
    model, (images, t, conditions) = random_model(backend), mixed_batch()
    noise = torch.randn_like(images)
    want = mf.diffusion_loss(model, images, conditions, t=t, noise=noise)
    images, t, noise, *fields = (x.bfloat16() if x.is_floating_point() else x for x in (images, t, noise, *conditions))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    got = mf.diffusion_loss(model.bfloat16(), images, mf.Conditions(*fields), t=t, noise=noise)
    got.backward()
    torch.testing.assert_close(got, want, rtol=3e-2, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
