"""Results and gradients of the attention ops against the fp64 oracle, and their argument checks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from mmvto_fast.ops.attention import (
    attention_backend,
    garment_cross_attention,
    joined_attention,
    kv_concat_attention,
    packed_garment_attention,
)
from mmvto_fast.ops.attention.api import attention_forward
from mmvto_fast.ops.attention.reference import reference_attention
from tests.ops.attention_cases import (
    ABSENT,
    ALL,
    CPU,
    CUDA,
    EVERY_OUTFIT,
    FORMS,
    FUSED,
    assert_attention_right,
    both_passes,
    head_size_for,
    op_for,
    plant_nan_in_unread_garments,
    present_of,
    qkv,
    randn,
    running_on,
    small_case,
    with_cond,
)
from tests.support.devices import DEVICE, DTYPES

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.mark.parametrize("absent", ABSENT)
def test_the_oracle_is_pytorchs_attention_to_the_garments_that_count(absent):
    q, k, v = (x.detach().cpu().double() for x in qkv((5, 7), (5, 3, 4)).values())
    present = present_of(EVERY_OUTFIT)
    got = reference_attention(q, k, v, present, absent == "zeros", 0.3)
    slots = torch.where(present, torch.arange(15).view(5, 3), -1)
    assert torch.equal(got, reference_attention(q, k.flatten(0, 1), v.flatten(0, 1), slots, absent == "zeros", 0.3))
    for sample, worn in enumerate(present):
        keys, values = (x[sample, worn] if absent == "masked" else x[sample] * worn.view(3, 1, 1, 1) for x in (k, v))
        heads_first = (x.flatten(0, -3).transpose(0, 1) for x in (q[sample], keys, values))
        torch.testing.assert_close(got[sample], scaled_dot_product_attention(*heads_first, scale=0.3).transpose(0, 1))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("dtype", DTYPES)
class TestEveryDtype:
    @pytest.mark.parametrize("absent", ABSENT)
    def test_every_outfit_in_one_batch(self, backend, dtype, absent):
        inputs = qkv((5, 24), (5, 3, 20), 1, head_size_for(backend, 32), dtype)
        assert_attention_right(backend, inputs, present_of(EVERY_OUTFIT), absent)

    def test_a_pool_with_shared_repeated_and_unused_garments(self, backend, dtype):
        slots = torch.tensor([[0, 1, -1], [1, -1, 0], [4, 4, 2], [-1, -1, -1], [-1, 1, -1]])
        assert_attention_right(backend, qkv((5, 33), (6, 24), 1, head_size_for(backend), dtype), slots, "zeros")

    def test_conditioning_tokens(self, backend, dtype):
        inputs = with_cond(qkv((1, 150), (1, 128), heads=1, head_size=64, dtype=dtype), 6)
        assert_attention_right(backend, inputs)

    def test_joined_keys_at_the_models_head_size(self, backend, dtype):
        assert_attention_right(backend, qkv((1, 128), (1, 134), head_size=128, dtype=dtype))


@pytest.mark.parametrize("backend", FUSED)
@settings(max_examples=12)
@given(data=st.data())
def test_random_shapes_and_selections(backend, data):
    def size(low, high):
        return data.draw(st.integers(low, high))

    def selection(garments, entries):
        rows = st.lists(st.lists(entries, min_size=garments, max_size=garments), min_size=batch, max_size=batch)
        return torch.tensor(data.draw(rows), dtype=torch.int64).view(batch, garments)

    batch, garments, pool = size(1, 3), size(0, 3), size(0, 4)
    form = data.draw(st.sampled_from(FORMS))
    leading = {"garments": (batch, garments), "packed": (pool,)}.get(form, (batch,))
    torch.manual_seed(0)
    queries, keys, heads = (batch, size(4, 80)), (*leading, size(4, 150)), size(1, 2)
    inputs = qkv(queries, keys, heads, head_size_for(backend, 8 * size(1, 6)), torch.float16)
    spans = None
    if form == "garments":
        spans = selection(garments, st.integers(0, 1)).bool()
    elif form == "packed":
        spans = selection(garments, st.integers(-1, pool - 1))
    elif form == "concat":
        inputs = with_cond(inputs, size(0, 140))
    scale = data.draw(st.sampled_from([None, 0.05, 0.2]))
    assert_attention_right(backend, inputs, spans, data.draw(st.sampled_from(ABSENT)), scale)


@pytest.mark.parametrize("backend", ALL)
def test_no_selection_means_every_garment(backend):
    assert_attention_right(backend, qkv((2, 20), (2, 3, 12), 2, head_size_for(backend), torch.float16))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_strided_selection_on_the_queries_device(backend, dtype):
    slots = torch.tensor([[0, 2], [-1, 1], [1, -1]], dtype=dtype, device=DEVICE).T
    assert_attention_right(backend, qkv((2, 20), (3, 12), 2, head_size_for(backend), torch.float16), slots, "zeros")


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("form", ["garments", "packed"])
def test_unread_garments_get_exact_zeros(backend, form):
    inputs, selection = small_case(form, torch.bfloat16, head_size_for(backend))
    unread = plant_nan_in_unread_garments(inputs, selection)["k"].isnan()
    with running_on(backend, inputs["q"]) as name:
        out, grad_q, *grads = both_passes(lambda **x: op_for(x, selection, "zeros")(**x, backend=name), inputs)
    assert unread.any()
    assert not any(grad[unread].any() for grad in grads)
    assert not out[1].any()  # this sample wears nothing
    assert not grad_q[1].any()


@pytest.mark.parametrize("backend", ["triton", "sdpa", CPU, CUDA])
@pytest.mark.parametrize("zeros", [False, True])
def test_the_log_sum_exp_counts_zero_keys(backend, zeros):
    dtype = torch.float16 if backend == "cuda" else torch.float32
    q, k, v = (x.detach() for x in qkv((5, 20), (5, 3, 12), 2, head_size_for(backend), dtype).values())
    present = present_of(EVERY_OUTFIT)
    with running_on(backend, q):
        _, lse = attention_forward(q, k, v, None, None, present, zeros, 0.25, backend)
    logits = 0.25 * torch.einsum("bqhd,bgkhd->bhqgk", q.float(), k.float())
    logits = logits.masked_fill(~present.to(DEVICE).view(5, 1, 1, 3, 1), 0 if zeros else -torch.inf)
    torch.testing.assert_close(lse, logits.logsumexp((3, 4)))


@pytest.mark.parametrize("backend", FUSED)
class TestStrides:
    def test_views_of_a_fused_qkv(self, backend):
        fused = randn(2, 140, 3, 2, head_size_for(backend, 24), dtype=torch.bfloat16)
        assert_attention_right(backend, dict(zip("qkv", fused.unbind(2), strict=True)))

    def test_heads_first_tensors_get_heads_first_results(self, backend):
        size = head_size_for(backend)
        inputs = {"q": randn(2, 3, 20, size, dtype=torch.float16).transpose(1, 2)}
        inputs |= {name: randn(2, 3, 3, 12, size, dtype=torch.float16).permute(0, 2, 3, 1, 4) for name in "kv"}
        present = present_of([[1, 1, 0], [1, 0, 1]])
        assert_attention_right(backend, inputs, present)
        with running_on(backend, inputs["q"]) as name:
            out = garment_cross_attention(**inputs, present=present, backend=name)
        assert out.transpose(1, 2).is_contiguous()

    def test_keys_expanded_over_the_batch(self, backend):
        inputs = qkv((3, 20), (1, 2, 130), 2, head_size_for(backend), torch.float16)
        assert_attention_right(backend, inputs | {name: inputs[name].expand(3, -1, -1, -1, -1) for name in "kv"})

    def test_misaligned_and_gapped_tensors(self, backend):
        size = head_size_for(backend)
        q = randn(2 * 20 * 2 * size + 1, dtype=torch.float16)[1:].view(2, 20, 2, size)
        k = randn(2, 12, 2, size + 3, dtype=torch.float16)[..., :size]
        v = randn(2, size, 2, 12, dtype=torch.float16).transpose(1, 3)
        assert_attention_right(backend, {"q": q, "k": k, "v": v})


@pytest.mark.parametrize("head_size", [5, 8, 72, 160, 256])
def test_auto_serves_any_head_size(head_size):
    inputs = qkv((2, 20), (2, 3, 12), head_size=head_size, dtype=torch.bfloat16)
    assert_attention_right("auto", inputs, present_of(EVERY_OUTFIT[1:3]), "zeros")
    assert head_size % 8 or attention_backend(inputs["q"]) != "reference"


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


VALID = {
    garment_cross_attention: {"k": zeros(2, 3, 5, 4, 8), "present": zeros(2, 3, dtype=torch.bool)},
    packed_garment_attention: {"k": zeros(3, 5, 4, 8), "slots": zeros(2, 3, dtype=torch.int64)},
    kv_concat_attention: {"k": zeros(2, 5, 4, 8), "k_cond": zeros(2, 6, 4, 8), "v_cond": zeros(2, 6, 4, 8)},
    joined_attention: {"k": zeros(2, 5, 4, 8)},
}
MISTAKES = [
    (joined_attention, {"q": zeros(2, 7, 32)}, r"q must have shape \[B, Lq, H, D\], got \[2, 7, 32\]"),
    (joined_attention, {"q": zeros(2, 7, 4, 0)}, "q must have a head size of at least 1"),
    (joined_attention, {"q": zeros(2, 7, 4, 8).double()}, "q must be float32 or bfloat16 or float16, got float64"),
    (joined_attention, {"q": None}, "q must be a tensor"),
    (joined_attention, {"k": zeros(2, 4, 5, 8)}, "k must have a number of heads that divides"),
    (joined_attention, {"v": zeros(2, 6, 4, 8)}, r"v must have shape \[2, 5, 4, 8\]"),
    (joined_attention, {"v": zeros(2, 5, 4, 8).half()}, "v must be float32, got float16"),
    (joined_attention, {"k": zeros(2, 5, 4, 8, device="meta")}, "k must be on cpu, got meta"),
    (joined_attention, {"softmax_scale": 0.0}, "softmax_scale must be a positive number"),
    (joined_attention, {"softmax_scale": float("nan")}, "softmax_scale must be a positive number"),
    (joined_attention, {"softmax_scale": torch.tensor(1.0)}, "softmax_scale must be a positive number"),
    (joined_attention, {"backend": "gpu"}, "must be one of auto, reference, triton, cuda, cpu, sdpa, flash_attn"),
    (joined_attention, {"backend": "flash_attn"}, "'flash_attn' cannot serve this call: it needs CUDA tensors"),
    (joined_attention, {"backend": "cuda"}, "'cuda' cannot serve this call: it needs cuda tensors, got cpu"),
    (kv_concat_attention, {"k_cond": zeros(3, 6, 4, 8)}, "k_cond must have .*batch"),
    (kv_concat_attention, {"v_cond": zeros(2, 5, 4, 8)}, r"v_cond must have shape \[2, 6, 4, 8\]"),
    (garment_cross_attention, {"k": zeros(2, 15, 4, 8)}, r"k must have shape \[B, G, Lk, H, 8\]"),
    (garment_cross_attention, {"present": zeros(2, 3)}, "present must be bool, got float32"),
    (garment_cross_attention, {"present": zeros(2, 2).bool()}, r"present must have shape \[2, 3\]"),
    (garment_cross_attention, {"present": zeros(2, 3, device="meta").bool()}, "present must be on the CPU or on"),
    (garment_cross_attention, {"absent": "skip"}, 'absent must be "masked" or "zeros"'),
    (packed_garment_attention, {"slots": zeros(2, 3).bool()}, "slots must be int64 or int32, got bool"),
    (packed_garment_attention, {"slots": zeros(3, 3).long()}, r"slots must have shape \[2, G\]"),
]


@pytest.mark.parametrize(("op", "mistake", "message"), MISTAKES)
def test_a_wrong_argument_is_named(op, mistake, message):
    arguments = {"q": zeros(2, 7, 4, 8), "v": VALID[op]["k"], **VALID[op]}
    op(**arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        op(**arguments | mistake)


@pytest.mark.parametrize("backend", ["reference", "triton", "sdpa", CPU, CUDA])
@pytest.mark.parametrize("slot", [-2, 3])
def test_a_slot_outside_the_pool_is_named(backend, slot):
    inputs = qkv((1, 4), (3, 4), 2, 64, torch.float16)
    message = f"slots must hold -1 or the index of one of the 3 garments in k, got {slot}"
    with running_on(backend, inputs["q"]), pytest.raises(ValueError, match=message):
        packed_garment_attention(**inputs, slots=torch.tensor([[0, slot]]), backend=backend)


@pytest.mark.parametrize("head_size", [20, 136])
def test_triton_says_which_head_sizes_it_takes(head_size):
    with pytest.raises(ValueError, match=f"a multiple of 8 and at most 128, got {head_size}"):
        joined_attention(**qkv((1, 4), (1, 4), head_size=head_size), backend="triton")
