"""What every benchmark does before the clock starts: build the call that runs some passes, and check its results."""

import abc
import importlib
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor

from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.environment import free_bytes
from mmvto_fast.ops import BACKENDS

FORWARD, BACKWARD, BOTH = PASSES = ("forward", "backward", "forward+backward")
COMPILED = ("torch.compile", "flex")  # the peers that compile for seconds at each shape
# A peer may round more than we may. This is enough to catch one that computes something else.
PEER_ERROR_LIMIT = 5e-2

Function = Callable[..., Any]


class UnavailableError(ValueError):
    """A contender cannot run this case here."""


class WrongResultError(Exception):
    """A contender's result is not worth timing."""


class Trial(NamedTuple):
    """A call that has run once and was right, and the keywords for `timed_row`."""

    call: Callable[[], object]
    facts: dict[str, Any]


class Case(abc.ABC):
    """One op at one shape, dtype and layout. `str(case)` names it in the rows."""

    op: ClassVar[str]
    family: ClassVar[str]

    def contenders(self, device: torch.device) -> list[str]:
        """Our `auto` backend as "ours", each named one as "ours, NAME", and then the others."""
        return ["ours", *(f"ours, {name}" for name in BACKENDS[self.family]), *self.other_contenders(device)]

    def trial(self, contender: str, passes: str, device: torch.device) -> Trial:
        """Raises `UnavailableError` or `WrongResultError`."""
        if contender == "ours, triton" and device.type != "cuda":
            raise UnavailableError("it needs a GPU")  # the interpreter's time would say nothing
        self.require_room(contender, device)
        # A compiled backward pass that writes over its saved tensors could not be run twice.
        with torch._functorch.config.patch({"donated_buffer": False} if passes == BACKWARD else {}):
            call, facts = self.checked_call(contender, passes, device)
        names = {"op": self.op, "case": str(self), "passes": passes, "contender": contender}
        return Trial(call, names | facts | {"warm": True})

    def require_room(self, contender: str, device: torch.device) -> None:
        needed, free = self.bytes_needed(contender), free_bytes(device)
        if needed > free:
            raise UnavailableError(
                f"{self} needs about {needed / 2**30:,.1f} GiB to be checked and timed, "
                f"and {device} has {free / 2**30:,.1f} GiB free"
            )

    @abc.abstractmethod
    def other_contenders(self, device: torch.device) -> list[str]: ...

    @abc.abstractmethod
    def bytes_needed(self, contender: str) -> int:
        """An estimate from the shapes alone, with the check's copies."""

    @abc.abstractmethod
    def checked_call(self, contender: str, passes: str, device: torch.device) -> Trial:
        """The call, with the facts that are particular to this op."""


def requested_backend(contender: str) -> str:
    return contender.partition(", ")[2] or "auto"


def named_backend(contender: str, select: Callable[[str], str]) -> str:
    """The backend behind one of our contenders. `select` is the op's own choice, which raises if it cannot serve."""
    try:
        return select(requested_backend(contender))
    except ValueError as refusal:
        raise UnavailableError(str(refusal)) from refusal


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(str(error)) from error


def compiled(function: Function) -> Function:
    """Specialised to the shapes at hand, which is torch.compile at its fastest."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def random_tensors(shapes: Iterable[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device).to(dtype) for shape in shapes]


def output_gradient(out: Tensor, seed: int = 0) -> Tensor:
    """Noise in `out`'s layout. It is rounded to bf16, so that the oracle gets the same values."""
    generator = torch.Generator(out.device).manual_seed(seed + 1)
    noise = torch.randn(out.shape, generator=generator, device=out.device)
    return torch.empty_like(out).copy_(noise.bfloat16())


def timed_call(function: Function, inputs: Sequence[Tensor], passes: str) -> Callable[[], list[Tensor]]:
    """A call that returns the outputs, then after a backward pass the gradient of each input that requires one.

    The forward pass always records for backward, as it does in training.
    """

    def forward() -> list[Tensor]:
        result = function(*inputs)
        return list(result) if isinstance(result, tuple) else [result]

    if passes == FORWARD:
        return forward
    recorded = forward()
    gradients = [output_gradient(out, seed) for seed, out in enumerate(recorded)]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def backward(outputs: list[Tensor]) -> list[Tensor]:
        return [*outputs, *torch.autograd.grad(outputs, leaves, gradients, retain_graph=passes == BACKWARD)]

    return (lambda: backward(recorded)) if passes == BACKWARD else (lambda: backward(forward()))


def oracle_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float32 else torch.float32


def oracle_results(formula: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs and gradients in a wider dtype. Contiguous: some channels-last kernels of PyTorch lose digits."""
    wide = [x.detach().to(oracle_dtype(x.dtype)).contiguous().requires_grad_(x.requires_grad) for x in inputs]
    return [result.detach() for result in timed_call(formula, wide, BOTH)()]


def checked_error(contender: str, results: Sequence[Tensor], truth: Sequence[Tensor], dtype: torch.dtype) -> float:
    """The largest relative error. `truth` goes on to the gradients, which a forward pass's `results` lack."""
    limit = ERROR_LIMITS[dtype] if is_ours(contender) else PEER_ERROR_LIMIT
    errors = [relative_error(got, want) for got, want in zip(results, truth[: len(results)], strict=True)]
    for index, error in enumerate(errors):
        if not error <= limit:  # NaN too
            raise WrongResultError(f"result {index} of {contender} has an error of {error:.2g}, over {limit:g}")
    return max(errors)
