"""A model beside its accelerated copy, and what the two must agree on."""

import copy
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmvto_fast import accelerate
from mmvto_fast.bench.check import judge, relative_error, require_accuracy
from mmvto_fast.model.synthetic import randomize
from tests.support.devices import DEVICE

FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def twins(model):
    """The model with random weights, and an accelerated copy."""
    randomize(model.to(DEVICE))
    return model, accelerate(copy.deepcopy(model))


def randn(*shape, memory_format="contiguous"):
    return torch.randn(shape, device=DEVICE).contiguous(memory_format=FORMATS[memory_format])


def output_of(model, *inputs, autocast=None):
    torch.manual_seed(5)  # for dropout
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        result = model(*inputs)
    return getattr(result, "sample", result)


def results(model, *inputs, autocast=None):
    """The output, and the gradients of the inputs and the parameters, by name."""
    dtype = next(model.parameters()).dtype
    inputs = [
        x.detach().to(dtype).requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs
    ]
    leaves = {f"input {index}": x for index, x in enumerate(inputs) if x is not None} | dict(model.named_parameters())
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    model.zero_grad()
    output = output_of(model, *inputs, autocast=autocast)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(3)).bfloat16().to(output))
    return {"output": output.detach()} | {name: x.grad for name, x in leaves.items()}


def assert_same_kind(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())


def assert_agree(got, want, limit=2e-5):
    """A gradient that is 0 but for rounding, such as that of a key's bias, is held to the size of a typical one."""
    assert list(got) == list(want)
    assert_same_kind(got["output"], want["output"])
    typical = torch.stack([x.norm() for x in want.values()]).median()
    for name in want:
        is_zero = want[name].norm() < 1e-4 * typical
        error = (got[name] - want[name]).norm() / typical if is_zero else relative_error(got[name], want[name])
        assert error <= limit, name


def assert_twins_agree(plain, fused, *inputs):
    assert_agree(results(fused, *inputs), results(plain, *inputs))


def assert_as_exact_as_pytorch(plain, fused, inputs, dtype, autocast=None):
    """In 16 bits the error of a small gradient is luck, so each kind of result is judged as one."""
    want = results(copy.deepcopy(plain).double(), *inputs)
    got, theirs = (results(model, *inputs, autocast=autocast) for model in (fused, plain))
    assert_same_kind(got["output"], theirs["output"])
    kinds = {name: name.rpartition(".")[2] for name in want}
    for kind in set(kinds.values()):
        joined = [torch.cat([run[n].flatten() for n in want if kinds[n] == kind]) for run in (got, theirs, want)]
        require_accuracy([judge(kind, *joined, dtype, ordinary=False)])


def ops_run(function, *inputs):
    """How often each op runs, by name."""
    names = Counter()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names[op.overloadpacket.__name__] += 1
            return op(*args, **(kwargs or {}))

    with Recorder():
        function(*inputs)
    return names


def saved_bytes(model, *inputs):
    """What a forward pass keeps for the backward pass, beside the parameters."""
    storages = set()

    def pack(tensor):
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(*inputs)
    return sum(storage.nbytes() for storage in storages - {p.untyped_storage() for p in model.parameters()})
