"""The model's other memory-bound ops at the `paper` shapes, beside eager PyTorch and torch.compile."""

import math

import torch
import torch.nn.functional as F

from benchmarks.suite import ON_GPU, PRECISION, suite
from mmvto_fast.bench.case import OpCase
from mmvto_fast.bench.cases import AdaLNCase, GeluCase, HeadNormCase, RoundTripCase
from mmvto_fast.bench.check import BOTH, FORWARD
from mmvto_fast.ops.attention import joined_attention
from mmvto_fast.ops.norm.api import NORM, Norm, NormParameters, add_with_moments, norm_forward, norm_gradients
from mmvto_fast.ops.norm.reference import film_group_norm_formula


class AddThenNorm(torch.autograd.Function):
    """What lies between a ResBlock's second conv and the next block's first, on the library's convs."""

    @staticmethod
    def forward(ctx, x, branch, bias, norm):
        total, moments = add_with_moments(x, branch, None, norm.backend)
        y, coefficients = norm_forward(total, *NormParameters(pre_bias=bias), moments, *norm, True)
        ctx.save_for_backward(total, bias, coefficients)
        ctx.norm = norm
        return y, total

    @staticmethod
    def backward(ctx, grad_y, grad_total):
        total, bias, coefficients = ctx.saved_tensors
        operands = ctx.norm, total, NormParameters(pre_bias=bias), coefficients, grad_y
        grad, grads, _ = norm_gradients(*operands, True, [False] * 4 + [True], grad_residual=grad_total)
        return grad, grad, grads.pre_bias, None


class ResidualCase(OpCase):
    op, family = "residual sum, bias and norm", NORM

    def contenders(self, device):
        return ["ours", "eager", "torch.compile"]

    def shapes(self):
        return {"x": self.shape, "branch": self.shape, "bias": self.shape[1:2]}

    def stored(self, name, values):
        return values if name == "bias" else values.contiguous(memory_format=torch.channels_last)

    def formula(self, x, branch, bias):
        return film_group_norm_formula(total := x + branch, 32, pre_bias=bias), total

    def fused(self, backend, x, branch, bias):
        return AddThenNorm.apply(x, branch, bias, Norm(32, 1e-5, NORM.select(backend, x)))

    def work(self, passes):
        return {"least_bytes": math.prod(self.shape) * self.dtype.itemsize * (5 if passes == FORWARD else 11)}


class SelfAttentionCase(HeadNormCase):
    """From the fused projection and six conditioning tokens to the attention's result, as in the DiT block."""

    op, ordinary = "q/k norm and self-attention", False

    def leaves(self, inputs, passes):
        return {name: inputs[name] for name in ("packed", "extra")}

    def formula(self, *inputs):
        q, k, v = (x.transpose(1, 2) for x in super().formula(*inputs))
        if PRECISION == "fp32" and q.dtype.itemsize == 2:  # the faster way on such a CPU, casts included
            q, k, v = q.float(), k.float(), v.float()
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).to(inputs[0].dtype)

    def fused(self, backend, *inputs):
        return joined_attention(*super().fused(backend, *inputs))

    def work(self, passes):
        return {}


CASES = [ResidualCase((1, 128, 512, 256)), ResidualCase((1, 768, 64, 32))]
CASES += [RoundTripCase((1, 128, 1024, 512)), RoundTripCase((1, 768, 64, 32))]
for batch in (1, 8):
    CASES += [AdaLNCase((batch, 2048, 2048)), GeluCase((batch, 2048, 8192)), HeadNormCase((batch, 2048, 3, 16, 128))]
    CASES.append(SelfAttentionCase((batch, 2048, 3, 16 if ON_GPU else torch.get_num_threads(), 128)))


def is_quick(case, contender, passes):
    is_usual = passes == BOTH and contender in ("ours", "eager")
    return case.shape[0] == 1 and (is_usual or (ON_GPU and not contender.startswith("ours, ")))


test_fusion = suite(CASES, (FORWARD, BOTH), is_quick)
