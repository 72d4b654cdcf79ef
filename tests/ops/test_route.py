"""An op has one short route to its kernel, and whatever tensor takes it is read rightly or refused."""

import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import mmvto_fast as mf
from mmvto_fast.ops.dispatch import overriding
from tests.ops.attention_cases import qkv
from tests.ops.public_ops import assert_identical, both_passes, every_op, small_call
from tests.support.devices import DEVICE, HAS_GPU

PACKAGE = str(Path(mf.__file__).parent)


def files_entered(call):
    files = set()
    call()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return {file for file in files if file.startswith(PACKAGE)}


@pytest.mark.skipif(HAS_GPU, reason="a GPU's backward pass runs on another thread")
@pytest.mark.parametrize("conv", ["library", "cpu"])
def test_a_call_with_its_backward_pass_enters_few_files(conv):
    x, block = torch.randn(1, 8, 4, 4, requires_grad=True), mf.nn.ResBlock(8, 4)
    assert 0 < len(files_entered(lambda: mf.film_group_norm(x, 2).sum().backward())) <= 6
    with overriding({"family": "conv", "backends": [conv]}):
        assert len(files_entered(lambda: block(x, torch.ones(1, 4)).sum().backward())) <= 10


@every_op("auto")
def test_each_freed_operand_is_refused(name, backend):
    op, inputs = small_call(name, backend)
    for index, x in enumerate(inputs):
        freed = x.detach().clone()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="its memory has been freed"):
            op(*inputs[:index], freed, *inputs[index + 1 :])


@every_op("auto")
def test_an_operand_that_is_freed_before_the_backward_pass_is_refused(name, backend):
    op, (x, *rest) = small_call(name, backend)
    x = x.detach().clone().requires_grad_()
    out = op(x, *rest)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its memory has been freed"):
        out.sum().backward()


@every_op("auto")
def test_negated_views_and_autograds_zero_tensor(name, backend):
    op, inputs = small_call(name, backend)
    inputs = [x.detach() for x in inputs]
    torch.testing.assert_close(both_passes(op, [torch._neg_view(-x) for x in inputs]), both_passes(op, inputs))
    for index, x in enumerate(inputs):
        zeros = torch._efficientzerotensor(x.shape, device=DEVICE), torch.zeros_like(x)
        torch.testing.assert_close(*(op(*inputs[:index], zero, *inputs[index + 1 :]) for zero in zeros))


@pytest.mark.parametrize(("name", "private"), [("norm", "norm_forward"), ("concat", "attention_forward")])
def test_tracers_and_tensor_subclasses_see_the_private_op(name, private):
    op, inputs = small_call(name)
    inputs = [x.detach() for x in inputs]
    assert private in make_fx(lambda *x: op(*x))(*inputs).code
    assert_identical(op(*(TwoTensor(x, x.clone()) for x in inputs)).b, op(*inputs))


@every_op("auto")
def test_changing_a_saved_input_is_caught(name, backend):
    op, inputs = small_call(name, backend)
    out = op(*inputs)
    inputs[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_attention_declares_the_flops_of_present_garments_only():
    q, k, v = qkv((2, 5), (2, 3, 4)).values()
    with FlopCounterMode(display=False) as counter:
        mf.garment_cross_attention(q, k, v, torch.tensor([[True, False, True], [False, False, True]])).sum().backward()
    assert counter.get_total_flops() == (4 + 10) * q[0].numel() * 3 * 4
