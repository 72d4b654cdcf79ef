"""A run in its folder: starting or resuming it, recording its steps and saving it. Every rank makes every call."""

from contextlib import ExitStack, closing
from pathlib import Path

import torch

from mmvto_fast.data import ExampleDataset
from mmvto_fast.environment import environment
from mmvto_fast.model import storage
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.precision import resolve_precision
from mmvto_fast.training import run_folder, sheets
from mmvto_fast.training.checkpoints import Checkpoints, Position
from mmvto_fast.training.learner import Learner
from mmvto_fast.training.ranks import Ranks
from mmvto_fast.training.recipe import Recipe, Stage
from mmvto_fast.training.settings import check_continuation, model_config
from mmvto_fast.training.watching import Board, Display, Row, say


class Run:
    """Holds the folder's lock and the displays until `resources` closes."""

    def __init__(
        self, recipe: Recipe, folder: Path, ranks: Ranks, resume: bool, dataset_length: int, resources: ExitStack
    ) -> None:
        self.recipe, self.folder, self.ranks = recipe, folder, ranks
        self._checkpoints = Checkpoints(folder / run_folder.CHECKPOINTS_FOLDER, ranks)
        self._config = ranks.on_leader(lambda: self._read_config(resume))
        self.position = ranks.on_leader(lambda: self._claim(resume, dataset_length, resources))
        step = self.position.step
        self.learner = Learner(self._config, recipe, ranks, initial_weights=None if step else recipe.checkpoint)
        if step:
            self._checkpoints.load(step, self.learner.tensors())
            self.say(f"resuming {folder} after step {step} of {recipe.steps}")

        last = recipe.stages[-1]
        self._precision = resolve_precision(recipe.precision, ranks.device)
        facts = {
            "weights": "raw" if recipe.ema == "off" else "ema",
            "precision": self._precision,
            "ranks": ranks.count,
            "backends": self.learner.backends(
                last.resolution, min(recipe.micro_batch_in(last), recipe.batch_size // ranks.count)
            ),
            "environment": environment(ranks.device),
        }
        self._description = run_folder.describe(recipe, facts)
        self._watchers: list[Board | Display] = []
        ranks.on_leader(lambda: self._open_records(resources))
        if step:  # a kill may have come between the checkpoint and its export
            self.export(folder)

    def say(self, text: str) -> None:
        if self.ranks.is_leader:
            say(text)

    def announce_stage(self, number: int, stage: Stage, micro_batches: list[range]) -> None:
        backends = self.learner.backends(stage.resolution, len(micro_batches[0]))
        self.say(
            f"stage {number} of {len(self.recipe.stages)}: {stage.steps} steps at height {stage.height} and width "
            f"{stage.width}; batch {self.recipe.batch_size} (ranks {self.ranks.count}, micro-batch "
            f"{len(micro_batches[0])}); {self._precision} on {self.ranks.device.type}; "
            + ", ".join(f"{family} on {backend}" for family, backend in backends.items())
        )

    def record(self, row: Row) -> None:
        if self.ranks.is_leader:
            self._metrics.append(row)
            for watcher in self._watchers:
                watcher.show(row)

    def save(self) -> None:
        """Older checkpoints go only when the new one is whole."""
        self.ranks.on_leader(lambda: self._metrics.sync())
        self._checkpoints.save(self.learner.tensors(), self.position)
        self.ranks.on_leader(lambda: self._checkpoints.prune(self.recipe.keep))
        self.export(self.folder)
        self.say(f"saved step {self.position.step} in {self.folder}")

    def export(self, folder: Path) -> None:
        """Write a model that `UDiT.from_pretrained` loads."""
        weights = self.learner.exported_weights()
        stage = self.recipe.stage_of(self.position.step)
        description = self._description | {"resolution": {"height": stage.height, "width": stage.width}}
        self.ranks.on_leader(lambda: storage.save(folder, self._config, weights, description))

    def write_sheet(self, dataset: ExampleDataset) -> None:
        """Of the weights that `export` would write. A sheet that cannot be made is no reason to end the run."""
        weights = self.learner.exported_weights()
        path = self.folder / run_folder.SHEETS_FOLDER / f"step-{self.position.step}.png"

        def attempt() -> None:
            try:
                sheets.write_sheet(path, self._config, weights, dataset, self.recipe, self.ranks.device)
            except (ValueError, OSError, torch.OutOfMemoryError) as error:
                say(f"warning: no sample sheet at step {self.position.step}: {error}")

        self.ranks.on_leader(attempt)

    def _read_config(self, resume: bool) -> UDiTConfig:
        if resume and self._checkpoints.steps():
            config = storage.read_config(self.folder)
        else:
            config = model_config(self.recipe.preset, self.recipe.checkpoint)
        for stage in self.recipe.stages:
            config.check_resolution(*stage.resolution)
        return config

    def _claim(self, resume: bool, dataset_length: int, resources: ExitStack) -> Position:
        resources.enter_context(run_folder.claimed(self.folder, resume))
        steps = self._checkpoints.steps()
        if not steps and (self.folder / storage.WEIGHTS_FILE).exists():
            raise ValueError(
                f"{self.folder} has weights but no checkpoint, and starting afresh would replace them; "
                f"give another --out, with --checkpoint {self.folder} to start from them"
            )
        position = self._checkpoints.read_position(steps[-1]) if steps else Position(dataset_length=dataset_length)
        if resume and (stored := run_folder.stored_settings(self.folder)):
            for change in check_continuation(Recipe(**stored), self.recipe, position.step):
                say(f"changing {change}")
        if position.dataset_length != dataset_length:
            raise ValueError(
                f"--resume needs the data that the run has used, which had {position.dataset_length} samples; "
                f"{self.recipe.data} has {dataset_length}"
            )
        return position

    def _open_records(self, resources: ExitStack) -> None:
        step = self.position.step
        storage.save_config(self.folder, self._config, self._description)
        self._checkpoints.prune(self.recipe.keep)
        self._metrics = run_folder.MetricsFile(self.folder, step)
        if self.recipe.tensorboard:
            self._watchers.append(resources.enter_context(closing(Board(self.folder / "tensorboard", step))))
        self._watchers.append(resources.enter_context(Display(self.recipe)))
