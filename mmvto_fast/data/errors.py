"""Whatever is wrong with a file becomes a `DataError` that names it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from mmvto_fast.formats import shortened

NAMES_SHOWN = 5


class DataError(ValueError):
    """A file or folder that cannot be used, and why, in one short line."""

    # One argument is enough, because that is how a DataLoader raises a worker's error again.
    def __init__(self, *path_and_cause: Path | str) -> None:
        super().__init__(*(printable(shortened(str(part))) for part in path_and_cause))

    def __str__(self) -> str:
        return ": ".join(self.args)


class NoSuchSplit(DataError):
    """The source has no samples of the split that was asked for."""


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise DataError(path, "not UTF-8 text") from error
    except (OSError, ValueError) as error:
        raise DataError(path, getattr(error, "strerror", None) or str(error)) from error


def first_few(names: Collection[str]) -> str:
    return ", ".join([*islice(names, NAMES_SHOWN), *["..."] * (len(names) > NAMES_SHOWN)])


def printable(text: str) -> str:
    """A terminal's escape code in a file name is shown, not obeyed."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
