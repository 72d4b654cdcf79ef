"""From TOML files, flags and the machine at hand to a `Recipe`, and what a resumed run may change in its own."""

import difflib
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from mmvto_fast.data.sources.opening import PROCEDURAL
from mmvto_fast.formats import brief, read_bounded, reading
from mmvto_fast.model import storage
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.training.recipe import Recipe, Stage, check_setting

Settings = Mapping[str, Any]  # some of a recipe's fields

SHIPPED_RECIPES = Path(__file__).with_name("recipes")
RECIPE_KEYS = tuple(field.name for field in fields(Recipe))

# Enough to see the model learn: minutes on a CPU, hours on a GPU.
_MACHINE_DEFAULTS: dict[str, Settings] = {
    "cpu": {"preset": "tiny", "stages": (Stage(64, 32, 500),), "batch_size": 8},
    "cuda": {"preset": "base", "stages": (Stage(512, 256, 10_000),), "batch_size": 8},
}
_PAPER_LEARNING_RATE, _PAPER_WARMUP_STEPS = 1e-4, 10_000
_HELD_OUT_SAMPLES, _SHEET_SAMPLES = 32, 4
_FIXED_FOR_A_RUN = ("preset", "checkpoint", "batch_size", "seed", "loss", "optimizer")
_KEPT_OVER_A_SHIPPED_RECIPE = ("warmup_each_stage", "layout_dropout")
# The TOML parser's memory grows with the square of a dotted key's length.
MAX_RECIPE_BYTES, MAX_RECIPE_LINE = 2**15, 4096


def read_recipe(name_or_path: str, stored: Settings | None = None) -> Settings:
    """The settings in a shipped recipe or in a TOML file, over the `stored` ones of a run.

    A shipped recipe may have changed since a run began with it. That run keeps its schedule.
    """
    stored = stored or {}
    shipped = {path.stem: path for path in sorted(SHIPPED_RECIPES.glob("*.toml"))}
    path = shipped.get(name_or_path, Path(name_or_path).expanduser())
    if not path.is_file():
        raise ValueError(f"recipe must be a TOML file or one of {', '.join(shipped)}, got {brief(name_or_path)}")
    kept = {key: stored[key] for key in _KEPT_OVER_A_SHIPPED_RECIPE if key in stored and name_or_path in shipped}
    with reading(path):
        text = read_bounded(path, MAX_RECIPE_BYTES).decode("utf-8-sig")
        if any(len(line) > MAX_RECIPE_LINE for line in text.split("\n")):
            raise ValueError(f"a line is longer than the limit of {MAX_RECIPE_LINE:,} characters")
        try:
            return {**stored, **parse_settings(tomllib.loads(text)), **kept}
        except RecursionError as error:
            raise ValueError("it is nested too deeply: a recipe has keys and [[stages]] tables only") from error


def parse_settings(table: Settings) -> Settings:
    """Check a table from TOML or JSON, and build its stages."""
    settings = _known(table, Recipe)
    if "stages" in settings:
        stages = settings["stages"]
        if not isinstance(stages, list) or not all(isinstance(stage, dict) for stage in stages):
            raise ValueError(f"stages must be [[stages]] tables, got {brief(stages)}")
        needed: dict[str, Any] = dict.fromkeys(("height", "width", "steps"))  # None fails their checks, by name
        settings["stages"] = tuple(Stage(**needed | _known(stage, Stage)) for stage in stages)
    return settings


def make_recipe(
    device: torch.device,
    base: Settings,
    flags: Settings,
    resolutions: Sequence[tuple[int, int]] = (),
    steps: Sequence[int] = (),
) -> Recipe:
    """Flags override `base`, which overrides the defaults. `resolutions` and `steps` have an entry a stage, or none."""
    given = {**base, **_known(flags, Recipe)}
    settings = {**_MACHINE_DEFAULTS[device.type], **given}
    if "checkpoint" in given and "preset" not in given:
        del settings["preset"]
    for key in ("checkpoint", "data"):  # a requeued job may start in another folder
        if settings.get(key, PROCEDURAL) != PROCEDURAL:
            settings[key] = str(Path(settings[key]).expanduser().resolve())

    if settings.get("optimizer") == "adam8bit-bf16" and settings.get("precision", "auto") == "auto":
        settings["precision"] = "bf16"

    stages = _overridden(settings["stages"], resolutions, steps)
    if flags.get("micro_batch") is not None:
        stages = [replace(stage, micro_batch=None) for stage in stages]
    settings["stages"] = tuple(stages)
    # Neither the warm-up, the held-out loss nor the sheets may take over a short run.
    total = sum(stage.steps for stage in stages)
    settings.setdefault("warmup_steps", min(_PAPER_WARMUP_STEPS, total // 10))
    settings.setdefault("held_out_samples", min(_HELD_OUT_SAMPLES, math.ceil(total * settings["batch_size"] / 100)))
    settings.setdefault("sheet_samples", min(_SHEET_SAMPLES, total * settings["batch_size"] // 100))
    if "learning_rate" not in settings:  # Adam's best rate falls as a model widens
        config = model_config(settings.get("preset"), settings.get("checkpoint"))
        settings["learning_rate"] = _PAPER_LEARNING_RATE * UDiTConfig.preset("paper").dit_width / config.dit_width
    return Recipe(**settings)


def model_config(preset: str | None, checkpoint: str | None) -> UDiTConfig:
    if checkpoint is None:
        return UDiTConfig.preset(str(preset))
    config = storage.read_config(checkpoint)
    if preset is not None and config != UDiTConfig.preset(preset):
        raise ValueError(f"the model in {checkpoint} does not have the sizes of the preset {preset}")
    return config


def check_continuation(old: Recipe, new: Recipe, steps_done: int) -> list[str]:
    """Raise unless `new` can go on from a checkpoint of `old`. Returns a note of each change."""
    changes = {
        key: f"{key} from {getattr(old, key)} to {getattr(new, key)}"
        for key in RECIPE_KEYS
        if getattr(old, key) != getattr(new, key)
    }
    for key, change in changes.items():
        if key in _FIXED_FOR_A_RUN or (key == "ema" and "off" in (old.ema, new.ema)):
            raise ValueError(
                f"--resume cannot change {change}; give another --out, with --checkpoint to start from these weights"
            )
    if _stages_up_to(old, steps_done) != _stages_up_to(new, steps_done):
        done = ", then ".join(f"{count} steps at {h}x{w}" for (h, w), count in _stages_up_to(old, steps_done))
        raise ValueError(f"--resume needs stages that start with what the run has done: {done}")
    return [change for key, change in changes.items() if key != "stages"]


def _known(table: Settings, record: type[Recipe | Stage]) -> dict[str, Any]:
    """The table without its Nones, if every key is a field of `record` and every value is right for it."""
    names = [field.name for field in fields(record)]
    for key, value in table.items():
        if key not in names:
            near = difflib.get_close_matches(key, names, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(names)}"
            raise ValueError(f"unknown key {brief(key)} in a {record.__name__.lower()}; {hint}")
        if value is not None:
            check_setting(key, value)
    return {key: value for key, value in table.items() if value is not None}


def _overridden(stages: Sequence[Stage], resolutions: Sequence[tuple[int, int]], steps: Sequence[int]) -> list[Stage]:
    if len(resolutions) == len(steps) and len(steps) not in (0, len(stages)):
        return [Stage(*resolution, count) for resolution, count in zip(resolutions, steps, strict=True)]
    if not {len(resolutions), len(steps)} <= {0, len(stages)}:
        raise ValueError(
            f"give --resolution or --steps once for each of the recipe's {len(stages)} stages, "
            "or both of them once for each stage that you want instead"
        )
    resolutions = resolutions or [stage.resolution for stage in stages]
    steps = steps or [stage.steps for stage in stages]
    return [
        replace(stage, height=height, width=width, steps=count)
        for stage, (height, width), count in zip(stages, resolutions, steps, strict=True)
    ]


def _stages_up_to(recipe: Recipe, last: int) -> list[tuple[tuple[int, int], int]]:
    return [
        (stage.resolution, min(last, steps[-1]) - steps.start + 1)
        for stage, steps in recipe.schedule()
        if steps.start <= last
    ]
