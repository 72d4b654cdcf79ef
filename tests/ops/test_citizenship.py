"""Every public op inside the rest of PyTorch: tracing, checkpointing, autocast, meta tensors and second derivatives."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mmvto_fast as mf
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.conv.reference import norm_conv_formula
from mmvto_fast.ops.norm.api import NORM, add_forward
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from tests.ops.attention_cases import formula_for, op_for, qkv, randn, small_case
from tests.ops.public_ops import assert_identical, both_passes, every_op, small_call
from tests.support.devices import DEVICE, HAS_GPU


def transposed(x):
    """With two axes swapped in memory, so that a wrong guess at a result's strides would show."""
    return x.detach().transpose(-2, -3).contiguous().transpose(-2, -3) if x.dim() > 3 else x.detach()


def private_calls(function, *arguments):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "mmvto_fast":
                calls.append((op, [x.detach() if torch.is_tensor(x) else x for x in args]))
            return op(*args, **(kwargs or {}))

    with Recorder():
        function(*arguments)
    return calls


@every_op("auto", "triton", *["cpu"] * (not HAS_GPU))
def test_opcheck(name, backend):
    op, inputs = small_call(name, backend, torch.bfloat16)
    calls = private_calls(both_passes, op, inputs if "norm" in name else [*map(transposed, inputs)])
    assert all(any(word in private.name() for private, _ in calls) for word in ("forward", "backward"))
    for private, arguments in calls:
        torch.library.opcheck(private, tuple(arguments))


def test_opcheck_of_the_residual_sum():
    x, bias = small_call("norm")[1][:2]
    ((private, arguments),) = private_calls(add_forward, x, x.contiguous(), bias, NORM.select("auto", x))
    torch.library.opcheck(private, tuple(arguments))


@pytest.mark.parametrize("backend", ["auto", pytest.param("triton", marks=[] if HAS_GPU else [pytest.mark.large])])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_op_at_every_size_and_outfit(backend):
    def every_op_once(q, k, v, x, weight, scale, *, present, slots):
        pool = k.flatten(0, 1), v.flatten(0, 1)
        q = mf.joined_attention(q, q, q, softmax_scale=0.1, backend=backend)
        q = mf.garment_cross_attention(q, k, v, present, backend=backend)
        q = mf.kv_concat_attention(q, q, q, k[:, 0], v[:, 0], backend=backend)
        q = mf.packed_garment_attention(q, *pool, slots, absent="zeros", backend=backend)
        y = mf.film_group_norm(x, 2, weight, weight, scale, scale, backend=backend)
        return q, y

    def results(function, inputs, **tables):
        outputs = function(*inputs, **tables)
        return *outputs, *torch.autograd.grad(outputs, inputs, (inputs[0].detach(), inputs[3].detach()))

    torch.compiler.reset()
    compiled = torch.compile(every_op_once, fullgraph=True, dynamic=True)
    for batch, queries, keys, outfit in [(4, 20, 12, [0, 1, -1]), (5, 9, 30, [-1, 7, 2])]:
        q, k, v = qkv((batch, queries), (batch, 3, keys)).values()
        x = randn(batch, 8, keys, queries).detach().contiguous(memory_format=torch.channels_last)
        inputs = [transposed(q).requires_grad_(), k, v, x.requires_grad_(), randn(8), randn(batch, 8, 1, 1)]
        slots = torch.tensor([outfit] * (batch - 1) + [[3, 4, 5]])
        got, want = (results(f, inputs, present=slots >= 0, slots=slots) for f in (compiled, every_op_once))
        assert max(map(relative_error, got, want)) <= ERROR_LIMITS[torch.float32]
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        backward_twice(lambda x: compiled(*inputs[:3], x, *inputs[4:], present=slots >= 0, slots=slots)[1], inputs[3])
    with pytest.raises(ValueError, match="slots must hold -1 or the index"):
        compiled(*inputs, present=slots >= 0, slots=slots + 99)


@pytest.mark.parametrize("name", ["norm", "packed"])
def test_the_reference_traces_too(name):
    torch.compiler.reset()
    op, inputs = small_call(name, "reference")
    torch.testing.assert_close(torch.compile(op, fullgraph=True, backend="eager")(*inputs), op(*inputs))


@every_op("auto")
def test_checkpointing_and_inference_change_no_bit(name, backend):
    def first_pass_under_a_mode(*leaves):  # as after `torch.set_default_device`
        with DEVICE:
            return checkpoint(op, *leaves, use_reentrant=False)

    op, inputs = small_call(name, backend)
    want = both_passes(op, inputs)
    for reentrant in (True, False):
        assert_identical(both_passes(functools.partial(checkpoint, op, use_reentrant=reentrant), inputs), want)
    assert_identical(both_passes(first_pass_under_a_mode, inputs), want)
    with torch.inference_mode():
        assert_identical(op(*(x.clone() for x in inputs)), want[0])
    with torch.no_grad():
        out = op(*inputs)
    assert_identical(out.detach(), want[0])
    assert out.add_(inputs[0]).requires_grad  # an ordinary tensor, and no view that autograd forbids to change


@every_op("auto", "reference")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_attention_follows_sdpa_and_the_norm_keeps_its_dtype(name, backend, dtype):
    if name == "norm_conv":
        pytest.skip("test_conv.py holds it to conv2d")
    op, inputs = small_call(name, backend)
    want = both_passes(op if name == "norm" else lambda *leaves: op(*(x.to(dtype) for x in leaves)), inputs)
    assert_identical(both_passes(torch.autocast(DEVICE.type, dtype)(op), inputs), want)


@every_op("auto", "reference", "triton")
def test_meta_tensors(name, backend):
    op, inputs = small_call(name, backend)
    results = both_passes(op, [x.to("meta") for x in inputs])
    assert [(x.shape, x.is_meta) for x in results] == [(x.shape, True) for x in (inputs[0], *inputs)]


@pytest.mark.parametrize("backend", ["auto", "reference", "triton"])
@pytest.mark.parametrize(
    ("queries", "keys", "table"),
    [
        pytest.param((0, 20), (0, 3, 12), torch.zeros(0, 3, dtype=torch.bool), id="garments"),
        pytest.param((0, 20), (2, 12), torch.zeros(0, 3, dtype=torch.int64), id="packed"),
        pytest.param((0, 20), (0, 12), None, id="joined"),
        pytest.param((2, 0), (2, 12), None, id="no queries"),
        pytest.param((0, 20), (0, 12), "concat", id="concat"),
        pytest.param((0, 8), None, "norm", id="norm"),
    ],
)
@pytest.mark.usefixtures("poisoned_outputs")
def test_empty_batches(backend, queries, keys, table):
    if keys is None:
        op, inputs = small_call("norm", backend)
        inputs = [x[:0] if x.dim() > 1 else x for x in inputs]
    elif isinstance(table, str):
        op, inputs = small_call("concat", backend)
        inputs = [x[:0] for x in inputs]
    else:
        named = qkv(queries, keys)
        op, inputs = functools.partial(op_for(named, table), backend=backend), list(named.values())
    assert_identical(both_passes(op, inputs), [torch.zeros_like(x) for x in (inputs[0], *inputs)])


@pytest.mark.parametrize("backend", ["sdpa", "triton"])
def test_attention_saves_only_its_inputs_its_result_and_one_number_a_row(backend):
    op, inputs = small_call("garments", backend)
    out = op(*inputs)
    known = {x.data_ptr() for x in (out, *inputs)}
    others = [x for x in out.grad_fn.saved_tensors if x is not None and x.data_ptr() not in known]
    assert [tuple(x.shape) for x in others] == [(3, 2, 20), (3, 3)]  # the log-sum-exp, and `present`


# Each route takes a function of one tensor, and gives a derivative that the first backward pass alone cannot.


def backward_twice(f, x):
    (grad,) = torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad((grad * x).sum(), x)[0]  # x has a second path, so a lost term would raise nothing


def forward_mode(f, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach().cos())
        return forward_ad.unpack_dual(f(dual) + dual).tangent


def tangent_of_the_incoming_gradient(f, x):
    y = f(x) + x
    with forward_ad.dual_level():
        (grad,) = torch.autograd.grad(y, x, forward_ad.make_dual(x.detach(), x.detach().cos()))
        return forward_ad.unpack_dual(grad).tangent


def func_jvp_of_backward(f, x):
    y = f(x) + x
    return torch.func.jvp(lambda incoming: torch.autograd.grad(y, x, incoming)[0], (x.detach(),), (x.detach().cos(),))[
        1
    ]


def func_grad_twice(f, x):
    return torch.func.grad(lambda x: (torch.func.grad(lambda x: f(x).sin().sum())(x) * x).sum())(x)


def func_jvp_of_grad(f, x):
    return torch.func.jvp(torch.func.grad(lambda x: f(x).sin().sum()), (x,), (x.cos(),))[1]


def backward_twice_in_a_checkpoint(f, x):
    return backward_twice(functools.partial(checkpoint, f, use_reentrant=False), x)


@every_op("auto", "triton")
@pytest.mark.parametrize(
    "route",
    [
        backward_twice,
        backward_twice_in_a_checkpoint,
        forward_mode,
        tangent_of_the_incoming_gradient,
        func_jvp_of_backward,
        func_grad_twice,
        func_jvp_of_grad,
    ],
)
def test_a_second_derivative_raises(name, backend, route):
    op, (x, *rest) = small_call(name, backend)
    rest = [tensor.detach() for tensor in rest]
    with pytest.raises(RuntimeError, match=r"no second derivative|jvp|setup_context"):
        route(lambda x: op(x, *rest), x)


@every_op("reference")
@pytest.mark.parametrize("route", [backward_twice, func_grad_twice])
def test_the_references_second_derivative_is_right(name, backend, route):
    op, (x, *rest) = small_call(name, backend)
    rest = [tensor.detach() for tensor in rest]
    if name == "norm":
        oracle = lambda x, *tables: film_group_norm_formula(x.contiguous(), 2, *tables[:4], pre_bias=tables[4])  # noqa: E731
    elif name == "norm_conv":
        oracle = lambda x, *rest: norm_conv_formula(x.contiguous(), 2, *rest, residual=x)  # noqa: E731
    else:
        oracle = formula_for(small_case(name)[1], "zeros")
    want = route(lambda x: oracle(x, *(tensor.double() for tensor in rest)), x.double())
    assert relative_error(route(lambda x: op(x, *rest), x), want) <= ERROR_LIMITS[torch.float32]
