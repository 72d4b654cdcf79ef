"""Stored formats: their version, and reading JSON within limits, with short errors that name the file."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

MAX_JSON_BYTES = 2**24
MAX_NESTING = 64

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 80, 80
brief = _BRIEF.repr  # a user's value in a message: `repr`, cut short


@dataclass(frozen=True)
class Format:
    """A format that is written at `version`, and read from `oldest` on. Its reader migrates the older ones."""

    version: int = 1
    oldest: int = 1
    key: str = "format_version"

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {self.key: self.version, **content} | {self.key: self.version}

    def metadata(self) -> dict[str, str]:
        """The stamp for a safetensors header, which holds only text."""
        return {self.key: str(self.version)}

    def check(self, stored: object) -> int:
        """The version of a JSON object or of a safetensors header, if this release reads it."""
        if not isinstance(stored, Mapping):
            raise ValueError(f"it must hold a JSON object, got {brief(stored)}")
        found = stored.get(self.key)
        for version in range(self.oldest, self.version + 1):
            if type(found) in (int, str) and found in (version, str(version)):
                return version
        readable = self.version if self.oldest == self.version else f"{self.oldest} to {self.version}"
        raise ValueError(f"it has {self.key.replace('_', ' ')} {brief(found)}, and this release reads {readable}")

    def text(self, content: Mapping[str, Any]) -> str:
        """`content`, stamped, as a JSON file holds it."""
        return json.dumps(self.stamp(content), indent=2) + "\n"

    def read(self, path: Path) -> dict[str, Any]:
        """The JSON object in `path`, with its version checked. Errors name the file."""
        stored = read_json(path)
        with reading(path):
            stored[self.key] = self.check(stored)
        return stored


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turns what goes wrong with a file's content into a `ValueError` that names the file."""
    try:
        yield
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read {path}: {shortened(str(cause))}") from error


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Any:
    """Errors name the file. A caller that names it itself uses `parse_json(read_bounded(path))`."""
    with reading(path):
        return parse_json(read_bounded(path, max_bytes))


def read_bounded(path: Path, max_bytes: int = MAX_JSON_BYTES) -> bytes:
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it is larger than the limit of {max_bytes:,} bytes")
    return content


def parse_json(text: str | bytes) -> Any:
    """Bytes may be UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        level = [value := json.loads(text)]
        for _ in range(MAX_NESTING + 1):
            nests = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
            if not nests:
                return value
            level = [item for nest in nests for item in nest]
    except RecursionError:
        pass
    raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")


def check_count(name: str, value: object, most: int, least: int = 1) -> None:
    """Refuses a size that is no whole number, or is past its stated limit."""
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, got {brief(value)}")


def shortened(message: str, most: int = 1000) -> str:
    """On one line, and without its middle if it is long: the start names the file, and the end says what to do."""
    line = " ".join(map(str.strip, message.splitlines()))
    return line if len(line) <= most else f"{line[: most // 2]} ... {line[-most // 3 :]}"
