"""What resuming needs, written by `torch.distributed.checkpoint` as safetensors files. Nothing is pickled.

A checkpoint is written under a temporary name and renamed when all of it is on disk. It is renamed again before it is
deleted. So a folder with a checkpoint's name is whole, at whatever moment the process dies, and checksums show whatever
happens to it later.
"""

import hashlib
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter

from mmvto_fast.formats import Format, parse_json, read_bounded, reading, shortened
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.publishing import sync, write_file
from mmvto_fast.training.ranks import Ranks

FORMAT = Format(version=2)  # version 1 has no checksums and no `trained_on`
INDEX_FILE = "checkpoint.json"
FILE_BYTES = 2**29  # about the most in one file, which its writer holds twice in host memory


class Damaged(ValueError):
    """A checkpoint is no longer what was saved. The message is the cause alone."""


@dataclass
class Position:
    """Where a run stands. The stage, the data order and the noise follow from the step."""

    step: int = 0
    skipped_in_a_row: int = 0
    dataset_length: int = 0
    trained_on: TrainedOn | None = None


class Checkpoints:
    """The checkpoints in one folder, which all ranks must see. Every rank calls `save` and `load`."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._writers: dict[str, Any] = {"process_group": ranks.group, "no_dist": ranks.count == 1}

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{9})", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:09d}"

    def save(self, tensors: Mapping[str, Tensor], position: Position) -> None:
        partial = _partial(self.path(position.step))
        writer = HuggingFaceStorageWriter(str(partial), _file_numbers(tensors), save_distributed=True)
        try:
            with _plain_errors():
                state_dict_saver.save(dict(tensors), storage_writer=writer, **self._writers)
            sizes = self._ranks.on_leader(lambda: _file_sizes(partial))
            index = {"files": sizes, "sha256": self._checksums(partial, list(sizes))}
            self._ranks.on_leader(lambda: self._commit(partial, position, index))
        except (OSError, ValueError) as error:
            self._ranks.on_leader(self.remove_partials)
            raise OSError(f"cannot save {self.path(position.step)}: {error}; earlier checkpoints are whole") from error

    def load(self, step: int, tensors: Mapping[str, Tensor]) -> tuple[Position, bool]:
        """Verify the files, then fill `tensors` in place, however they were sharded when they were saved.

        Also returns whether the files had checksums. Raises `Damaged` unless the fault lies elsewhere: in the files'
        permissions, or in a format from a later release.
        """
        path = self.path(step)
        position, checksums = self._ranks.on_leader(lambda: self._read_index(step))
        with _as_damage():
            for name, found in self._checksums(path, list(checksums)).items():
                if found != checksums[name]:
                    raise ValueError(f"{name} does not match its checksum")
            with _plain_errors():
                reader = HuggingFaceStorageReader(str(path))
                state_dict_loader.load(dict(tensors), storage_reader=reader, **self._writers)
        return position, bool(checksums)

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep`. For one rank to call."""
        for step in self.steps()[:-keep]:
            shutil.rmtree(self.path(step).rename(_partial(self.path(step))))

    def remove_partials(self) -> None:
        """Delete whatever a killed run left half written. For one rank to call."""
        for path in self._folder.glob(_partial(Path("step-*")).name):
            shutil.rmtree(path)

    def set_aside(self, step: int, label: str) -> Path:
        """Under a name that is never resumed from or pruned. For one rank to call."""
        path = self.path(step)
        names = (path.with_name(f"{label}-{path.name}" + (f"-{number}" if number else "")) for number in count())
        return path.rename(next(name for name in names if not name.exists()))

    def _read_index(self, step: int) -> tuple[Position, dict[str, str]]:
        path = self.path(step) / INDEX_FILE
        with _as_damage(f"{INDEX_FILE}: "):
            index = parse_json(read_bounded(path))
            int(index[FORMAT.key])
        with reading(path):
            version = FORMAT.check(index)
        with _as_damage():
            checksum = index.pop("index_sha256", None)
            if (checksum or version > 1) and checksum != _index_checksum(index):
                raise ValueError(f"{INDEX_FILE} does not match its checksum")
            listed, found = dict(index["files"]), _file_sizes(path.parent)
            if changed := [name for name in listed | found if listed.get(name) != found.get(name)]:
                raise ValueError(f"{changed[0]} is missing or has changed in size")
            position = Position(**index["position"])
            if position.step != step or not all(type(value) is int for value in index["position"].values()):
                raise ValueError(f"{INDEX_FILE} does not describe step {step}")
            return replace(position, trained_on=TrainedOn.from_json(index.get("trained_on"))), index.get("sha256", {})

    def _checksums(self, folder: Path, names: list[str]) -> dict[str, str]:
        """The ranks share the reading."""
        own = names[self._ranks.index :: self._ranks.count]
        with ThreadPoolExecutor(4) as pool:
            parts = self._ranks.on_each(
                lambda: dict(zip(own, pool.map(_checksum, map(folder.joinpath, own)), strict=True))
            )
        return dict(sorted(item for part in parts for item in part.items()))

    def _commit(self, partial: Path, position: Position, files: dict[str, Any]) -> None:
        counts = dict(vars(position))
        trained_on = counts.pop("trained_on")
        index = FORMAT.stamp({"position": counts, "trained_on": trained_on and trained_on.as_json(), **files})
        text = FORMAT.text(index | {"index_sha256": _index_checksum(index)})
        write_file(partial / INDEX_FILE, lambda draft: draft.write_text(text))
        partial.rename(self.path(position.step))
        sync(self._folder)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    numbers, total = {}, 0
    for name, tensor in tensors.items():
        numbers[name] = 1 + total // FILE_BYTES
        total += tensor.numel() * tensor.element_size()
    return numbers


def _file_sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.glob("*.safetensors"))}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _index_checksum(index: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


@contextmanager
def _as_damage(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, SafetensorError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise Damaged(prefix + shortened(cause, 300)) from error


@contextmanager
def _plain_errors() -> Iterator[None]:
    """The library raises all ranks' tracebacks on every rank, as a `BaseException`. One cause is enough."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, OSError) or not isinstance(cause, Exception):  # the latter is a second Ctrl-C
            raise cause from None
        raise ValueError(str(cause)) from error
