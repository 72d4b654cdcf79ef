"""The weight files of the networks: finding them, checking that they are the published ones, and reading them."""

from __future__ import annotations

import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from mmvto_fast.evaluation.legacy_weights import read_legacy
from mmvto_fast.publishing import sync


class Published(NamedTuple):
    network: str
    option: str  # that names a local copy
    url: str

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def hash_prefix(self) -> str:
        """By torch.hub's convention, a file's name ends with the start of its SHA-256."""
        return Path(self.file_name).stem.rpartition("-")[2]


INCEPTION = Published(
    "Inception",
    "--inception-weights",
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth",
)
ALEXNET = Published("AlexNet", "--lpips-weights", "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth")
SQUEEZENET = Published(
    "SqueezeNet", "--squeezenet-weights", "https://download.pytorch.org/models/squeezenet1_1-b8a52dc0.pth"
)


class WeightFile(NamedTuple):
    path: Path
    sha256: str
    is_published: bool

    def read(self) -> dict[str, Tensor]:
        """Bare tensors by name. Nothing in the file is run."""
        try:
            if self.path.suffix.lower() == ".safetensors":
                return load_file(self.path)
            if not zipfile.is_zipfile(self.path):
                return read_legacy(self.path.read_bytes())
            stored = torch.load(self.path, map_location="cpu", weights_only=True)
            return {str(name): Tensor.detach(tensor) for name, tensor in stored.items()}
        except Exception as error:  # a file that is not what it should be fails in a dozen ways
            raise ValueError(
                f"{self.path} is not a file of named tensors that can be read without unpickling"
            ) from error


def find_weights(published: Published, path: Path | None, allow_other: bool) -> WeightFile:
    """The file at `path`, or else the published one in torch.hub's cache, which is downloaded if need be."""
    path = path.expanduser() if path else _cached(published)
    if not path.is_file():
        raise ValueError(f"{path}: no such file; {published.option} takes a copy of {published.url}")
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    is_published = sha256.startswith(published.hash_prefix)
    if not (is_published or allow_other):
        raise ValueError(
            f"{path} is not {published.file_name}: its SHA-256 starts with {sha256[:8]}. Get {published.url}, "
            "or pass --custom-weights to score with this file under other names"
        )
    return WeightFile(path.absolute(), sha256, is_published)


def _cached(published: Published) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", published.file_name)  # where the libraries keep it too
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # It renames a checked draft of its own into place, so two jobs may download at once.
            torch.hub.download_url_to_file(published.url, str(path), published.hash_prefix)
            sync(path)
        except (OSError, RuntimeError) as error:
            raise OSError(
                f"cannot download the {published.network} weights from {published.url} ({error}); "
                f"give a copy with {published.option}, or choose other --metrics"
            ) from error
    return path
