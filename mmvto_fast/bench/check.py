"""The project's one definition of a right result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Largest ‖got − want‖ / ‖want‖ on ordinary inputs.
ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# An error of this many epsilons is rounding, however lucky plain PyTorch was. fp32 gets more because it also
# accumulates in fp32, so the order of a sum shows; the 16-bit types accumulate in fp32 and round once.
_FLOOR_EPSILONS = {torch.float32: 4.0, torch.float16: 0.5, torch.bfloat16: 0.5}

FORWARD, BACKWARD, BOTH = PASSES = ("forward", "backward", "forward+backward")
Function = Callable[..., Tensor | tuple[Tensor, ...]]
Results = dict[str, Tensor]  # the outputs, then the gradients


@dataclass(frozen=True)
class Accuracy:
    """One result's error against the oracle, beside that of plain PyTorch in the same dtype."""

    name: str
    error: float
    plain_error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.3g}, limit {self.limit:.3g} (plain PyTorch: {self.plain_error:.3g})"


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


def require_accuracy(accuracies: list[Accuracy]) -> None:
    """Raise an AssertionError that lists every result over its limit."""
    if failures := [str(accuracy) for accuracy in accuracies if not accuracy.passed]:
        raise AssertionError("\n".join(failures))


def output_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Seeded noise like each output. It is rounded to bf16, so that every dtype gets the same values."""
    generator = torch.Generator(outputs[0].device).manual_seed(1)
    noises = [torch.randn(out.shape, generator=generator, device=out.device) for out in outputs]
    return [torch.empty_like(out).copy_(noise.bfloat16()) for out, noise in zip(outputs, noises, strict=True)]


def run_passes(
    forward: Function,
    leaves: Mapping[str, Tensor],
    passes: str = BOTH,
    incoming: Callable[[Sequence[Tensor]], Sequence[Tensor]] = output_gradients,
) -> tuple[Callable[[], object], Results]:
    """A call that runs the passes of `forward()` again, and the results of their first run.

    The forward pass always records for backward, as it does in training.
    """

    def outputs() -> tuple[Tensor, ...]:
        result = forward()
        return result if isinstance(result, tuple) else (result,)

    recorded = outputs()
    results = {f"output {index}": out.detach() for index, out in enumerate(recorded)}
    if passes == FORWARD or not leaves:
        return forward, results
    wanted, grads = list(leaves.values()), incoming(recorded)

    def backward(outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(outputs, wanted, grads, retain_graph=passes != BOTH, materialize_grads=True)

    results |= {f"grad of {name}": grad for name, grad in zip(leaves, backward(recorded), strict=True)}
    return (lambda: backward(outputs())) if passes == BOTH else (lambda: backward(recorded)), results
