"""A training pass of diffusers' models after `accelerate`, beside eager PyTorch and torch.compile.

Each contender gets the memory format in which it is faster. "ours, contiguous" is what the one line gives by itself.
The pass is bf16 autocast on a GPU or a CPU with bf16 instructions, and fp32 on any other CPU.
"""

import functools
import gc
from typing import NamedTuple

import pytest
import torch

from benchmarks.diffusers_models import MODELS, build, inputs_for
from mmvto_fast import accelerate
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.timing import seconds_per_call
from mmvto_fast.environment import default_device
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.ops.norm.api import NORM

pytest.importorskip("diffusers")
ON_GPU = torch.cuda.is_available()
PRECISION = resolve_precision("auto", default_device())
# A sample for each 4 GiB of the card, rounded down to a power of two: 16 on an 80 GB card.
BATCH = 2 ** max(0, torch.cuda.mem_get_info()[1].bit_length() - 33) if ON_GPU else 1
FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


class Case(NamedTuple):
    model: str
    size: int
    batch: int = BATCH

    def __str__(self):
        return f"{self.model} {self.size}×{self.size} {PRECISION}, batch {self.batch}"


REAL = [Case("DDPM", 256), Case("SD UNet", 64 if ON_GPU else 32), Case("SD VAE", 256 if ON_GPU else 128)]
QUICK = REAL if ON_GPU else REAL[:1] if PRECISION == "bf16" else [Case("DDPM", 64)]
CASES = [
    pytest.param(case, id=str(case), marks=[] if case in QUICK else [pytest.mark.full])
    for case in dict.fromkeys(QUICK + REAL)
]


class Trial:
    """One model with its inputs. Contenders take turns on it, because two of the largest do not fit everywhere."""

    def __init__(self, case, device):
        torch.manual_seed(0)
        with device:
            self.model = build(*MODELS[case.model])
        randomize(self.model)
        self.device, self.inputs = device, inputs_for(self.model, case.batch, case.size)
        self.classes = {module: type(module) for module in self.model.modules()}
        self.call = self.model
        self.truth = self.results(autocast=False)

    def become(self, contender, layout):
        for module, kind in self.classes.items():
            module.__class__ = kind
        self.model.to(memory_format=FORMATS[layout])
        self.inputs[0] = self.inputs[0].contiguous(memory_format=FORMATS[layout])
        self.call = accelerate(self.model) if contender.startswith("ours") else self.model
        if contender == "torch.compile":
            torch.compiler.reset()
            self.call = torch.compile(self.model, dynamic=False)

    def output(self, autocast=PRECISION == "bf16"):
        with torch.autocast(self.device.type, torch.bfloat16, enabled=autocast):
            return self.call(*self.inputs).sample

    def loss(self):
        return self.output().float().square().mean()

    def step(self):
        self.model.zero_grad()
        self.loss().backward()

    def results(self, **options):
        """The output, and the first conv's gradient, which has come through every block."""
        self.model.zero_grad()
        output = self.output(**options)
        output.float().square().mean().backward()
        return output.detach(), next(self.model.parameters()).grad

    def errors(self):
        return [relative_error(got, want) for got, want in zip(self.results(), self.truth, strict=True)]

    def faster_layout(self, contender):
        def seconds(layout):
            self.become(contender, layout)
            self.step()
            return min(seconds_per_call(self.step, self.device) for _ in range(3 if ON_GPU else 1))

        return min(FORMATS, key=seconds)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@functools.lru_cache(maxsize=1)
def trial_for(case, device):
    """The trial, and the errors that it allows: twice eager's own in this precision, plus rounding."""
    gc.collect()
    trial = Trial(case, device)
    eager_errors = []
    for layout in FORMATS:
        trial.become("eager", layout)
        eager_errors.append(trial.errors())
    return trial, [2 * max(errors) + ERROR_LIMITS[torch.float32] for errors in zip(*eager_errors, strict=True)]


@pytest.mark.parametrize(
    "contender", ["ours", "ours, contiguous", "eager", pytest.param("torch.compile", marks=pytest.mark.full)]
)
def test_training_pass(measure, device, case, contender):
    trial, limits = trial_for(case, device)
    if contender == "torch.compile":
        layout = "channels-last"  # which Inductor gives its convs whatever it is handed
    else:
        layout = contender.partition(", ")[2] or trial.faster_layout(contender)
    trial.become(contender, layout)
    errors, facts = trial.errors(), {"memory_format": layout}
    if contender.startswith("ours"):
        assert all(error <= limit for error, limit in zip(errors, limits, strict=True)), (errors, limits)
        facts["backend"] = NORM.select("auto", trial.inputs[0])
    memory = measure_pass(trial.loss, device)
    measure(
        trial.step,
        op="diffusers",
        case=str(case),
        passes="forward+backward",
        contender=contender,
        rounds=7 if ON_GPU else 3,
        saved_bytes=memory.saved,
        peak_bytes=memory.peak,
        **facts,
    )
