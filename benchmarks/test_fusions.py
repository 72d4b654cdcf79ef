"""The model's other memory-bound ops at the `paper` shapes, beside eager PyTorch and torch.compile.

On a CPU, adaLN and the head norms run on their PyTorch twins, so they are not timed alone there.
"""

import pytest
import torch
import torch.nn.functional as F

from mmvto_fast.bench.trials import BOTH, FORWARD, checked_error, compiled, oracle_results, random_tensors, timed_call
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.ops.attention import attention_backend, joined_attention
from mmvto_fast.ops.head_norm import SplitHeads, split_heads_formula
from mmvto_fast.ops.norm.api import NORM
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from mmvto_fast.ops.norm_steps import AddWithMoments, Norm
from mmvto_fast.ops.steps import Call, run
from mmvto_fast.ops.tokens.api import AdaLN, adaln_formula
from mmvto_fast.ops.tokens.reference import token_backend

ON_GPU = torch.cuda.is_available()
PASSES = (FORWARD, BOTH)
full_on_a_cpu = [] if ON_GPU else [pytest.mark.full]
every_contender = pytest.mark.parametrize(
    "contender", ["ours", "eager", pytest.param("torch.compile", marks=full_on_a_cpu)]
)
every_pass = pytest.mark.parametrize("passes", [pytest.param(FORWARD, marks=full_on_a_cpu), BOTH])
every_batch = pytest.mark.parametrize("batch", [1, pytest.param(8, marks=pytest.mark.full)])
on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture
def contest(measure, device, contender, passes):
    """`least_passes` over the first input, going forward and in all, or None where bytes are not the limit."""

    def check_and_measure(op, fused, formula, shapes, least_passes, backend):
        inputs = random_tensors(shapes, torch.bfloat16, device)
        inputs = [(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x).requires_grad_() for x in inputs]
        call = timed_call({"ours": fused, "eager": formula}.get(contender) or compiled(formula), inputs, passes)
        facts = {"backend": backend} if contender == "ours" else {}
        facts["error"] = checked_error(contender, call(), oracle_results(formula, inputs), torch.bfloat16)
        case = "×".join(map(str, shapes[0])) + " bfloat16"
        least_bytes = least_passes and inputs[0].nbytes * least_passes[PASSES.index(passes)]
        measure(call, op=op, case=case, passes=passes, contender=contender, least_bytes=least_bytes, warm=True, **facts)

    return check_and_measure


@every_contender
@every_pass
@pytest.mark.parametrize("shape", [(1, 128, 512, 256), (1, 768, 64, 32)], ids=str)
def test_bias_residual_and_the_next_norm(contest, device, shape):
    backend = NORM.select("auto", torch.empty(shape, dtype=torch.bfloat16, device=device))

    def fused(x, branch, bias):
        total, moments = AddWithMoments.apply(x, branch, None, backend)
        return run(Call(Norm(32, 1e-5, backend, has_stream=True), (total, None, None, None, None, bias, moments)))

    def formula(x, branch, bias):
        total = x + branch
        return film_group_norm_formula(total, 32, pre_bias=bias), total

    contest("residual sum, bias and norm", fused, formula, [shape, shape, shape[1:2]], (5, 11), backend)


@on_gpu
@every_contender
@every_pass
@every_batch
def test_gated_residual_and_adaln(contest, batch):
    def fused(*inputs):
        return run(Call(AdaLN("triton", has_stream=True), (*inputs, None)))

    def formula(x, branch, gate, scale, shift):
        stream = x + gate[:, None] * branch
        return adaln_formula(stream, scale, shift), stream

    contest(
        "gated residual and adaLN", fused, formula, [(batch, 2048, 2048)] * 2 + [(batch, 2048)] * 3, (4, 10), "triton"
    )


@on_gpu
@every_contender
@every_pass
@every_batch
def test_split_heads(contest, batch):
    shapes = [(batch, 2048, 3, 16, 128), (batch, 6, 2, 16, 128), (16,)]
    contest("q/k norm", lambda *x: SplitHeads.apply(*x, "triton"), split_heads_formula, shapes, (2, 14 / 3), "triton")


@every_contender
@every_pass
@every_batch
def test_self_attention_as_in_the_dit_block(contest, device, batch):
    """From the fused projection and six conditioning tokens to the attention's result."""
    heads = 16 if device.type == "cuda" else torch.get_num_threads()
    widens = resolve_precision("auto", device) == "fp32"  # the faster way on such a CPU, casts included
    log_gain = torch.zeros(heads, device=device)
    q = torch.empty(batch, 2048, heads, 128, dtype=torch.bfloat16, device=device)

    def fused(packed, extra):
        return joined_attention(*SplitHeads.apply(packed, extra, log_gain, token_backend(q)))

    def formula(packed, extra):
        operands = [x.transpose(1, 2) for x in split_heads_formula(packed, extra, log_gain)]
        if widens:
            operands = [x.float() for x in operands]
        return F.scaled_dot_product_attention(*operands).transpose(1, 2).to(packed.dtype)

    shapes = [(batch, 2048, 3, heads, 128), (batch, 6, 2, heads, 128)]
    contest("q/k norm and self-attention", fused, formula, shapes, None, attention_backend(q, form="joined"))
