"""The training loop: stages, steps, and when to measure, save and stop."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from mmvto_fast.data import ExampleDataset, FileDataset, NoSuchSplit, open_dataset
from mmvto_fast.formats import shortened
from mmvto_fast.model import storage
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.training import draws, run_folder
from mmvto_fast.training.held_out import HELD_OUT_TIMES, held_out_loss
from mmvto_fast.training.learner import as_trained_on, is_sound
from mmvto_fast.training.loader import Loaded, Request, load, micro_batch_positions
from mmvto_fast.training.memory_advice import advising_on_memory
from mmvto_fast.training.profiling import traced
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import MAX_MICRO_BATCH_PIXELS, Recipe, Stage
from mmvto_fast.training.rescue import saving_on_failure
from mmvto_fast.training.run import Run
from mmvto_fast.training.settings import model_config
from mmvto_fast.training.signals import caught_signals
from mmvto_fast.training.throughput import peak_tflops, training_flops
from mmvto_fast.training.watching import peak_memory_gib, say

MAX_WORKERS = 8  # by default, for each rank
PROFILED_STEP = 3  # of those that this command runs; the first ones allocate and compile
# Corrupt samples are no longer rare when there are this many, and they are this share of all that were read.
MANY_BAD_SAMPLES, LARGE_BAD_SHARE = 20, 0.2


class Outcome(NamedTuple):
    step: int  # the last one done, which is saved
    signal: int = 0  # that stopped the run, if one did


def train(
    recipe: Recipe,
    out: Path,
    ranks: Ranks,
    *,
    resume: bool = False,
    max_seconds: float = math.inf,
    stop_at: int | None = None,
    profile: bool = False,
) -> Outcome:
    """Run `recipe` in the folder `out`, to its end or until a signal, `max_seconds` or the step `stop_at`."""
    deadline = time.monotonic() + max_seconds
    if recipe.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # Whatever can be wrong with the input is found before the folder is made.
    config = ranks.on_leader(lambda: _model_config(recipe, out))
    for stage in recipe.stages:
        config.check_resolution(*stage.resolution)
        samples = len(micro_batch_positions(recipe.batch_size, recipe.micro_batch_in(stage), ranks)[0])
        if samples * math.prod(stage.resolution) > MAX_MICRO_BATCH_PIXELS:
            raise ValueError(
                f"a micro-batch must have at most {MAX_MICRO_BATCH_PIXELS:,} pixels, got {samples} samples at "
                f"{stage.height}x{stage.width}; lower --micro-batch"
            )
    if recipe.tensorboard and not find_spec("tensorboard"):
        raise ValueError("--tensorboard needs TensorBoard: pip install 'mmvto_fast[tensorboard]'")
    data = [_open_data(recipe, stage, ranks) for stage in recipe.stages]
    with ExitStack() as resources:
        signals = resources.enter_context(caught_signals())
        with advising_on_memory(recipe, recipe.stages[0], ranks):
            run = Run(config, recipe, out, ranks, resume, len(data[0].training), resources)
        last = min(recipe.steps, stop_at or recipe.steps)
        traced_step = min(run.position.step + PROFILED_STEP, last) if profile and ranks.is_leader else None
        with saving_on_failure(run):
            return _Loop(run, signals, deadline, last, traced_step).run_stages(data)


def _model_config(recipe: Recipe, out: Path) -> UDiTConfig:
    """A run that has saved no longer needs the folder of its first weights."""
    if any((out / run_folder.CHECKPOINTS_FOLDER).glob("step-*")):
        return storage.read_config(out)
    return model_config(recipe.preset, recipe.checkpoint)


class _Data(NamedTuple):
    training: ExampleDataset
    held_out: ExampleDataset | None = None
    remark: str | None = None  # on why there is no held-out loss


def _open_data(recipe: Recipe, stage: Stage, ranks: Ranks) -> _Data:
    training = open_dataset(recipe.data, stage.resolution, "train", recipe.seed)
    if isinstance(training, FileDataset) and training.objection_to_training:
        raise ValueError(training.objection_to_training)
    if not recipe.held_out_samples:
        return _Data(training)
    held_out = remark = None
    try:
        held_out = open_dataset(recipe.data, stage.resolution, "test_paired")
    except NoSuchSplit:
        remark = "the data has no test_paired split, so there is no held-out loss"
    except (ValueError, OSError) as error:
        remark = f"warning: there is no held-out loss: {shortened(str(error))}"
    remark = next(filter(None, ranks.on_each(lambda: remark)), None)
    return _Data(training, None if remark else held_out, remark)


class _Report(NamedTuple):
    """What the ranks tell each other once a step. Acting on the pooled report only, they all act alike."""

    loss: float
    gradient_norm: float
    bad_samples: float
    garments: float
    data_wait_seconds: float
    peak_memory_gib: float
    signal: float
    out_of_time: float
    save_is_due: float
    has_data: float  # 0 if the loader failed, and in the row of a rank that never reported


class _Loop:
    def __init__(self, run: Run, signals: list[int], deadline: float, last: int, traced_step: int | None) -> None:
        self.run, self.recipe, self.ranks = run, run.recipe, run.ranks
        self.signals, self.deadline, self.last, self.traced_step = signals, deadline, last, traced_step
        self.last_save = time.monotonic()
        self.save_is_owed = False
        self.samples = self.bad_samples = 0
        self.known_faults: set[str] = set()

    def run_stages(self, data: list[_Data]) -> Outcome:
        for number, (stage, steps) in enumerate(self.recipe.schedule(), 1):
            remaining = range(max(steps.start, self.run.position.step + 1), steps.stop)
            with advising_on_memory(self.recipe, stage, self.ranks):
                if (
                    remaining
                    and not self._has_arrived()
                    and (outcome := self._run_stage(number, stage, data[number - 1], remaining, end=steps[-1]))
                ):
                    return outcome
        return Outcome(self.run.position.step)

    def _run_stage(self, number: int, stage: Stage, data: _Data, steps: range, end: int) -> Outcome | None:
        """Returns an outcome if the run is to stop early."""
        recipe, run = self.recipe, self.run
        dataset, held_out, remark = data
        micro_batches = micro_batch_positions(recipe.batch_size, recipe.micro_batch_in(stage), self.ranks)
        run.announce_stage(number, stage, micro_batches)
        if remark:
            run.say(remark)
        requests = self._requests(steps, micro_batches, len(dataset))
        with closing(load(dataset, requests, self._workers(), self.ranks.device)) as loaded:
            for step in steps:
                with ExitStack() as watching:
                    if step == self.traced_step:
                        watching.enter_context(run.learner.launching_plainly())
                        watching.enter_context(traced(run.folder / f"trace-{step}.json", run.learner.udit))
                    report, row = self._step(step, number, micro_batches, loaded)
                try:
                    if held_out and (step % recipe.held_out_every == 0 or step == end):
                        row |= self._held_out_row(held_out)
                finally:
                    run.record(row)
                data_is_bad = self.bad_samples >= max(MANY_BAD_SAMPLES, LARGE_BAD_SHARE * self.samples)
                stops = report.signal or report.out_of_time
                self.save_is_owed |= bool(stops or data_is_bad or report.save_is_due or step in (end, self.last))
                self._save_if_owed(number, ends_stage=step == end)
                if self.save_is_owed or (run.position.skipped_in_a_row and step != end):
                    continue  # a stop waits too, for a sound step or for the divergence to end the run
                if data_is_bad:
                    raise ValueError(
                        f"{self.bad_samples} of {self.samples} samples were bad; run check-data, then resume"
                    )
                if stops:
                    run.say(f"stopped by {signal.Signals(int(report.signal)).name if report.signal else '--max-time'}")
                    return Outcome(step, int(report.signal))
                if recipe.sheet_samples and (step % recipe.sheet_every == 0 or step == end):
                    run.write_sheet(held_out or dataset)
                if self._has_arrived():
                    break
        return None

    def _has_arrived(self) -> bool:
        return self.run.saved_step >= self.last

    def _save_if_owed(self, stage_number: int, ends_stage: bool) -> None:
        """A save waits out skipped steps. At the end of a stage no step follows, so the trial pass alone decides."""
        recipe, run, position = self.recipe, self.run, self.run.position
        skipped = position.skipped_in_a_row
        if skipped >= recipe.max_skipped_steps:
            self._diverged(f"the gradients were not finite, or the loss had exploded, in {skipped} steps in a row")
        if not self.save_is_owed or (skipped and not ends_stage):
            return
        if run.passes_trial():
            if ends_stage and position.step < recipe.steps:  # first, as a resumed run would not come back to it
                run.export(run.folder / f"stage-{stage_number}")
            run.save(self.ranks)
            self.last_save, self.save_is_owed = time.monotonic(), False
        elif position.step == recipe.steps or run.failed_trials >= recipe.max_skipped_steps:
            self._diverged("the weights diverged")

    def _diverged(self, symptom: str) -> NoReturn:
        """The advice must work, so the checkpoint that it resumes from must be one that can train."""
        run, recipe = self.run, self.recipe
        step, resumed, is_hopeless = run.position.step, *run.fall_back()
        slower = f"a lower --learning-rate than {recipe.learning_rate:g}"
        advice = f"resume with {slower}, which {f'goes on from step {resumed}' if resumed else 'starts afresh'}"
        if is_hopeless:
            advice = f"no checkpoint gives a sound step, so start again in another --out with {slower}"
        if run.precision != "fp32":
            advice += "; if bf16 is the cause, resume with --precision fp32"
        raise ValueError(f"{symptom}, up to step {step}; {advice}")

    def _requests(self, steps: range, micro_batches: list[range], length: int) -> Iterator[list[Request]]:
        for step in steps:
            for positions in micro_batches:
                numbers = [(step - 1) * self.recipe.batch_size + position for position in positions]
                yield [Request(draws.sample_index(self.recipe.seed, number, length), number) for number in numbers]

    def _workers(self) -> int:
        if self.recipe.workers is not None:
            return self.recipe.workers
        spare_cores = len(os.sched_getaffinity(0)) // self.ranks.per_node - 1
        return 0 if self.ranks.device.type == "cpu" else max(1, min(MAX_WORKERS, spare_cores))

    def _step(
        self, step: int, stage_number: int, micro_batches: list[range], loaded: Iterator[Loaded]
    ) -> tuple[_Report, dict[str, Any]]:
        recipe, run, device, start = self.recipe, self.run, self.ranks.device, time.perf_counter()
        loss, norm, seen, faults, failure, garments, waited = run.learner.gradients(step, micro_batches, loaded)
        self._warn_of(faults, "skipping a sample")
        now = time.monotonic()
        is_due = now - self.last_save >= 60 * recipe.save_minutes or step % (recipe.save_every or recipe.steps) == 0
        requests = max(self.signals, default=0), now >= self.deadline, is_due, failure is None
        on_host = torch.tensor([len(faults), garments, waited, peak_memory_gib(device), *requests])
        table = self.ranks.pooled(torch.cat([torch.stack([loss, norm]), on_host.to(device, non_blocking=True), seen]))
        pooled = _pooled(table)
        sound = is_sound(pooled[0], pooled[1]) & (pooled[len(_Report._fields) - 1] > 0)
        pooled = run.start_update(sound, torch.cat([pooled, sound[None]]))  # the step's one wait
        numbers, seen, updated = pooled.split([len(_Report._fields), len(seen), 1])
        report = _Report(*numbers.tolist())
        if not report.has_data:
            run.cancel_step()
            failure = next(filter(None, self.ranks.on_each(lambda: failure)))
            if run.has_steps_to_save and run.passes_trial():
                run.save(self.ranks)
            raise ValueError(failure)
        run.finish_step(bool(updated), as_trained_on(seen))

        self.samples += recipe.batch_size
        self.bad_samples += int(report.bad_samples)
        seconds, resolution = time.perf_counter() - start, recipe.stage_of(step).resolution
        tflops = training_flops(run.learner.udit.config, resolution, recipe.batch_size, int(report.garments)) / 1e12
        peak = peak_tflops(device, run.precision)
        return report, {
            "step": step,
            "stage": stage_number,
            "loss": _finite(report.loss),
            "gradient_norm": _finite(report.gradient_norm),
            "learning_rate": recipe.learning_rate_at(step),
            "skipped": not updated,
            "bad_samples": int(report.bad_samples),
            "seconds": seconds,
            "images_per_second": recipe.batch_size / seconds,
            "tflops_per_second": tflops / seconds,
            "mfu": peak and tflops / seconds / (peak * self.ranks.count),
            "data_wait_seconds": report.data_wait_seconds,
            "peak_memory_gib": report.peak_memory_gib,
        }

    def _held_out_row(self, dataset: ExampleDataset) -> dict[str, Any]:
        recipe, model = self.recipe, self.run.learner.udit
        losses, faults = held_out_loss(model, dataset, recipe.held_out_samples, recipe.precision, self.ranks)
        self._warn_of(faults, "in the held-out loss")
        by_time = {str(t): _finite(loss) for t, loss in zip(HELD_OUT_TIMES, losses, strict=True)}
        return {"held_out_loss": _finite(fmean(losses)), "held_out_by_t": by_time}

    def _warn_of(self, faults: list[str], context: str) -> None:
        for fault in faults:
            if fault not in self.known_faults:
                self.known_faults.add(fault)
                say(f"warning: {context}: {shortened(fault)}")


def _pooled(table: Tensor) -> Tensor:
    """From each rank's report, and what it has seen, to one for them all."""
    pooled, column = table.amax(0), _Report._fields.index
    pooled[column("loss")] = table[:, column("loss")].mean()
    pooled[column("has_data")] = table[:, column("has_data")].amin()
    for name in ("bad_samples", "garments"):
        pooled[column(name)] = table[:, column(name)].sum()
    return pooled


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
