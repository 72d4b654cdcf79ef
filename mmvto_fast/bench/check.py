"""The project's one definition of a right result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# Largest ‖got − want‖ / ‖want‖ on ordinary inputs.
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# An error of this many epsilons is rounding, however lucky plain PyTorch was. fp32 gets more because it also
# accumulates in fp32, so the order of a sum shows; the 16-bit types accumulate in fp32 and round once.
_FLOOR_EPSILONS = {torch.float32: 4.0, torch.float16: 0.5, torch.bfloat16: 0.5}

Inputs = Mapping[str, Tensor | None]


@dataclass(frozen=True)
class Accuracy:
    """One result's error against the fp64 oracle, beside that of plain PyTorch in the same dtype."""

    name: str
    error: float
    plain_error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN


def relative_error(got: Tensor, want: Tensor) -> float:
    """‖got − want‖ / ‖want‖ in fp64, or ‖got‖ where `want` is all zero."""
    if got.shape != want.shape:
        raise ValueError(f"shapes differ: {list(got.shape)} and {list(want.shape)}")
    want = want.detach().double()
    difference = (got.detach().to(want) - want).norm().item()
    return difference / (want.norm().item() or 1.0)


def judge(name: str, got: Tensor, plain: Tensor, want: Tensor, dtype: torch.dtype, ordinary: bool = True) -> Accuracy:
    """At most twice plain PyTorch's error plus a rounding floor, and on `ordinary` inputs within `ERROR_LIMITS`."""
    plain_error = relative_error(plain, want)
    limit = 2 * plain_error + _FLOOR_EPSILONS[dtype] * torch.finfo(dtype).eps
    if not limit < float("inf"):  # plain PyTorch broke down, which excuses nothing
        limit = ERROR_LIMITS[dtype]
    if ordinary:
        limit = min(limit, ERROR_LIMITS[dtype])
    return Accuracy(name, relative_error(got, want), plain_error, limit)


def measure_accuracy(
    candidate: Callable[..., Tensor | tuple[Tensor, ...]],
    formula: Callable[..., Tensor | tuple[Tensor, ...]],
    inputs: Inputs,
    *,
    ordinary: bool = True,
    grad_output: Callable[[Tensor], Tensor] | None = None,
) -> list[Accuracy]:
    """Judge every output of `candidate(**inputs)`, and the gradient of every input that requires one.

    `formula` is the plain PyTorch version; it runs on `inputs` and, as the oracle, on fp64 copies of them. The first
    input's dtype sets the limits. `grad_output(out)` makes each incoming gradient; the default is seeded noise.
    """
    dtype = next(tensor.dtype for tensor in inputs.values() if tensor is not None)
    grad_output = grad_output or _seeded_noise
    output_grads: list[Tensor] = []

    def run(function: Callable[..., Tensor | tuple[Tensor, ...]], fp64: bool) -> dict[str, Tensor]:
        leaves = {name: _leaf(tensor, fp64) for name, tensor in inputs.items()}
        result = function(**leaves)
        outputs = result if isinstance(result, tuple) else (result,)
        if not output_grads:
            output_grads.extend(grad_output(out.detach()) for out in outputs)
        wanted = {name: leaf for name, leaf in leaves.items() if leaf is not None and leaf.requires_grad}
        results = {f"output {index}": out for index, out in enumerate(outputs)}
        if wanted:
            incoming = [grad.to(out.dtype) for grad, out in zip(output_grads, outputs, strict=True)]
            grads = torch.autograd.grad(outputs, list(wanted.values()), incoming, materialize_grads=True)
            results |= {f"grad of {name}": grad for name, grad in zip(wanted, grads, strict=True)}
        return results

    got, plain, want = run(candidate, False), run(formula, False), run(formula, True)
    return [judge(name, got[name], plain[name], want[name], dtype, ordinary) for name in want]


def require_accuracy(accuracies: list[Accuracy]) -> None:
    """Raise an AssertionError that lists every result over its limit."""
    failures = [
        f"{a.name}: error {a.error:.3g} over the limit {a.limit:.3g} (plain PyTorch: {a.plain_error:.3g})"
        for a in accuracies
        if not a.passed
    ]
    if failures:
        raise AssertionError("\n".join(failures))


def _seeded_noise(out: Tensor) -> Tensor:
    noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(out.numel()))
    return torch.empty_like(out).copy_(noise)


def _leaf(tensor: Tensor | None, fp64: bool) -> Tensor | None:
    if tensor is None or not tensor.is_floating_point():
        return tensor
    # The oracle is contiguous: some channels-last kernels of PyTorch lose the variance to cancellation.
    leaf = tensor.detach().double().contiguous() if fp64 else tensor.detach()
    return leaf.requires_grad_(tensor.requires_grad)
