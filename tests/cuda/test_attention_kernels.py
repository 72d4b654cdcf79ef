"""The CUDA attention kernels on the emulator, at lengths that take several tiles.

The cases that every backend must pass are in tests/ops, which runs `cuda` here too when there is no GPU.
"""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.attention import joined_attention, packed_garment_attention
from tests.ops.attention_cases import (
    assert_attention_right,
    both_passes,
    deterministic,
    formula_for,
    op_for,
    present_of,
    qkv,
    with_cond,
)
from tests.support.devices import HAS_GPU

pytestmark = [
    pytest.mark.xdist_group("cuda_emulator"),
    pytest.mark.usefixtures("poisoned_outputs"),
    pytest.mark.skipif(HAS_GPU, reason="tests/ops runs the kernels on the GPU"),
]
BF16, HALF = torch.bfloat16, torch.float16
every_pass = pytest.mark.parametrize("repeatable", [False, True], ids=["atomic", "deterministic"])


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def several_tiles(form, head_size, dtype):
    """Two tiles and a ragged one of queries in the key kernel, and spans that end in a ragged tile."""
    queries = 2 * 8192 // head_size + 5
    if form == "packed":
        return qkv((3, queries), (2, 150), 1, head_size, dtype), torch.tensor([[1, 1], [-1, -1], [-1, 1]])
    if form == "garments":
        return qkv((1, queries), (1, 3, 150), 1, head_size, dtype), present_of([[1, 0, 1]])
    return with_cond(qkv((1, queries), (1, 256), 1, head_size, dtype), 6), None


@every_pass
@pytest.mark.parametrize(
    ("gpu", "head_size", "dtype", "form"),
    [
        ("A100", 128, BF16, "concat"),
        ("RTX 4090", 128, HALF, "garments"),
        ("RTX 4090", 64, BF16, "packed"),
        large("A100", 128, HALF, "packed"),
        large("RTX 4090", 128, BF16, "packed"),
        large("A100", 64, HALF, "garments"),
        large("A100", 64, HALF, "concat"),
    ],
    ids=str,
)
def test_every_tiling_is_right_with_no_race_and_no_bank_conflict(attention, repeatable, gpu, head_size, dtype, form):
    attention.gpu, attention.selection_place = gpu, "gpu"
    # Atomic sums depend on the order of the blocks. Deterministic ones must not.
    attention.race("ascending", "descending" if repeatable else "ascending")
    with deterministic(repeatable):
        assert_attention_right("cuda", *several_tiles(form, head_size, dtype), "zeros")
    assert attention.kernels == ["forward", "prepare", "key_gradient", "query_gradient" if repeatable else "round"]
    assert all(launch.shared_accesses > 0 for launch in attention.launches if launch.mmas)
    assert [launch.bank_conflicts for launch in attention.launches] == [0] * 4


@pytest.mark.large
@every_pass
def test_the_models_lengths(attention, repeatable):
    with deterministic(repeatable):
        assert_attention_right("cuda", qkv((1, 2048), (1, 2054), 1, 128, BF16))


def test_the_order_of_the_blocks_shows_in_the_atomic_pass(attention):
    """So the equal bits of the deterministic pass are no accident of these inputs."""
    attention.clients = dict.fromkeys(attention.clients, "ascending")
    with attention.also_run("descending"), pytest.raises(AssertionError, match="depends on the order of the blocks"):
        both_passes(functools.partial(joined_attention, backend="cuda"), qkv((1, 8), (1, 400), 1, 128, HALF))


@pytest.mark.parametrize("examples", [6, large(150)])
def test_any_lengths(attention, examples):
    edges = st.sampled_from([16, 32, 64, 128, 256]).flatmap(lambda edge: st.integers(edge - 1, edge + 1))
    lengths = edges | st.integers(4, 280)

    @settings(max_examples=examples)
    @given(lengths, lengths, st.just(0) | lengths, st.sampled_from([64, 128]), st.booleans(), st.booleans())
    def check(queries, keys, cond_tokens, head_size, repeatable, consumer_gpu):
        torch.manual_seed(0)
        attention.gpu = "RTX 4090" if consumer_gpu else "A100"
        with deterministic(repeatable):
            assert_attention_right("cuda", with_cond(qkv((1, queries), (1, keys), 1, head_size, HALF), cond_tokens))

    check()


@pytest.mark.usefixtures("attention")
@pytest.mark.parametrize("rise", [5.4, 5.7, 12, -12])
def test_logits_that_climb_from_tile_to_tile(rise):
    """The shift moves when a logit passes it by 8 in base 2, which is 5.55. e^12 is past fp16's range."""
    inputs = qkv((1, 8), (1, 4 * 64), 1, 128, HALF)
    q, k = inputs["q"].detach(), inputs["k"].detach()
    q.mul_(0.05)[..., 0] = torch.tensor([8.0, 8, 8, 8, 4, 0, -4, -8]).view(1, 8, 1)
    k[..., 0] = (torch.arange(4 * 64) // 64 - 3).view(1, -1, 1) * rise * 128**0.5 / 8
    assert_attention_right("cuda", inputs, ordinary=False)


@every_pass
def test_keys_past_the_end_never_reach_grad_q(attention, repeatable):
    """They are 0, so beside logits of -120 their weights would be infinite."""
    inputs = qkv((1, 8), (1, 21), 1, 128, BF16)
    inputs["q"].detach()[..., 0], inputs["k"].detach()[..., 0] = 16, -85
    with deterministic(repeatable):
        assert_attention_right("cuda", inputs, ordinary=False)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_readers_are_found_all_through_a_long_selection_on_the_gpu(attention, dtype):
    attention.selection_place = "gpu"
    slots = torch.full((3, 90), -1, dtype=dtype)
    slots[0, 31:33], slots[1, 6], slots[2, -1] = 0, 1, 0
    assert_attention_right("cuda", qkv((3, 8), (2, 8), 1, 64, HALF), slots)


@pytest.mark.parametrize("absent", ["masked", "zeros"])
@pytest.mark.parametrize("slot", [-2, 2, 2**32])
def test_a_slot_outside_the_pool_on_the_gpu_spoils_its_sample_alone(attention, slot, absent):
    attention.selection_place = "gpu"
    slots = torch.tensor([[0, slot], [1, -1]])
    out = packed_garment_attention(**qkv((2, 8), (2, 8), 1, 64, HALF), slots=slots, absent=absent, backend="cuda")
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@every_pass
@pytest.mark.parametrize("axis", ["sample", "head"])
def test_offsets_past_2_to_the_32(attention, repeatable, axis):
    """The server gets only the end of a huge tensor, so all before that is 0 here."""
    shape, strides = (2, 9, 2, 64), {"sample": 2048, "token": 128, "head": 64} | {axis: 2**32}
    inputs = {}
    for name in "qkv":
        view = torch.zeros(0, dtype=HALF).set_(
            torch.UntypedStorage(2 * (2**32 + 4096)), 0, shape, (*strides.values(), 1)
        )
        view.normal_().select(0 if axis == "sample" else 2, 0).zero_()
        inputs[name] = view.requires_grad_()
    with deterministic(repeatable):
        got = both_passes(functools.partial(op_for(inputs), backend="cuda"), inputs)
    want = both_passes(formula_for(), {name: x.detach().double().requires_grad_() for name, x in inputs.items()})
    assert all(error <= ERROR_LIMITS[HALF] for error in map(relative_error, got, want))
