"""A model on disk: `config.json` and `model.safetensors`. Nothing is pickled."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmvto_fast.formats import Format, read_json, reading
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.publishing import Writer, write_file, write_files

if TYPE_CHECKING:
    from mmvto_fast.model.udit import UDiT

_Model = TypeVar("_Model", bound="UDiT")

FORMAT = Format()
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

Folder = str | os.PathLike[str]


write_atomically = write_file


def save_config(
    folder: Folder, config: UDiTConfig, extra: Mapping[str, Any] | None = None, trained_on: TrainedOn | None = None
) -> None:
    """Into a folder that the caller holds. `trained_on` describes the weights that lie there."""
    write_file(Path(folder, CONFIG_FILE), _config_writer(config, extra, trained_on))


def save(
    folder: Folder,
    config: UDiTConfig,
    weights: Mapping[str, Tensor],
    extra: Mapping[str, Any] | None,
    trained_on: TrainedOn | None = None,
) -> None:
    """Into a folder that the caller holds."""
    tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
    write_files(
        {
            Path(folder, WEIGHTS_FILE): lambda draft: save_file(tensors, draft, {"format": "pt", **FORMAT.metadata()}),
            Path(folder, CONFIG_FILE): _config_writer(config, extra, trained_on),
        }
    )


def _config_writer(config: UDiTConfig, extra: Mapping[str, Any] | None, trained_on: TrainedOn | None) -> Writer:
    record = {"trained_on": trained_on.as_json()} if trained_on else {}
    text = FORMAT.text({**(extra or {}), "model": asdict(config), **record})
    return lambda draft: draft.write_text(text)


@contextmanager
def _stored(folder: Folder) -> Iterator[dict[str, Any]]:
    """The entries of `config.json`. Errors in using them name the file."""
    stored = read_json(path := Path(folder, CONFIG_FILE))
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


def trained_resolution(folder: Folder) -> tuple[int, int]:
    """The (height, width) of the step that a run's weights are from, or else the only one in its recipe."""
    stored = FORMAT.read(Path(folder, CONFIG_FILE))
    try:
        stages = [stored["resolution"]] if "resolution" in stored else stored["recipe"]["stages"]
        [resolution] = {(int(stage["height"]), int(stage["width"])) for stage in stages}
        return resolution
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{folder} does not say at what resolution it was trained; give --resolution") from error


def read_weights(folder: Folder, expected: Mapping[str, Tensor], device: torch.device | str) -> dict[str, Tensor]:
    """The stored tensors, if they have the names and shapes of `expected`."""
    path = Path(folder, WEIGHTS_FILE)
    with reading(path):
        weights = load_file(path, str(device))
    stored, wanted = ({name: list(t.shape) for name, t in tensors.items()} for tensors in (weights, expected))
    for name in wanted | stored:
        if stored.get(name) != wanted.get(name):
            raise ValueError(
                f"{path} does not fit its {CONFIG_FILE}: {name} should be {wanted.get(name, 'absent')}, "
                f"and is {stored.get(name, 'absent')}"
            )
    return weights


def save_model(model: "UDiT", folder: Folder, extra: Mapping[str, Any] | None) -> None:
    save(folder, model.config, model.state_dict(), extra, model.trained_on)


def load_model(build: Callable[[UDiTConfig], _Model], folder: Folder, device: torch.device | str) -> _Model:
    config = read_config(folder)
    with torch.device("meta"):
        model = build(config)
    model.load_state_dict(read_weights(folder, model.state_dict(), device), assign=True)
    model.trained_on = read_trained_on(folder)
    return model
