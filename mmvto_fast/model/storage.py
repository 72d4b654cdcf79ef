"""A model on disk: `config.json` and `model.safetensors`. Nothing is pickled."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmvto_fast.model.config import UDiTConfig

if TYPE_CHECKING:
    from mmvto_fast.model.udit import UDiT

_Model = TypeVar("_Model", bound="UDiT")

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

Folder = str | os.PathLike[str]


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """A crash or a full disk leaves the old file whole."""
    # A folder, so that the next write also clears the temporary file that a killed safetensors leaves beside its own.
    scratch = path.with_name(f".{path.name}.partial")
    scratch.mkdir(exist_ok=True)
    partial = scratch / path.name
    try:
        write(partial)
        partial.chmod(scratch.stat().st_mode & 0o666)  # what the umask allows; safetensors gives the owner alone access
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(scratch)


def save_config(folder: Folder, config: UDiTConfig, extra: Mapping[str, Any] | None = None) -> None:
    text = json.dumps({**(extra or {}), "format_version": FORMAT_VERSION, "model": asdict(config)}, indent=2)
    write_atomically(Path(folder, CONFIG_FILE), lambda path: path.write_text(text + "\n"))


def save_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    metadata = {"format": "pt", "format_version": str(FORMAT_VERSION)}
    write_atomically(path, lambda partial: save_file(tensors, partial, metadata))


def save(folder: Folder, config: UDiTConfig, weights: Mapping[str, Tensor], extra: Mapping[str, Any] | None) -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_weights(Path(folder, WEIGHTS_FILE), weights)
    save_config(folder, config, extra)


def read_config(folder: Folder) -> UDiTConfig:
    path = Path(folder, CONFIG_FILE)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {stored['format_version']}, and this release reads {FORMAT_VERSION}"
            )
        return UDiTConfig(**stored["model"])
    except KeyError as error:
        raise ValueError(f"{path} is not a UDiT's config: it has no {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def trained_resolution(folder: Folder) -> tuple[int, int]:
    """The (height, width) of the step that a run's weights are from, or else the only one in its recipe."""
    read_config(folder)
    stored = json.loads(Path(folder, CONFIG_FILE).read_bytes())
    try:
        stages = [stored["resolution"]] if "resolution" in stored else stored["recipe"]["stages"]
        [resolution] = {(int(stage["height"]), int(stage["width"])) for stage in stages}
        return resolution
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} does not say at what resolution it was trained; give --resolution") from error


def read_weights(folder: Folder, expected: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    """The stored tensors, if they have the names and shapes of `expected`."""
    path = Path(folder, WEIGHTS_FILE)
    try:
        weights = load_file(path, str(device))
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    stored, wanted = ({name: list(t.shape) for name, t in tensors.items()} for tensors in (weights, expected))
    for name in wanted | stored:
        if stored.get(name) != wanted.get(name):
            raise ValueError(
                f"{path} does not fit its {CONFIG_FILE}: {name} should be {wanted.get(name, 'absent')}, "
                f"and is {stored.get(name, 'absent')}"
            )
    return weights


def save_model(model: "UDiT", folder: Folder, extra: Mapping[str, Any] | None) -> None:
    save(folder, model.config, model.state_dict(), extra)


def load_model(build: Callable[[UDiTConfig], _Model], folder: Folder, device: torch.device | str) -> _Model:
    config = read_config(folder)
    with torch.device("meta"):
        model = build(config)
    model.load_state_dict(read_weights(folder, model.state_dict(), device), assign=True)
    return model
