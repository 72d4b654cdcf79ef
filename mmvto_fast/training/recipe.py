"""Everything that describes a run, as one flat record. `docs/training.md` explains each key."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, get_args

from mmvto_fast.diffusion.loss import LossSpace
from mmvto_fast.formats import brief
from mmvto_fast.model.config import MAX_SIDE, PRESETS
from mmvto_fast.model.precision import PRECISIONS
from mmvto_fast.nn.execution import MODEL_BACKENDS, RECOMPUTE_LEVELS
from mmvto_fast.ops.quantize.api import QUANTIZE_MODES
from mmvto_fast.training.ema import EMA_PLACES
from mmvto_fast.training.optimizer import OPTIMIZERS
from mmvto_fast.training.parallel import PARALLEL_MODES

MICRO_BATCH_PIXELS = 1024 * 512  # in the default micro-batch
# Limits, far above real use. The batch's also bounds accumulation.
MAX_STEPS = 999_999_999  # in all stages together
MAX_STAGES = 100
MAX_BATCH = 2**16
MAX_MICRO_BATCH_PIXELS = 256 * MICRO_BATCH_PIXELS
MAX_PATH = 4096


def default_micro_batch(resolution: tuple[int, int]) -> int:
    return max(1, MICRO_BATCH_PIXELS // math.prod(resolution))


@dataclass(frozen=True)
class Stage:
    """Steps at one resolution. The next stage goes on with the same weights, optimiser state and average."""

    height: int
    width: int
    steps: int
    micro_batch: int | None = None  # in place of the recipe's

    def __post_init__(self) -> None:
        _check_fields(self)

    @property
    def resolution(self) -> tuple[int, int]:
        return self.height, self.width


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`settings.make_recipe` builds one from files and flags, and supplies the fields that have no default here."""

    # What is learnt.
    preset: str | None = None
    checkpoint: str | None = None
    data: str = "procedural"
    stages: tuple[Stage, ...]
    batch_size: int
    seed: int = 0
    loss: LossSpace = "epsilon"
    time_shift: float = 1.0
    condition_dropout: float = 0.1
    layout_dropout: float = 0.2
    optimizer: str = "adam"
    quantize: str = "none"
    learning_rate: float
    warmup_steps: int
    warmup_each_stage: bool = False
    clip: float = 1.0
    ema: str = "device"
    ema_decay: float = 0.9999

    # How it is computed. These change the result by rounding only.
    micro_batch: int | None = None
    backend: str = "auto"
    recompute: str = "cheap"
    precision: str = "auto"
    parallel: str = "ddp"
    compile: bool = False
    cuda_graphs: bool = True
    deterministic: bool = False
    workers: int | None = None

    # Saving and watching.
    save_every: int | None = None
    save_minutes: float = 30.0
    keep: int = 2
    max_skipped_steps: int = 10
    held_out_every: int = 1000
    held_out_samples: int
    sheet_every: int = 1000
    sheet_samples: int = 0
    tensorboard: bool = False

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.preset is None and self.checkpoint is None:
            raise ValueError("a recipe needs a preset or a checkpoint to start from")
        if self.steps > MAX_STEPS:
            raise ValueError(f"the stages must have at most {MAX_STEPS:,} steps together, got {self.steps:,}")
        if self.parallel == "fsdp" and (self.optimizer != "adam" or self.ema == "host"):
            raise ValueError("fsdp divides the optimiser's state and the EMA itself: use --optimizer adam --ema device")
        if self.optimizer == "adam8bit-bf16" and self.precision != "bf16":
            raise ValueError("adam8bit-bf16 keeps the weights in bf16, so it needs --precision bf16")

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def schedule(self) -> Iterator[tuple[Stage, range]]:
        """Each stage with its steps, which count from 1 through the whole run."""
        first = 1
        for stage in self.stages:
            yield stage, range(first, first + stage.steps)
            first += stage.steps

    def learning_rate_at(self, step: int) -> float:
        if self.warmup_each_stage:
            step -= max(steps.start for _, steps in self.schedule() if steps.start <= step) - 1
        return self.learning_rate * min(1.0, step / max(1, self.warmup_steps))

    def micro_batch_in(self, stage: Stage) -> int:
        return stage.micro_batch or self.micro_batch or default_micro_batch(stage.resolution)

    def stage_of(self, step: int) -> Stage:
        return next(stage for stage, steps in self.schedule() if step < steps.stop)


_Rule = tuple[str, Callable[[Any], bool]]


def _one_of(choices: Sequence[str]) -> _Rule:
    return f"one of {', '.join(choices)}", lambda value: value in choices


def _number(wanted: str, accepts: Callable[[float], bool]) -> _Rule:
    return f"a number {wanted}", lambda value: type(value) in (int, float) and accepts(value)


def _whole_number(least: int, most: int) -> _Rule:
    return f"a whole number from {least} to {most:,}", lambda value: type(value) is int and least <= value <= most


_RULES: dict[str, _Rule] = {
    "preset": _one_of(tuple(PRESETS)),
    "loss": _one_of(get_args(LossSpace)),
    "optimizer": _one_of(OPTIMIZERS),
    "ema": _one_of(EMA_PLACES),
    "backend": _one_of(MODEL_BACKENDS),
    "recompute": _one_of(RECOMPUTE_LEVELS),
    "quantize": _one_of(QUANTIZE_MODES),
    "precision": _one_of(PRECISIONS),
    "parallel": _one_of(PARALLEL_MODES),
    "ema_decay": _number("from 0 to under 1", lambda value: 0 <= value < 1),
    "stages": (
        f"[[stages]] tables, one or more and at most {MAX_STAGES}",
        lambda value: isinstance(value, Sized) and 0 < len(value) <= MAX_STAGES,
    ),
    "steps": _whole_number(1, MAX_STEPS),
    "seed": _whole_number(0, 2**128),
    "warmup_steps": _whole_number(0, 10**18),
    "workers": _whole_number(0, 256),
    "held_out_samples": _whole_number(0, 10**6),
    "sheet_samples": _whole_number(0, 256),
}
for _names, _rule in (
    ("checkpoint data", ("a path", lambda value: isinstance(value, str) and 0 < len(value) <= MAX_PATH)),
    (
        "warmup_each_stage compile cuda_graphs deterministic tensorboard",
        ("true or false", lambda value: isinstance(value, bool)),
    ),
    ("condition_dropout layout_dropout", _number("from 0 to 1", lambda value: 0 <= value <= 1)),
    ("time_shift learning_rate clip save_minutes", _number("above 0", lambda value: 0 < value <= sys.float_info.max)),
    ("height width", _whole_number(1, MAX_SIDE)),
    ("batch_size micro_batch", _whole_number(1, MAX_BATCH)),
    ("save_every keep max_skipped_steps held_out_every sheet_every", _whole_number(1, 10**18)),  # these cost nothing
):
    _RULES |= dict.fromkeys(_names.split(), _rule)


def check_setting(name: str, value: Any) -> None:
    wanted, accepts = _RULES[name]
    if not accepts(value):
        raise ValueError(f"{name} must be {wanted}, got {brief(value)}")


def _check_fields(record: Stage | Recipe) -> None:
    for name, value in vars(record).items():
        if value is not None or record.__dataclass_fields__[name].default is not None:
            check_setting(name, value)
