"""Looks files up in folder listings, since a `stat` for each file is slow on a network file system."""

from __future__ import annotations

import os
from collections.abc import Sequence

PICTURE_EXTENSIONS = (".jpg", ".jpeg", ".png")


class Folders:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._names: dict[str, frozenset[str]] = {}

    def has(self, path: str) -> bool:
        folder, _, name = path.rpartition(os.sep)
        if folder not in self._names:
            self._names[folder] = frozenset(_names_in(os.path.dirname(path) or os.curdir))
        return name in self._names[folder]

    def find(self, folders: Sequence[str], stem: str, extensions: Sequence[str]) -> str:
        """The first such file that exists, with its extension in either case; or else where it should have been."""
        spellings = [*extensions, *map(str.upper, extensions)]
        paths = (os.path.join(folder, stem + extension) for folder in folders for extension in spellings)
        return next(filter(self.has, paths), os.path.join(folders[0], stem + extensions[0]))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):  # its files are then reported as missing
        return []
