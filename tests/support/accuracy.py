import torch

from mmvto_fast.bench.check import judge, require_accuracy, run_passes


def assert_right(candidate, formula, inputs, *, ordinary=True, grad_output=None):
    """Every output of `candidate(**inputs)`, and every gradient that an input requires, meets the accuracy rule.

    `formula` is the plain PyTorch version; it runs on `inputs` and, as the oracle, on fp64 copies of them. The first
    input's dtype sets the limits. `grad_output(out)` makes each incoming gradient; the default is seeded noise.
    """
    dtype, grads = next(tensor.dtype for tensor in inputs.values() if tensor is not None), []

    def incoming(outputs):
        grads[:] = grads or [(grad_output or _seeded_noise)(out.detach()) for out in outputs]
        return [grad.to(out.dtype) for grad, out in zip(grads, outputs, strict=True)]

    def run(function, fp64):
        given = {name: _leaf(tensor, fp64) for name, tensor in inputs.items()}
        leaves = {name: leaf for name, leaf in given.items() if leaf is not None and leaf.requires_grad}
        return run_passes(lambda: function(**given), leaves, incoming=incoming)[1]

    got, plain, want = run(candidate, False), run(formula, False), run(formula, True)
    assert got.keys() == want.keys()
    require_accuracy([judge(name, got[name], plain[name], want[name], dtype, ordinary) for name in want])


def _seeded_noise(out):
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(out.numel()))
    return torch.empty_like(out).copy_(noise)


def _leaf(tensor, fp64):
    if tensor is None or not tensor.is_floating_point():
        return tensor
    # The oracle is contiguous: some channels-last kernels of PyTorch lose the variance to cancellation.
    leaf = tensor.detach().double().contiguous() if fp64 else tensor.detach()
    return leaf.requires_grad_(tensor.requires_grad)
