"""The fused model against the reference, with every parameter randomised."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import mmvto_fast as mf
from mmvto_fast.bench.check import judge, require_accuracy
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from tests.model.common import RESOLUTION, assert_same, mixed_batch, random_model, results
from tests.support.devices import DEVICE, backends

pytestmark = pytest.mark.usefixtures("poisoned_outputs")
every_level = pytest.mark.parametrize("recompute", RECOMPUTE_LEVELS)


def oracle(batch):
    return results(random_model("reference").double(), *batch)


@every_level
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_mixed_outfits_match_the_fp64_reference(backend, recompute):
    batch = mixed_batch()
    assert_same(results(random_model(backend, recompute), *batch), oracle(batch))


@pytest.mark.parametrize("backend", backends("triton", "cuda", "library"))
def test_named_backends_match_too(backend):
    batch = mixed_batch((0, 2))
    assert_same(results(random_model(backend), *batch), oracle(batch))


@every_level
def test_our_cpu_kernels_match_too(recompute):
    batch = mixed_batch(device="cpu")
    got, want = (random_model(name, recompute, device="cpu") for name in ("cpu", "reference"))
    assert_same(results(got, *batch), results(want.double(), *batch))


def test_a_plain_block_among_fused_ones_and_the_reverse():
    batch = mixed_batch()
    for outer, inner in (("auto", "reference"), ("reference", "auto")):
        model = random_model(outer)
        for block in (model.dit.blocks[1], model.decoder.levels[0][0]):
            block.configure(backend=inner)
        assert_same(results(model, *batch), oracle(batch))


@every_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_the_error_is_within_twice_the_references(recompute, dtype):
    batch = mixed_batch()
    got, plain = (results(random_model(name, recompute), *batch, autocast=dtype) for name in ("auto", "reference"))
    want = oracle(batch)
    assert got["output"].dtype == dtype
    # The error of a gradient with a handful of elements is luck, so each kind of parameter is judged as one.
    kinds = {name: name.rpartition(".")[2] for name in want}
    for kind in set(kinds.values()):
        joined = [
            torch.cat([run[name].flatten() for name in want if kinds[name] == kind]) for run in (got, plain, want)
        ]
        require_accuracy([judge(kind, *joined, dtype, ordinary=False)])


@pytest.mark.parametrize("recompute", ["cheap", "block"])
def test_rebuilding_changes_no_bit(recompute):
    batch = mixed_batch(device="cpu")
    want, got = (
        results(random_model("auto", level, device="cpu"), *batch, torch.bfloat16) for level in ("none", recompute)
    )
    assert_same(got, want, limit=0)


@settings(max_examples=8)
@given(counts=st.lists(st.integers(0, 3), min_size=1, max_size=3), recompute=st.sampled_from(RECOMPUTE_LEVELS))
def test_any_outfits_match_and_absent_garments_are_never_read(counts, recompute):
    z_t, t, conditions = mixed_batch(counts)
    want = results(random_model("reference"), z_t, t, conditions)
    conditions.garments[~conditions.present] = torch.nan
    assert_same(results(random_model("auto", recompute), z_t, t, conditions), want)


@every_level
def test_a_batch_with_no_garment_gives_every_parameter_a_gradient(recompute):
    grads = results(random_model("auto", recompute), *mixed_batch((0, 0)))
    assert all(grad is not None for grad in grads.values())
    assert not any(grad.any() for name, grad in grads.items() if "garment" in name or "cross" in name)


@every_level
@pytest.mark.parametrize(
    "trained", ["bias", "weight", "norm2", "conv1", "stem", "cross_kv", "mlp_out", "modulation", "head"]
)
def test_frozen_weights(recompute, trained):
    models = random_model("auto", recompute), random_model("reference")
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    assert_same(*(results(model, *mixed_batch((1, 3))) for model in models))


@every_level
def test_gradients_of_the_inputs(recompute):
    def input_grads(model):
        z_t, t, conditions = mixed_batch((1, 3))
        leaves = [tensor.requires_grad_() for tensor in (z_t, conditions.agnostic, conditions.garments)]
        return dict(
            enumerate(torch.autograd.grad(model.requires_grad_(False)(z_t, t, conditions).square().sum(), leaves))
        )

    assert_same(input_grads(random_model("auto", recompute)), input_grads(random_model("reference")))


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        if isinstance(base, nn.Linear):
            self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)
        else:
            self.down = type(base)(base.in_channels, 2, base.kernel_size, base.stride, base.padding)
            self.up = nn.Conv2d(2, base.out_channels, 1)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@every_level
@pytest.mark.parametrize(
    "suffixes", [("conv1", "stem", "cross_kv"), ("conv2", "downs.0", "ups.0", "head", "mlp_in", "film")]
)
def test_lora_wrappers_are_called(recompute, suffixes):
    model = random_model("reference")
    for name, module in list(model.named_modules()):
        if name.endswith(suffixes):
            model.set_submodule(name, LoRA(module).to(DEVICE))
    want = results(copy.deepcopy(model), *mixed_batch())
    model.configure(backend="auto", recompute=recompute)
    assert_same(results(model, *mixed_batch()), want)


@pytest.mark.parametrize(
    "suffix", ["conv1", "norm2", "decoder.norm", "levels.0.0", "levels.1.1", "blocks.0", "self_qkv"]
)
def test_hooks_see_and_change_what_they_would_in_the_reference(suffix):
    models = random_model(), random_model("reference").double()
    for model in models:
        for name, module in model.named_modules():
            if name.endswith(suffix):
                module.register_forward_hook(lambda module, inputs, output: output.sin())
    assert_same(*(results(model, *mixed_batch()) for model in models))


def test_fifty_training_steps_give_the_same_loss_curve():
    def losses(backend):
        model = random_model(backend)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, betas=(0.9, 0.99), fused=True)
        torch.manual_seed(4)
        images, conditions = random_batch((0, 1, 2, 3), RESOLUTION)
        images, conditions = torch.full_like(images, 0.5).to(DEVICE), conditions.to(DEVICE)  # easy to learn
        for _ in range(50):
            loss = mf.diffusion_loss(model, images, conditions.drop(0.1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    fused, reference = (torch.tensor(list(losses(backend))) for backend in ("auto", "reference"))
    torch.testing.assert_close(fused, reference, rtol=1e-3, atol=0)
    assert fused[-10:].mean() < 0.8 * fused[:10].mean()
