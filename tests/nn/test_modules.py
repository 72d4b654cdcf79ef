"""The modules of `mmvto_fast.nn`, each against plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmvto_fast.model.synthetic import randomize
from mmvto_fast.nn import (
    DiTBlock,
    FiLMGroupNorm,
    GarmentCrossAttention,
    KVConcatAttention,
    NormConv,
    ResBlock,
    dit_context,
)
from tests.model.common import assert_same
from tests.nn.twins import randn, results
from tests.support.devices import DEVICE

PRESENT = torch.tensor([[True, False, True], [False, False, False], [True, True, True]])
every_path = pytest.mark.parametrize("backend", ["auto", "reference"])


def random(module):
    randomize(module.to(DEVICE))
    return module


def assert_computes(module, formula, *inputs):
    """`formula(module, *inputs)` in fp64 is the oracle."""
    oracle = copy.deepcopy(module).double()
    oracle.forward = lambda *inputs: formula(oracle, *inputs)
    assert_same(results(module, *inputs), results(oracle, *inputs))


def dense_attention(q, k, v, mask=None):
    q, k, v = (x.unflatten(2, (2, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


@every_path
def test_the_norm_loads_a_group_norm_and_adds_film_and_silu(backend):
    def formula(norm, x, scale, shift):
        return F.silu(nn.GroupNorm.forward(norm, x) * (1 + scale[..., None, None]) + shift[..., None, None])

    theirs, x = random(nn.GroupNorm(4, 16, 1e-3)), randn(2, 16, 5, 3)
    for activation in (None, "silu"):
        norm = FiLMGroupNorm(4, 16, 1e-3, device=DEVICE, activation=activation, backend=backend)
        norm.load_state_dict(theirs.state_dict())
        torch.testing.assert_close(norm(x), F.silu(theirs(x)) if activation else theirs(x))
    assert_computes(norm, formula, x, randn(2, 16), randn(2, 16))
    shifted = F.silu(theirs(x + theirs.bias[:, None, None]))
    torch.testing.assert_close(norm(x, pre_bias=theirs.bias), shifted)
    torch.testing.assert_close(norm.double()(x.double(), pre_bias=theirs.bias).float(), shifted)


@every_path
@pytest.mark.parametrize("kernel", [1, 3])
def test_norm_conv(backend, kernel):
    def formula(module, x, scale, shift, residual):
        return module.conv(F.silu(module.norm(x) * (1 + scale[..., None, None]) + shift[..., None, None])) + residual

    module = random(NormConv(4, 16, 12, kernel, backend=backend))
    assert [type(child) for child in module.children()] == [nn.GroupNorm, nn.Conv2d]
    module.forward = lambda *inputs: NormConv.forward(module, *inputs[:3], residual=inputs[3])
    assert_computes(module, formula, randn(2, 16, 5, 3), randn(2, 16), randn(2, 16), randn(2, 12, 5, 3))


@every_path
@pytest.mark.parametrize("absent", ["masked", "zeros"])
@pytest.mark.parametrize("path", ["packed", "traced", "all present"])
def test_garment_cross_attention(backend, absent, path):
    present = torch.ones_like(PRESENT) if path == "all present" else PRESENT

    def formula(module, x, garments, _):
        worn = present.to(DEVICE).repeat_interleave(4, 1)
        k, v = module.kv(garments.flatten(1, 2).where(worn[..., None], 0)).chunk(2, 2)
        mask = (worn | ~worn.any(1, keepdim=True))[:, None, None] if absent == "masked" else None
        return module.out(dense_attention(module.q(x), k, v, mask))

    module, garments = random(GarmentCrossAttention(32, 2, 12, absent=absent, backend=backend)), randn(3, 3, 4, 12)
    garments[~present] = torch.nan
    inputs = randn(3, 5, 32), garments, None if path == "all present" else present
    assert_computes(module, formula, *inputs)
    if path == "traced":
        torch.compiler.reset()
        traced = copy.deepcopy(module)
        traced.compile(fullgraph=True, backend="eager")
        assert_same(results(traced, *inputs), results(module, *inputs))


def test_absent_garments_are_not_projected():
    module, projected = GarmentCrossAttention(32, 2).to(DEVICE), []
    module.kv.register_forward_pre_hook(lambda _, args: projected.append(len(args[0])))
    module(randn(3, 5, 32), randn(3, 3, 4, 32), PRESENT)
    assert not module(randn(3, 5, 32), randn(3, 3, 4, 32), torch.zeros_like(PRESENT)).any()
    assert projected == [5, 0]


@every_path
@pytest.mark.parametrize("tokens", [3, 0])
def test_kv_concat_attention(backend, tokens):
    def formula(module, x, conditions):
        (q, k, v), (k_cond, v_cond) = module.qkv(x).chunk(3, 2), module.condition_kv(conditions).chunk(2, 2)
        return module.out(dense_attention(q, torch.cat([k, k_cond], 1), torch.cat([v, v_cond], 1)))

    module = random(KVConcatAttention(32, 2, 12, backend=backend))
    assert_computes(module, formula, randn(2, 5, 32), randn(2, tokens, 12))


@pytest.mark.parametrize("memory_format", ["contiguous", "channels_last"])
def test_the_res_block_on_its_own(memory_format):
    # In fp64 the block takes its plain path by itself.
    assert_computes(
        random(ResBlock(16, 12)), ResBlock.forward, randn(2, 16, 6, 5, memory_format=memory_format), randn(2, 12)
    )


def test_one_context_serves_the_dit_block_on_both_paths():
    block, garments = random(DiTBlock(32, 2, 12, 8)), randn(3, 3, 4, 8)
    garments[~PRESENT] = torch.nan
    block.forward = lambda x, *parts: DiTBlock.forward(block, x, dit_context(*parts))
    inputs = randn(3, 5, 32), randn(3, 12), randn(3, 2, 12), randn(3, 5, 8), garments, PRESENT
    fused = results(block, *inputs)
    block.configure(backend="reference")
    assert_same(fused, results(block, *inputs))
    torch.testing.assert_close(block(*inputs[:4], garments.nan_to_num(0)), fused["output"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FiLMGroupNorm(2, 8, activation="relu"), "activation must be 'silu' or None"),
        (lambda: FiLMGroupNorm(2, 8, backend="fast"), "backend must be one of"),
        (lambda: NormConv(2, 8, 8, 5), "kernel_size must be 1 or 3"),
        (lambda: ResBlock(2), "channels must be a multiple of 4"),
        (lambda: KVConcatAttention(32, 5), "heads must be .* divides the width of 32, got 5"),
        (lambda: KVConcatAttention(8, 1)(torch.zeros(2, 3, 8), torch.zeros(1, 3, 8)), "conditions must have shape"),
        (lambda: GarmentCrossAttention(32, 2, absent="skip"), "absent must be"),
        (lambda: GarmentCrossAttention(8, 1)(torch.zeros(2, 3, 8), torch.zeros(2, 3, 8)), "garments must have shape"),
        (lambda: dit_context(*(torch.zeros([2] * rank) for rank in (2, 3, 3, 4)), PRESENT), "present must have shape"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
