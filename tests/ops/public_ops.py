"""A small call of each public op, for the tests that hold them all to one standard."""

import functools

import pytest
import torch

from mmvto_fast import film_group_norm, norm_conv
from tests.ops.attention_cases import FORMS, op_for, small_case
from tests.ops.conv_cases import norm_conv_inputs
from tests.ops.norm_cases import norm_inputs

OPS = ["norm", "norm_conv", *FORMS]


def every_op(*backends):
    """Parametrises `name` and `backend`. Triton's interpreter is slow, so two ops stand for the rest on it."""
    pairs = [(name, b) for b in backends for name in OPS if b != "triton" or name in ("norm", "packed")]
    return pytest.mark.parametrize(("name", "backend"), pairs)


def small_call(name, backend="auto", dtype=torch.float32):
    """A function of tensors alone, and a list of those. The first has the result's shape."""
    if name == "norm_conv":
        *inputs, _ = norm_conv_inputs(backend, 3, 3, 8, 8, 5, 4, dtype).values()
        return lambda x, *rest: norm_conv(x, 2, *rest, residual=x, backend=backend), inputs
    if name != "norm":
        inputs, table = small_case(name, dtype)
        return functools.partial(op_for(inputs, table, "zeros"), backend=backend), list(inputs.values())

    def norm(x, weight, bias, scale, shift, pre_bias):
        return film_group_norm(x, 2, weight, bias, scale, shift, pre_bias=pre_bias, backend=backend)

    inputs = norm_inputs(backend, (3, 8, 5, 4), dtype)
    inputs["scale"] = inputs["scale"].detach()[:, :, None, None].requires_grad_()
    return norm, list(inputs.values())


def both_passes(op, inputs):
    """The result and the gradients, with the first input standing in as the incoming gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves)
    out.backward(inputs[0].detach().to(out.dtype))
    return [out.detach(), *(x.grad for x in leaves)]


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)
