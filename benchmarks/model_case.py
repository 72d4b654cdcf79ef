"""What the cases of whole models and blocks share. They run in the precision that training would use here."""

import abc
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.suite import DEVICE, DTYPE, ON_GPU, PRECISION
from mmvto_fast.bench.case import ORACLE, Case, Trial, UnavailableError, quantize_mode
from mmvto_fast.bench.check import run_passes
from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS, Switchable
from mmvto_fast.training.comparison import MEMORY_FORMATS

_CHECKED_VALUES = 2**14  # of each parameter's gradient, evenly spaced


class ModelCase(Case):
    """All contenders share one set of random weights, so that the largest models fit side by side."""

    ordinary, dtype = False, DTYPE
    names: tuple[str, ...]  # of the contenders
    our_formats = ("contiguous",)

    @abc.abstractmethod
    def architecture(self) -> tuple:
        """A function that builds the model, then its arguments."""

    @abc.abstractmethod
    def run(self, model: nn.Module, contender: str, passes: str, memory_format: torch.memory_format) -> Trial: ...

    def contenders(self, device: torch.device) -> tuple[str, ...]:
        return self.names

    def memory_formats(self, contender: str) -> tuple[str, ...]:
        if "compile" in contender:
            return ("channels-last",)  # which Inductor gives its convs whatever it is handed
        return self.our_formats if is_ours(contender) else tuple(MEMORY_FORMATS)

    def start(self, contender: str, passes: str, device: torch.device) -> Iterator[Trial]:
        for name in self.memory_formats(contender):
            model = _sharing(_weights(*self.architecture())[name], lambda parameter: True)
            if contender == ORACLE and PRECISION == "fp32":
                model = copy.deepcopy(model).double()
            if isinstance(model, Switchable):
                model.configure(backend="auto" if is_ours(contender) else "reference", recompute=_level(contender))
                model.configure(quantize=quantize_mode(contender))
            with _attention_for(contender):
                call, results, facts, memory = self.run(model, contender, passes, MEMORY_FORMATS[name])
            call, memory = map(_attention_for(contender), (call, memory))
            yield Trial(call, results, facts | {"memory_format": name}, memory)


def precision_for(contender: str) -> str:
    return "fp32" if contender == ORACLE else PRECISION


def compiled_for(contender: str, model: nn.Module) -> nn.Module:
    if "compile" in contender:
        model.compile(dynamic=False, mode="reduce-overhead" if contender.endswith("graphs") else None)
    return model


def training_pass(model: nn.Module, forward: Callable[[], Tensor], inputs: dict[str, Tensor]) -> Trial:
    """Its results are the output, each input's gradient, and the parameters' gradients as one vector."""
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    call, results = run_passes(forward, inputs | parameters)
    grads = [results.pop(f"grad of {name}").flatten() for name in parameters]
    results["grad of the parameters"] = torch.cat([grad[:: len(grad) // _CHECKED_VALUES | 1] for grad in grads])
    return Trial(call, results, {}, functools.partial(memory_of, forward, [*inputs.values(), *parameters.values()]))


def memory_of(forward: Callable[[], Tensor], leaves: list[Tensor]) -> dict[str, int]:
    """Of the activations: the gradients are there beforehand."""
    for leaf in leaves:
        leaf.grad = torch.zeros_like(leaf)
    memory = measure_pass(lambda: forward().sum(), DEVICE)
    for leaf in leaves:
        leaf.grad = None
    return memory.facts()


def _level(contender: str) -> str:
    if contender == ORACLE or contender.endswith("checkpointed"):
        return "block"
    level = contender.rpartition(", ")[2]
    return level if level in RECOMPUTE_LEVELS else "cheap"


def _sharing(model: nn.Module, is_shared: Callable[[Tensor], bool]) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters() if is_shared(parameter)})


@functools.lru_cache(maxsize=1)
def _weights(build: Callable[..., nn.Module], *arguments: object) -> dict[str, nn.Module]:
    """The model in each memory format."""
    torch.manual_seed(0)
    with DEVICE:
        randomize(model := build(*arguments))
    other = _sharing(model, lambda parameter: parameter.dim() != 4)
    for weight in (parameter for parameter in other.parameters() if parameter.dim() == 4):  # `to` refuses a 3-D conv
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return {"contiguous": model, "channels-last": other}


@contextlib.contextmanager
def _attention_for(contender: str) -> Iterator[None]:
    """SDPA's math backend with bf16 scores is less exact than the flash kernel, and on some CPUs faster."""
    if not contender.endswith("bf16 scores"):
        yield
        return
    if ON_GPU or PRECISION != "bf16":
        raise UnavailableError("only a CPU with bf16 instructions gains from it")
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
