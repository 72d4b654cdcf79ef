"""A case is some work that several contenders can do. None is timed until its results have been checked.

Contenders go by name: "ours" is our `auto` backend, "ours, NAME" is a named one, and any other is a peer. One of
ours may end in a `quantize` mode, as "ours, saved" and "ours, triton, all" do.
"""

import abc
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.bench.check import BOTH, PASSES, Accuracy, Function, Results, judge, run_passes
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.environment import free_bytes
from mmvto_fast.ops.dispatch import Family
from mmvto_fast.ops.quantize.api import QUANTIZE_MODES
from mmvto_fast.ops.tensors import dtype_name
from mmvto_fast.ops.torch_internals import retaining_compiled_graphs

ORACLE = "oracle"  # runs a case as "eager" does, in a wider dtype
COMPILED = ("torch.compile", "flex")  # the peers that compile for seconds at each shape
MAX_FLOPS = 10**15
# A peer may round more than we may. This is enough to catch one that computes something else.
_PEER_ALLOWANCE = 5e-2
_EIGHT_BIT_ALLOWANCES = {"none": 0.0, "saved": 1e-2, "all": 8e-2}  # these modes are approximate by design
# From this many values up fp64 is slow, and fp32 is the oracle of the 16-bit dtypes.
_FP32_ORACLE_VALUES = 2**20


class UnavailableError(ValueError):
    """A contender cannot run this case here."""


class WrongResultError(Exception):
    """A contender's result is not worth timing."""

    def __init__(self, accuracy: Accuracy) -> None:
        super().__init__(accuracy)
        self.accuracy = accuracy


def quantize_mode(contender: str) -> str:
    mode = contender.rpartition(", ")[2]
    return mode if mode in QUANTIZE_MODES else "none"


class Trial(NamedTuple):
    """A contender's call, which has run once."""

    call: Callable[[], object]
    results: Results
    facts: dict[str, Any]  # for its row
    memory: Callable[[], dict[str, int]] = dict  # measures more of them


class Case(abc.ABC):
    """`op` and `str(case)` name it in the rows. Equal cases have equal inputs."""

    op: ClassVar[str]
    ordinary: ClassVar[bool] = True  # as `judge` takes it
    dtype: torch.dtype

    @abc.abstractmethod
    def start(self, contender: str, passes: str, device: torch.device) -> Iterator[Trial]:
        """A trial for each setting that could be the contender's fastest, the most exact first."""

    def work(self, passes: str) -> dict[str, float]:
        """The useful `flops` or the `least_bytes` of a call, the same for every contender."""
        return {}

    def as_run_by(self, contender: str) -> "Case":
        """For a contender that takes other inputs, or computes another formula."""
        return self

    def allowance(self, contender: str) -> float:
        """The error that it may have beyond the project's rule."""
        return _EIGHT_BIT_ALLOWANCES[quantize_mode(contender)] if is_ours(contender) else _PEER_ALLOWANCE

    def reference(self, contender: str, device: torch.device) -> Results:
        """The results of "eager" or of `ORACLE`."""
        return next(self.start(contender, BOTH, device)).results

    def trials(self, contender: str, passes: str, device: torch.device) -> list[Trial]:
        """Those of `start`, checked. Raises `UnavailableError` or `WrongResultError`."""
        torch.backends.cudnn.allow_tf32 = False  # or an fp32 conv keeps 10 bits, the oracle's too
        case, checked = self.as_run_by(contender), []
        names = {"op": self.op, "case": str(self), "passes": passes, "contender": contender}
        for trial in case.start(contender, passes, device):
            plain, truth = _baseline(case, device)
            judged = [judge(n, x, plain[n], truth[n], self.dtype, self.ordinary) for n, x in trial.results.items()]
            judged = [replace(accuracy, limit=accuracy.limit + case.allowance(contender)) for accuracy in judged]
            worst = max(judged, key=lambda accuracy: (not accuracy.passed, accuracy.error / accuracy.limit))
            if not worst.passed:
                raise WrongResultError(worst)
            facts = names | trial.facts | {"error": worst.error, "error_limit": worst.limit}
            checked.append(trial._replace(results={}, facts=facts))
        return checked


@functools.lru_cache(maxsize=1)
def _baseline(case: Case, device: torch.device) -> tuple[Results, Results]:
    return case.reference("eager", device), case.reference(ORACLE, device)


@dataclass(frozen=True)
class OpCase(Case):
    """One op on random inputs, of which the first has `shape`."""

    family: ClassVar[Family[Any]]
    passes: ClassVar[tuple[str, ...]] = PASSES

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        return f"{'×'.join(map(str, self.shape))} {dtype_name(self.dtype)}"

    @abc.abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the inputs, by name."""

    @abc.abstractmethod
    def formula(self, *inputs: Tensor) -> Any: ...

    @abc.abstractmethod
    def fused(self, backend: str, *inputs: Tensor) -> Any: ...

    @property
    def form(self) -> str:
        """Which of its family's calls it is."""
        return ""

    @property
    def table_form(self) -> str:
        """As the auto table knows the call."""
        return self.form

    def backend(self, requested: str, device: torch.device) -> str:
        return self.family.select(requested, self.like(device), self.form)

    def stored(self, name: str, values: Tensor) -> Tensor:
        """An input made of standard normal `values`, in the memory format of this case."""
        return values

    def contenders(self, device: torch.device) -> list[str]:
        return ["ours", *(f"ours, {name}" for name in self.family.names), "eager", "torch.compile"]

    def peer(self, contender: str, inputs: Results) -> Function:
        return compiled(self.formula) if contender == "torch.compile" else self.formula

    def like(self, device: torch.device) -> Tensor:
        """A stand-in for the first input that takes no memory."""
        return torch.empty((), dtype=self.dtype, device=device).expand(self.shape)

    def backend_facts(self, requested: str, device: torch.device) -> dict[str, str]:
        if requested == "triton" and device.type != "cuda":
            raise UnavailableError("it needs a GPU")  # the interpreter says nothing of the compiled kernels
        try:
            return {"backend": self.backend(requested, device)}
        except ValueError as refusal:
            raise UnavailableError(str(refusal)) from refusal

    @property
    def oracle_dtype(self) -> torch.dtype:
        is_slow = self.dtype.itemsize == 2 and math.prod(self.shape) >= _FP32_ORACLE_VALUES
        return torch.float32 if is_slow else torch.float64

    def bytes_needed(self, contender: str) -> int:
        """An estimate from the shapes. The oracle's two passes are the peak."""
        return 12 * self.oracle_dtype.itemsize * sum(map(math.prod, self.shapes().values()))

    def require_room(self, contender: str, device: torch.device) -> None:
        needed, free = self.bytes_needed(contender) / 2**30, free_bytes(device) / 2**30
        if needed > free:
            raise UnavailableError(
                f"{self} needs about {needed:,.1f} GiB to be checked and timed, and {device} has {free:,.1f} GiB free"
            )
        if (flops := self.work(BOTH).get("flops", 0)) > MAX_FLOPS:
            raise UnavailableError(f"{self} takes {flops:.0e} FLOPs a call, and the limit is {MAX_FLOPS:.0e}")

    def inputs(self, device: torch.device) -> Results:
        return {name: tensor.detach() for name, tensor in _inputs(self, device).items()}

    def leaves(self, inputs: Results, passes: str) -> Results:
        """The inputs whose gradients these passes compute."""
        return inputs

    def start(self, contender: str, passes: str, device: torch.device) -> Iterator[Trial]:
        self.require_room(contender, device)
        name = contender.partition(", ")[2].partition(", ")[0]
        requested = name if name in self.family.names else "auto"
        facts: dict[str, Any] = self.backend_facts(requested, device) if is_ours(contender) else {}
        inputs = self.inputs(device)
        if contender == ORACLE:  # contiguous: some channels-last kernels of PyTorch lose the variance to cancellation
            inputs = {name: tensor.to(self.oracle_dtype).contiguous() for name, tensor in inputs.items()}
        leaves = {name: leaf.requires_grad_() for name, leaf in self.leaves(inputs, passes).items()}
        function = functools.partial(self.fused, requested) if is_ours(contender) else self.peer(contender, inputs)
        with retaining_compiled_graphs(contender in COMPILED and passes != BOTH):
            call, results = run_passes(functools.partial(function, *inputs.values()), leaves, passes)
        yield Trial(call, results, facts | self.work(passes))


@functools.lru_cache(maxsize=2)
def _inputs(case: OpCase, device: torch.device) -> Results:
    normal = functools.partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    return {name: case.stored(name, normal(shape)).to(case.dtype) for name, shape in case.shapes().items()}


def compiled(function: Any) -> Any:
    """Specialised to the shapes at hand, which is torch.compile at its fastest."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def optional_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(str(error)) from error
