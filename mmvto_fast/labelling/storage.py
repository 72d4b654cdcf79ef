"""A labeller on disk: an ordinary `transformers` folder, and `labeller.json`. No pickle is read and no code is run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mmvto_fast.environment import default_device
from mmvto_fast.formats import Format, brief, check_count, read_json, reading, shortened
from mmvto_fast.labelling.labeller import MAX_SIDE, Labeller
from mmvto_fast.model.precision import resolve_precision

FORMAT = Format()
RECORD_FILE = "labeller.json"
DEFAULT_RESOLUTION = (512, 256)
MAX_LAYERS = 1000
_DOWNLOADED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


def load_labeller(model: str, resolution: tuple[int, int] | None = None, precision: str = "auto") -> Labeller:
    """From a folder or a name on the Hugging Face hub. `resolution` defaults to the one that it was fine-tuned at.

    For a fine-tuned labeller "auto" is fp32, since bf16 weights would round away its smaller updates.
    """
    if resolution:
        _check_resolution(resolution)
    if not all(map(find_spec, ("transformers", "peft", "torchvision"))):
        raise ValueError("labelling needs transformers, peft and torchvision: pip install 'mmvto_fast[transformers]'")
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = default_device()
    folder, name = _locate(model)
    trained_at = DEFAULT_RESOLUTION
    if (folder / RECORD_FILE).exists():
        name, trained_at = _read_record(folder / RECORD_FILE)
        precision = "fp32" if precision == "auto" else precision
    dtype = torch.bfloat16 if resolve_precision(precision, device) == "bf16" else torch.float32
    try:
        _check_size(folder)
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        network, loading = loaded
        if loading["missing_keys"]:  # these have just been given random values
            raise ValueError(f"its weights lack {min(loading['missing_keys'])}")
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        if network.config.is_encoder_decoder or not (hasattr(processor, "image_processor") and processor.chat_template):
            raise ValueError("it must be decoder-only, with an image processor and a chat template")
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise ValueError(f"cannot use {model} as a vision-language model: {_first_line(error)}") from error
    return Labeller(network.to(device), processor, name, resolution or trained_at)


def save_labeller(labeller: Labeller, facts: Mapping[str, Any], folder: Path) -> None:
    height, width = labeller.resolution
    labeller.model.save_pretrained(folder)
    labeller.processor.save_pretrained(folder)
    (folder / RECORD_FILE).write_text(FORMAT.text({"name": labeller.name, "height": height, "width": width, **facts}))


def _locate(model: str) -> tuple[Path, str]:
    """The model's folder and its name. Of a hub's files, neither pickles nor code are even downloaded."""
    from huggingface_hub import snapshot_download

    if (folder := Path(model).expanduser()).is_dir():
        return folder, folder.resolve().name
    try:
        return Path(snapshot_download(model, allow_patterns=_DOWNLOADED, ignore_patterns="*/*")), model
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{model} is no folder, and the hub has no such model to give: {_first_line(error)}"
        ) from error


def _read_record(path: Path) -> tuple[str, tuple[int, int]]:
    record = FORMAT.read(path)
    with reading(path):
        _check_resolution(resolution := (record["height"], record["width"]))
        if not isinstance(record["name"], str):
            raise ValueError(f"name must be text, got {brief(record['name'])}")
    return record["name"], resolution


def _check_resolution(resolution: tuple[int, int]) -> None:
    for name, side in zip(("height", "width"), resolution, strict=True):
        check_count(f"a labeller's {name}", side, MAX_SIDE)


def _check_size(folder: Path) -> None:
    """`transformers` would build and fill whatever `config.json` describes, and only then miss its weights."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    tables = [read_json(folder / "config.json")]
    for table in tables:  # which grows by the nested ones
        for key, value in table.items() if isinstance(table, dict) else ():
            tables.append(value)
            if isinstance(value, int) and re.search("(layers?|depth)$", key) and value > MAX_LAYERS:
                raise ValueError(f"its {key} is over the limit of {MAX_LAYERS:,}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        parameters = AutoModelForImageTextToText.from_config(config, trust_remote_code=False).num_parameters()
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    if parameters > 8 * stored:  # a bit each
        raise ValueError(f"it has {parameters:,} parameters, but only {stored:,} bytes of .safetensors files")


def _first_line(error: Exception) -> str:
    return shortened(str(error).strip().partition("\n")[0])
