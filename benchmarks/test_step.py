"""A whole training step: time against memory, for each recompute level and each way to run the reference.

It is checked by the gradients of all parameters, against the reference in fp32, or in fp64 if the step is in fp32.
"""

import functools
from dataclasses import dataclass

import torch

from benchmarks.model_case import ModelCase, compiled_for, memory_of, precision_for, training_pass
from benchmarks.suite import DEVICE, ON_GPU, PRECISION, suite
from mmvto_fast import UDiT, UDiTConfig
from mmvto_fast.bench.case import ORACLE, Trial
from mmvto_fast.model.config import PRESETS
from mmvto_fast.training.comparison import TrainingStep, fits, outfit_batches
from mmvto_fast.training.plan import Setup


@dataclass(frozen=True)
class StepCase(ModelCase):
    op, rounds = "training step", 5
    names = (
        *("ours, cheap", "ours, none", "ours, block", "ours, max", "ours, saved", "ours, all", "ours, no graphs"),
        *("eager", "eager, bf16 scores", "eager, checkpointed", "torch.compile", "torch.compile, checkpointed"),
        "torch.compile, graphs",
    )

    preset: str
    resolution: tuple[int, int]
    garments: int
    largest_batch: bool = False

    def __str__(self):
        size, batch = "×".join(map(str, self.resolution)), "largest batch" if self.largest_batch else "batch 1"
        return f"{self.preset} {size} {PRECISION}, {batch}, {self.garments} garments"

    def contenders(self, device):
        return [name for name in self.names if ON_GPU or "graphs" not in name]

    def architecture(self):
        return UDiT, UDiTConfig.preset(self.preset)

    def run(self, model, contender, passes, memory_format):
        def step_on(samples):
            batches = outfit_batches(self.garments, self.resolution, samples, 1, 0, DEVICE)
            if "compile" in contender:  # Inductor makes no CUDA graph of ops on the host
                batches = [(images, given._replace(present=given.present.to(DEVICE))) for images, given in batches]
            return TrainingStep(model, batches, precision_for(contender), cuda_graphs=contender != "ours, no graphs")

        step, samples, parameters = step_on(1), 1, list(model.parameters())
        _, results, _, memory = training_pass(compiled_for(contender, model), step.loss, {})
        del results["output 0"]  # a lone number's error is luck, and the gradients depend on all of the forward pass
        for parameter, moments in zip(parameters, adam_moments(self.preset), strict=True):
            first, second = (moment.as_strided(parameter.shape, parameter.stride()) for moment in moments)
            step.optimizer.state[parameter] = {"step": first.new_zeros(()), "exp_avg": first, "exp_avg_sq": second}
        if self.largest_batch:
            torch.cuda.empty_cache()
            samples, optimizer = (
                max(1, int(0.8 * torch.cuda.mem_get_info()[0] / memory()["peak_bytes"])),
                step.optimizer,
            )
            step = step_on(samples)
            step.optimizer = optimizer

        def call():
            step()
            model.zero_grad()

        for _ in range(3 * (ON_GPU and contender != ORACLE)):  # both kinds of CUDA graph are captured on a later call
            step.optimizer.param_groups[0]["lr"] = 0.0  # the other contenders are checked on these same weights
            call()
        facts = {"samples": samples, "backends": step.backends}
        return Trial(call, results, facts, functools.partial(memory_of, step.loss, parameters))


@functools.lru_cache(maxsize=1)
def adam_moments(preset):
    """The contenders share these too."""
    with torch.device("meta"):
        parameters = UDiT(PRESETS[preset]).parameters()
    return [torch.zeros((2, parameter.numel()), device=DEVICE) for parameter in parameters]


if ON_GPU:  # the largest preset whose reference fits
    SIZES = [(next(name for name in PRESETS if fits(Setup(PRESETS[name], (1024, 512)), DEVICE)), (1024, 512))]
else:  # nothing is tuned to the second
    SIZES = [("base", (512, 256)), ("base", (368, 272)), ("paper", (256, 128)), ("small", (1024, 512))]
CASES = [StepCase(*size, count, largest) for size in SIZES for largest in {False, ON_GPU} for count in (2, 3, 1)]


def is_quick(case, contender, passes):
    """A step takes seconds on a CPU, and compiling the model minutes."""
    if ON_GPU:
        return case.garments > 1 and not case.largest_batch and contender in ("ours, cheap", "eager")
    return case == StepCase("small", (1024, 512), 2) and contender in ("ours, cheap", "eager", "torch.compile")


test_training_step = suite(CASES, ["one sample's share"], is_quick)
