"""A model on disk: `config.json` and `model.safetensors`. Nothing is pickled."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmvto_fast.formats import Format, brief, read_json, reading
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.publishing import Writer, current, held_folder, write_together

if TYPE_CHECKING:
    from mmvto_fast.model.udit import UDiT


FORMAT = Format()
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
_RUN_KEY = "run_format_version"  # in the `config.json` of a run
_LOAD_ATTEMPTS = 3

Folder = str | os.PathLike[str]


def save_config(
    folder: Folder, config: UDiTConfig, extra: Mapping[str, Any] | None = None, trained_on: TrainedOn | None = None
) -> None:
    """Into a folder that the caller holds. `trained_on` describes the weights that lie there."""
    write_together(Path(folder), {CONFIG_FILE: _config_writer(config, extra, trained_on)})


def save(
    folder: Folder,
    config: UDiTConfig,
    weights: Mapping[str, Tensor],
    extra: Mapping[str, Any] | None,
    trained_on: TrainedOn | None = None,
) -> None:
    """Into a folder that the caller holds."""
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    writers: dict[str, Writer] = {
        WEIGHTS_FILE: lambda draft: save_file(tensors, draft, {"format": "pt", **FORMAT.metadata()}),
        CONFIG_FILE: _config_writer(config, extra, trained_on),
    }
    write_together(Path(folder), writers)


def _config_writer(config: UDiTConfig, extra: Mapping[str, Any] | None, trained_on: TrainedOn | None) -> Writer:
    record = {"trained_on": trained_on.as_json()} if trained_on else {}
    text = FORMAT.text({**(extra or {}), "model": asdict(config), **record})
    return lambda draft: draft.write_text(text)


@contextmanager
def _stored(folder: Folder) -> Iterator[dict[str, Any]]:
    """The entries of `config.json`. Errors in using them name the file."""
    stored = read_json(path := current(Path(folder), CONFIG_FILE))
    if not isinstance(stored, dict) or not stored.keys() >= {FORMAT.key, "model"}:
        raise ValueError(f"{path} is not a UDiT's config: it must have a {FORMAT.key} and a model")
    with reading(path):
        FORMAT.check(stored)
        yield stored


def read_config(folder: Folder) -> UDiTConfig:
    with _stored(folder) as stored:
        return UDiTConfig(**stored["model"])


def read_trained_on(folder: Folder) -> TrainedOn | None:
    """None if the folder does not say."""
    with _stored(folder) as stored:
        return TrainedOn.from_json(stored.get("trained_on"))


def training_data(folder: Folder) -> object:
    """The `--data` of the run in `folder`, or None."""
    with _stored(folder) as stored:
        return recipe.get("data") if isinstance(recipe := stored.get("recipe"), dict) else None


def trained_resolution(folder: Folder) -> tuple[int, int]:
    """The (height, width) of the step that a run's weights are from, or else the only one in its recipe."""
    stored = FORMAT.read(current(Path(folder), CONFIG_FILE))
    try:
        stages = [stored["resolution"]] if "resolution" in stored else stored["recipe"]["stages"]
        [resolution] = {(int(stage["height"]), int(stage["width"])) for stage in stages}
        return resolution
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{folder} does not say at what resolution it was trained; give --resolution") from error


def read_weights(folder: Folder, expected: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    """The stored tensors, if they have the names and shapes of `expected`. Only the header is read until then."""
    path = current(Path(folder), WEIGHTS_FILE)
    with reading(path), safe_open(path, "pt") as file:
        FORMAT.check(FORMAT.metadata() | (file.metadata() or {}))  # other programs write no version
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it is no dict)
    if misfit := _misfit(shapes, _shapes(expected)):
        raise ValueError(f"{path} does not fit its {CONFIG_FILE}: {misfit}")
    with reading(path):
        weights = load_file(path, str(device))
        for name, tensor in weights.items():
            if expected[name].is_floating_point() and not tensor.is_floating_point():
                raise ValueError(f"{name} must hold floating-point numbers, got {tensor.dtype}")
    return weights


def save_model(model: "UDiT", folder: Folder, extra: Mapping[str, Any] | None) -> None:
    weights, folder = _loadable_weights(model), Path(folder)
    with held_folder(folder, lambda names: _check_replaceable(folder, names)):
        save(folder, model.config, weights, extra, model.trained_on)


def load_model[Model: "UDiT"](
    build: Callable[[UDiTConfig], Model], folder: Folder, device: torch.device | str
) -> Model:
    """If another job saves to `folder` meanwhile, as a running trainer does, it is read again."""
    for _ in range(_LOAD_ATTEMPTS):
        before = _state_of(folder)
        try:
            config, trained_on = read_config(folder), read_trained_on(folder)
            with torch.device("meta"):
                model = build(config)
            model.load_state_dict(read_weights(folder, model.state_dict(), device), assign=True)
        except (ValueError, OSError):
            if _state_of(folder) == before:
                raise
        else:
            if _state_of(folder) == before:
                model.trained_on = trained_on
                return model
    raise OSError(f"cannot read {folder}: another job keeps saving to it")


def _state_of(folder: Folder) -> object:
    """Changes with every save."""
    with suppress(FileNotFoundError):
        path = current(Path(folder), CONFIG_FILE)
        return path.stat().st_ino, path.stat().st_mtime_ns, path, current(Path(folder), WEIGHTS_FILE)
    return None


def _check_replaceable(folder: Path, names: set[str]) -> None:
    """Only an earlier saved model is replaced. Other files may lie beside it."""
    if names.isdisjoint((CONFIG_FILE, WEIGHTS_FILE)):
        return
    try:
        with _stored(folder) as stored:
            is_run = _RUN_KEY in stored
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(f"{folder} holds files that this would replace ({error}); give another folder") from error
    if is_run:
        raise ValueError(f"{folder} belongs to a training run, whose files this would replace; give another folder")


def _loadable_weights(model: "UDiT") -> dict[str, Tensor]:
    """The state dict, if `from_pretrained` would give the same model back from it."""
    from mmvto_fast.model.udit import UDiT

    weights = model.state_dict()
    for name, tensor in weights.items():
        if type(tensor) is not Tensor or tensor.is_meta:
            raise ValueError(
                f"cannot save {name}, which is quantised, sharded or not loaded ({type(tensor).__name__}): save it "
                "before quantising it, and load a sharded one's full state dict into a plain UDiT first"
            )
    kinds: list[type[UDiT]] = [UDiT, type(model)]
    for kind in dict.fromkeys(kinds):  # a subclass loads its own layers
        with torch.device("meta"):
            misfit = _misfit(_shapes(weights), _shapes(kind(model.config).state_dict()))
        if not misfit:
            break
    else:
        raise ValueError(
            f"cannot save a model whose layers were wrapped or changed, as it would not load: {misfit}. Merge LoRA "
            "adapters first (peft's merge_and_unload) or save them alone with peft, and remove other wrappers"
        )
    uses = Counter(tensor.untyped_storage().data_ptr() for tensor in weights.values())  # safetensors refuses sharing
    return {name: t.clone() if uses[t.untyped_storage().data_ptr()] > 1 else t for name, t in weights.items()}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _misfit(found: dict[str, list[int]], wanted: dict[str, list[int]]) -> str | None:
    for name in found | wanted:
        if found.get(name) != wanted.get(name):
            shape = brief(found[name]) if name in found else "absent"
            return f"{name:.200} should be {wanted.get(name, 'absent')}, and is {shape}"
    return None
