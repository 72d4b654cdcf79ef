"""A run in its folder: starting or resuming it, recording its steps and saving it. Every rank makes every call."""

import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.bench.first_use import check_on_first_use
from mmvto_fast.data import ExampleDataset
from mmvto_fast.environment import environment
from mmvto_fast.formats import shortened
from mmvto_fast.model import storage
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.training import plausibility, run_folder, sheets
from mmvto_fast.training.checkpoints import Checkpoints, Damaged, Position
from mmvto_fast.training.learner import Learner
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import Recipe, Stage
from mmvto_fast.training.settings import check_continuation
from mmvto_fast.training.watching import Board, Display, Row, say

UPDATE_SECONDS = 60  # the longest that a rescue waits for this rank to finish its update


class Run:
    """Holds the folder's lock and the displays until `resources` closes."""

    def __init__(
        self,
        config: UDiTConfig,
        recipe: Recipe,
        folder: Path,
        ranks: Ranks,
        resume: bool,
        dataset_length: int,
        resources: ExitStack,
    ) -> None:
        self._config, self.recipe, self.folder, self.ranks = config, recipe, folder, ranks
        self._checkpoints = Checkpoints(folder / run_folder.CHECKPOINTS_FOLDER, ranks)
        steps, export = ranks.on_leader(lambda: self._claim(resume, resources))
        self.learner = Learner(config, recipe, ranks, initial_weights=None if steps else recipe.checkpoint)
        if steps:
            self.position = self._restore(steps, export, dataset_length)
        else:
            trained_on = storage.read_trained_on(recipe.checkpoint) if recipe.checkpoint else TrainedOn()
            self.position = Position(dataset_length=dataset_length, trained_on=trained_on)
        self.saved_step = step = self.position.step
        self.failed_trials = 0  # in a row
        self._newest_is_proven = False  # by a sound step from it
        self._has_diverged = False
        self._update: Any = None  # while one is under way, and for good if it fails: the event of its start
        self._updating = threading.Condition()
        self._updated = torch.get_device_module(ranks.device).Event()

        last = recipe.stages[-1]
        self.precision = resolve_precision(recipe.precision, ranks.device)
        samples = min(recipe.micro_batch_in(last), recipe.batch_size // ranks.count)
        ranks.on_each(lambda: check_on_first_use(self.learner.udit, last.resolution, samples, self.precision, self.say))
        facts = {
            "weights": "raw" if recipe.ema == "off" else "ema",
            "precision": self.precision,
            "ranks": ranks.count,
            "backends": self.learner.backends(last.resolution, samples),
            "environment": environment(ranks.device),
        }
        self._description = run_folder.describe(recipe, facts)
        self._watchers: list[Board | Display] = []
        if steps:
            export.setdefault("step", steps[-1] if export else 0)
            ranks.on_leader(lambda: storage.save_config(folder, config, self._description | export))
            self._set_aside_after(step, "damaged")
            if step < steps[-1] == export["step"] >= recipe.steps:
                raise ValueError(
                    f"the last checkpoint of the finished run in {folder} was damaged, and its {storage.WEIGHTS_FILE} "
                    f"is left as it is; --resume again trains on from step {step}"
                )
            self.say(f"resuming {folder} after step {step} of {recipe.steps}")
            if export["step"] <= step:  # a kill may have come between the checkpoint and its export
                self.export(folder)
        else:
            ranks.on_leader(lambda: storage.save_config(folder, config, self._description))
        ranks.on_leader(lambda: self._open_records(resources))

    @property
    def has_steps_to_save(self) -> bool:
        """An update that waits behind a rank which has failed never starts, and leaves the state whole."""
        is_in_doubt = self._has_diverged or self.position.skipped_in_a_row or self.failed_trials
        return self.position.step > self.saved_step and not (is_in_doubt or self._is_torn())

    @property
    def step_reached(self) -> int:
        """Counting one that the other ranks may go on to finish."""
        return self.position.step + (self._update is not None)

    def say(self, text: str) -> None:
        if self.ranks.is_leader:
            say(text)

    def announce_stage(self, number: int, stage: Stage, micro_batches: list[range]) -> None:
        backends = self.learner.backends(stage.resolution, len(micro_batches[0]))
        self.say(
            f"stage {number} of {len(self.recipe.stages)}: {stage.steps} steps at height {stage.height} and width "
            f"{stage.width}; batch {self.recipe.batch_size} (ranks {self.ranks.count}, micro-batch "
            f"{len(micro_batches[0])}); {self.precision} on {self.ranks.device.type}; "
            + ", ".join(f"{family} on {backend}" for family, backend in backends.items())
            + "; activations saved in 8 bits" * (self.recipe.quantize != "none")
            + "; matmuls in INT8" * (self.recipe.quantize == "all")
            + "; 8-bit Adam" * (self.recipe.optimizer != "adam")
            + "; bf16 weights" * (self.recipe.optimizer == "adam8bit-bf16")
        )

    def start_update(self, is_sound: Tensor, report: Tensor) -> Tensor:
        """Queue the update, which the device skips unless `is_sound`, and only then wait for the `report` on the host.

        So the device has work while the host reads it. `finish_step` or `cancel_step` must follow.
        """
        report, started = report.to("cpu", non_blocking=True), torch.get_device_module(self.ranks.device).Event()
        started.record()
        with self._updating:
            self._update = started
        self.learner.update(self.position.step + 1, is_sound)
        started.synchronize()
        return report

    def cancel_step(self) -> None:
        self._update = None

    def finish_step(self, is_sound: bool, seen: TrainedOn) -> None:
        """Count the step as done or as skipped."""
        position = self.position
        with self._updating:
            if is_sound:
                self.learner.update_average(position.step + 1)
                position.trained_on = position.trained_on and position.trained_on | seen
            position.step += 1
            position.skipped_in_a_row = 0 if is_sound else position.skipped_in_a_row + 1
            self._updated.record()
            self._update = None
            self._updating.notify()
        if is_sound and not self._newest_is_proven:
            self._newest_is_proven = True
            self.ranks.on_leader(lambda: self._checkpoints.prune(self.recipe.keep))

    def record(self, row: Row) -> None:
        if self.ranks.is_leader:
            self._metrics.append(row)
            for watcher in self._watchers:
                watcher.show(row)

    def passes_trial(self) -> bool:
        """To ask before a save: the last update may itself have ruined the weights."""
        step = self.position.step
        self.failed_trials = 0 if self.learner.passes_trial(step + 1) else self.failed_trials + 1
        if self.failed_trials:
            self.say(f"step {step} is not saved: a trial pass with its weights diverges")
        return not self.failed_trials

    def rescue(self, step: int, savers: Ranks) -> None:
        """Save `step` with no help from the main process group. Any thread may call it, and it does not raise."""
        device = torch.get_device_module(self.ranks.device)
        with self._updating:
            self._updating.wait_for(lambda: self.position.step >= step, UPDATE_SECONDS)
            if self.position.step == step and self.has_steps_to_save:
                try:
                    device.set_device(self.ranks.device)
                    self._updated.synchronize()
                    with device.stream(device.Stream()):  # the default one may be waiting for the rank that failed
                        self.save(savers)
                except Exception as error:
                    with suppress(OSError):
                        self.say(f"warning: while saving step {step}: {shortened(str(error))}")

    def fall_back(self) -> tuple[int, bool]:
        """After a divergence, set aside the checkpoints that have it in them.

        Returns the step to resume from, and whether even that is no use.
        """
        self._has_diverged = True
        if self._newest_is_proven or not self.saved_step:
            return self.saved_step, False
        for step in self.ranks.on_leader(self._checkpoints.steps)[-2::-1]:
            with suppress(Damaged):
                self._load(step, compare=False)
                if self.learner.passes_trial(step + 1):
                    self._set_aside_after(step, "diverged")
                    return step, False
        return self.saved_step, True

    def export(self, folder: Path, savers: Ranks | None = None) -> None:
        """Write a model that `UDiT.from_pretrained` loads."""
        weights, position = self.learner.exported_weights(), self.position
        stage = self.recipe.stage_of(position.step)
        facts = self._description | {
            "step": position.step,
            "resolution": {"height": stage.height, "width": stage.width},
        }
        (savers or self.ranks).on_leader(
            lambda: storage.save(folder, self._config, weights, facts, position.trained_on)
        )

    def write_sheet(self, dataset: ExampleDataset) -> None:
        """Of the weights that `export` would write. A sheet that cannot be made is no reason to end the run."""
        weights = self.learner.exported_weights()
        path = self.folder / run_folder.SHEETS_FOLDER / f"step-{self.position.step}.png"

        def attempt() -> None:
            try:
                sheets.write_sheet(path, self._config, weights, dataset, self.recipe, self.ranks.device)
            except Exception as error:
                say(f"warning: no sample sheet at step {self.position.step}: {shortened(str(error))}")

        self.ranks.on_leader(attempt)

    def save(self, savers: Ranks) -> None:
        step, checkpoints = self.position.step, Checkpoints(self.folder / run_folder.CHECKPOINTS_FOLDER, savers)
        if savers.is_leader:
            self._metrics.sync()
        checkpoints.save(self.learner.tensors(), self.position)
        previous_is_proven, self._newest_is_proven, self.saved_step = self._newest_is_proven, False, step
        if previous_is_proven:  # it stays until this one is proven too
            savers.on_leader(lambda: checkpoints.prune(max(2, self.recipe.keep)))
        if savers.group is None:  # gathering shards takes the main group; --resume then exports them
            self.export(self.folder, savers)
        self.say(f"saved step {step} in {self.folder}")

    def _is_torn(self) -> bool:
        try:
            return self._update is not None and self._update.query()
        except RuntimeError:  # the device is lost
            return True

    def _claim(self, resume: bool, resources: ExitStack) -> tuple[list[int], dict[str, Any]]:
        """The checkpoints' steps, and what `config.json` says of the exported weights."""
        resources.enter_context(run_folder.claimed(self.folder, resume))
        steps = self._checkpoints.steps()
        has_weights = (self.folder / storage.WEIGHTS_FILE).exists()
        if has_weights and not steps:
            raise ValueError(
                f"{self.folder} has weights but no checkpoint, and starting afresh would replace them; "
                f"give another --out, with --checkpoint {self.folder} to start from them"
            )
        if resume and (stored := run_folder.stored_settings(self.folder)):
            for change in check_continuation(Recipe(**stored), self.recipe, max(steps, default=0)):
                say(f"changing {change}")
        return steps, run_folder.export_facts(self.folder) if has_weights else {}

    def _restore(self, steps: list[int], export: dict[str, Any], dataset_length: int) -> Position:
        """Load the newest checkpoint that is whole."""
        faults = []
        for step in reversed(steps):
            try:
                position = self._load(step, compare=step == export.get("step", steps[-1]))
            except Damaged as damage:
                faults.append(f"{self._checkpoints.path(step)} is damaged: {damage}")
                continue
            if position.dataset_length != dataset_length:
                raise ValueError(
                    f"--resume needs the data that the run has used, which had {position.dataset_length} samples; "
                    f"{self.recipe.data} has {dataset_length}"
                )
            for fault in faults:
                self.say(f"warning: {fault}")
            return position
        raise ValueError(
            f"cannot resume: {faults[0]}; no older checkpoint is whole, and nothing was changed. "
            "Give another --out" + (f", with --checkpoint {self.folder} to start from its weights" if export else "")
        )

    def _load(self, step: int, compare: bool) -> Position:
        tensors = self.learner.tensors()
        position, has_checksums = self._checkpoints.load(step, tensors)
        if not has_checksums:
            self.ranks.on_each(lambda: plausibility.check_state(tensors, position))
            if compare:
                weights, path = self.learner.exported_weights(), self.folder / storage.WEIGHTS_FILE
                self.ranks.on_leader(lambda: plausibility.check_against_export(weights, path))
        return position

    def _set_aside_after(self, step: int, label: str) -> None:
        def move() -> None:
            for newer in self._checkpoints.steps():
                if newer > step:
                    say(f"the checkpoint of step {newer} is set aside as {self._checkpoints.set_aside(newer, label)}")

        self.ranks.on_leader(move)

    def _open_records(self, resources: ExitStack) -> None:
        step = self.position.step
        self._checkpoints.remove_partials()
        self._metrics = run_folder.MetricsFile(self.folder, step)
        if self.recipe.tensorboard:
            self._watchers.append(resources.enter_context(closing(Board(self.folder / "tensorboard", step))))
        self._watchers.append(resources.enter_context(Display(self.recipe)))
