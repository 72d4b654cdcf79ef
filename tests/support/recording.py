"""A stand-in for CUDA graphs on any device."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class Recording(TorchDispatchMode):
    """As a graph does, it repeats the ops with the numbers and the tensors that they were first given."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a value was read on the host")
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self, result):
        fresh = {}
        current = functools.partial(tree_map, lambda x: fresh.get(id(x), x) if isinstance(x, torch.Tensor) else x)
        for op, args, kwargs, old in self.calls:
            new = op(*current(args), **current(kwargs))
            fresh |= {id(x): y for x, y in zip(tree_leaves(old), tree_leaves(new), strict=True)}
        return current(result)


class RecordsOps:
    def __init__(self, device):
        pass

    def launch(self, function):
        return function()

    def capture(self, function):
        with Recording() as recording:
            result = function()
        return functools.partial(recording.replay, result)
