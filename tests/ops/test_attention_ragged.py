"""Garments of unequal lengths, key masks, grouped heads, shared keys and the log-sum-exp; the diffusers processor."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.model.synthetic import randomize
from tests.support.accuracy import assert_right
from tests.support.devices import DEVICE, backends, device_for

BACKENDS = backends("reference", "cpu", "sdpa", "triton", "cuda")


def leaf(backend, *shape):
    return (
        torch.randn(shape)
        .to(device_for(backend), torch.bfloat16 if backend == "cuda" else torch.float32)
        .requires_grad_()
    )


def formula(q, ks, vs, masks, present=None, zeros=False):
    """With every key repeated for each head and sample. A sample must have a key."""
    masks = [
        torch.ones(1, k.shape[1], dtype=torch.bool) if mask is None else mask for k, mask in zip(ks, masks, strict=True)
    ]
    worn = torch.ones(len(q), len(ks), dtype=torch.bool) if present is None else present
    mask = torch.cat([mask & (worn[:, g, None] | zeros) for g, mask in enumerate(masks)], 1).to(q.device)
    k, v = (
        torch.cat([x * worn[:, g, None, None, None].to(x) for g, x in enumerate(xs)], 1).repeat_interleave(
            q.shape[2] // ks[0].shape[2], 2
        )
        for xs in (ks, vs)
    )
    logits = (torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5).masked_fill(~mask[:, None, None], -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v), logits.logsumexp(3).to(
        torch.promote_types(q.dtype, torch.float32)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=6)
@given(
    garments=st.lists(
        st.tuples(st.integers(2, 40), st.booleans(), st.sampled_from([None, "run", "holes"])), min_size=1, max_size=3
    ),
    key_heads=st.sampled_from([1, 2, 4]),
    absent=st.sampled_from([None, "masked", "zeros"]),
)
def test_any_mix_of_them_gives_the_formula_s_result_lse_and_gradients(backend, garments, key_heads, absent):
    torch.manual_seed(0)
    inputs, masks, size = (
        {"q": leaf(backend, 3, 9, 4, 64 if backend == "cuda" else 16)},
        [],
        64 if backend == "cuda" else 16,
    )
    for g, (length, is_shared, kind) in enumerate(garments):
        inputs |= {f"{name}{g}": leaf(backend, 1 if is_shared else 3, length, key_heads, size) for name in "kv"}
        masks.append(
            {None: None, "run": torch.arange(length)[None] < length // 2 + 1, "holes": torch.rand(3, length) < 0.6}[
                kind
            ]
        )
    if masks[0] is not None:
        masks[0][:, :2] = True
    present = None if absent is None else (torch.rand(3, len(garments)) < 0.5).index_fill(1, torch.tensor(0), True)

    def call(function, q, **keys):
        return function(q, *([keys[f"{name}{g}"] for g in range(len(garments))] for name in "kv"))

    options = {
        "present": present,
        "key_mask": masks,
        "absent": absent or "masked",
        "return_lse": True,
        "backend": backend,
    }
    ours = functools.partial(mf.garment_cross_attention, **options)
    plain = functools.partial(formula, masks=masks, present=present, zeros=absent == "zeros")
    assert_right(functools.partial(call, ours), functools.partial(call, plain), inputs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stacked_form_and_kv_concat_take_grouped_and_shared_keys(backend):
    size = 64 if backend == "cuda" else 16
    shapes = {"q": (2, 9, 4), "k": (1, 2, 7, 2), "v": (1, 2, 7, 2)}
    inputs, mask = {name: leaf(backend, *shape, size) for name, shape in shapes.items()}, torch.rand(2, 2, 7) < 0.7

    def plain(q, k, v, masks=(None, None)):
        return formula(q, k.unbind(1), v.unbind(1), masks)[0]

    def joined(q, k, v):
        return mf.kv_concat_attention(
            q, *(x[:, 0].expand(2, -1, -1, -1) for x in (k, v)), k[:, 1], v[:, 1], backend=backend
        )

    ours = functools.partial(mf.garment_cross_attention, backend=backend)
    assert_right(ours, plain, inputs)
    assert_right(joined, plain, inputs)
    assert_right(functools.partial(ours, key_mask=mask), functools.partial(plain, masks=mask.unbind(1)), inputs)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_masked_keys_are_never_read_and_a_sample_with_none_gives_zero(backend):
    q, k, v = (leaf(backend, 2, 6, 2, 16) for _ in range(3))
    mask = torch.tensor([[True, False] * 3, [False] * 6])
    k.detach()[~mask] = v.detach()[~mask] = torch.nan
    out, lse = mf.garment_cross_attention(q, [k], [v], key_mask=[mask], return_lse=True, backend=backend)
    (out.sum() + lse[0].sum()).backward()
    assert (lse[1] == -torch.inf).all()
    assert all(x.isfinite().all() for x in (out, q.grad, k.grad, v.grad))
    assert not any(x.any() for x in (out[1], k.grad[~mask], v.grad[~mask]))


def test_masked_keys_cost_nothing_and_no_packed_copy_is_saved():
    q, k, v = (leaf("auto", 2, 10, 2, 16) for _ in range(3))
    mask, saved = (torch.arange(10) % 5 < 3).expand(2, 10), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda _: None):
        out = mf.garment_cross_attention(q, [k, k], [v, v], key_mask=[mask, None])
    assert {q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()} <= set(saved)
    assert len(set(saved)) == 6  # and the mask and the log-sum-exp
    with FlopCounterMode(display=False) as counter:
        mf.garment_cross_attention(q, [k], [v], key_mask=[mask])
    assert 0 < counter.get_total_flops() <= 4 * q.numel() * 10


def test_one_graph_serves_every_mask():
    torch.compiler.reset()
    q, k, v = leaf("auto", 2, 10, 4, 16), leaf("auto", 2, 8, 2, 16), leaf("auto", 1, 5, 2, 16)

    def attend(mask):
        out, lse = mf.garment_cross_attention(q, [k, v], [k, v], key_mask=[mask, None], return_lse=True)
        return out.sin().sum() + lse.sum()

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        mask = torch.rand(2, 8) < 0.5
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(*(torch.autograd.grad(f(mask), (q, k, v)) for f in (compiled, attend)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": []}, "all stacked or all lists"),
        ({"key_mask": torch.ones(2, 1, 5, dtype=torch.bool)}, "all stacked or all lists"),
        ({"key_mask": [torch.ones(2, 4, dtype=torch.bool)]}, r"key_mask\[0\] must have shape \[B, 5\]"),
        ({"key_mask": [torch.ones(2, 5)]}, r"key_mask\[0\] must be bool"),
        (dict.fromkeys("kv", (torch.ones(3, 5, 4, 8),)), r"k\[0\] must have a batch of 2"),
        (dict.fromkeys("kv", (torch.ones(2, 5, 3, 8),)), "heads that divides q's 4"),
    ],
)
def test_bad_arguments_are_named(change, message):
    x = torch.ones(2, 5, 4, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        mf.garment_cross_attention(**{"q": x, "k": [x], "v": [x]} | change)


MASKS = {
    "none": lambda: None,
    "dropped keys": lambda: (torch.arange(12) % 3 == 1).expand(2, 1, 12) * -10000.0,
    "over the reference too": lambda: (torch.arange(17) % 3 == 1).expand(2, 1, 17) * -10000.0,
    "a bias": lambda: torch.randn(2, 1, 12),
    "for each query": lambda: torch.randn(2, 12, 17),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("options", [{}, {"qk_norm": "rms_norm", "residual_connection": True, "bias": True}], ids=str)
def test_the_processor_is_self_attention_over_the_joined_tokens(mask, options):
    processors = pytest.importorskip("diffusers.models.attention_processor")
    randomize(layer := processors.Attention(32, heads=2, dim_head=16, **options).to(DEVICE))
    x, reference, mask = leaf("auto", 2, 12, 32), leaf("auto", 1, 5, 32), MASKS[mask]()
    padded = (
        None
        if mask is None
        else torch.nn.functional.pad(mask, (0, 17 - mask.shape[2], 0, 5 * (mask.shape[1] > 1))).to(DEVICE)
    )
    want = layer(torch.cat([x, reference.expand(2, -1, -1)], 1), attention_mask=padded)[:, :12]
    crossed = layer(x, x.flip(0)[:, :7])
    layer.set_processor(mf.nn.ReferenceAttnProcessor("mid"))
    got = layer(x, attention_mask=None if mask is None else mask.to(DEVICE), reference_tokens={"mid": reference})
    for a, b in zip(*((y, *torch.autograd.grad(y.sin().sum(), (x, reference))) for y in (got, want)), strict=True):
        assert relative_error(a, b) < 2e-5
    assert relative_error(layer(x, x.flip(0)[:, :7], reference_tokens=reference), crossed) < 2e-5
