"""A text file that lists one sample a line, and the data set that it makes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from pathlib import Path

from mmvto_fast.data.batch import PAIRED_SPLITS, Example, ExampleDataset
from mmvto_fast.data.errors import DataError, NoSuchSplit, blaming
from mmvto_fast.data.records import Record
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS, Folders
from mmvto_fast.data.sources.loading import load

MISSING_FILES_SHOWN = 5


class Listing(ABC):
    """One split of a source. A subclass says what a line of the file at `path` means."""

    def __init__(self, path: Path, split: str) -> None:
        if not path.exists():
            raise NoSuchSplit(path, f"No such file, so there is no {split} split")
        self.path = path
        self.split = split

    @abstractmethod
    def parse(self, line: str) -> Record | None:
        """None for a line of another split. A `ValueError` says what is wrong with a bad one."""

    def scan(self) -> Iterator[tuple[str, Record] | DataError]:
        """Each line of the split with its record, and an error in place of each bad line."""
        blank = True
        for number, line in self.lines():
            blank = False
            try:
                record = self.parse(line)
            except ValueError as error:
                yield DataError(self.path, f"line {number}: {error}")
            else:
                if record:
                    yield line, record
        if blank:
            yield DataError(self.path, "lists no samples")

    def lines(self) -> Iterator[tuple[int, str]]:
        """The lines of every split with their numbers, but for blank ones."""
        with blaming(self.path), self.path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(map(str.strip, file), start=1) if line)


def stems(line: str, *columns: str) -> list[str]:
    """The fields of a line that has these columns, without any picture's extension."""
    fields = line.split()
    if len(fields) != len(columns):
        raise ValueError(f"expected {len(columns)} columns ({', '.join(columns)}) between tabs or spaces, got {line!r}")
    return [field.rpartition(".")[0] if field.lower().endswith(PICTURE_EXTENSIONS) else field for field in fields]


class FileDataset(ExampleDataset):
    """The samples of a listing. Opening checks every line, and that every listed file exists.

    The lines are kept in one buffer and parsed again on use. Objects for each row would take several times the memory,
    and every forked worker would copy them by touching their reference counts.
    """

    def __init__(self, listing: Listing, resolution: tuple[int, int]) -> None:
        super().__init__(resolution, listing.split)
        self._listing = listing
        self._text, self._bounds = bytearray(), array("Q", [0])
        folders = Folders()
        missing: dict[str, None] = {}
        for entry in listing.scan():
            if isinstance(entry, DataError):
                raise entry
            line, record = entry
            self._text += line.encode()
            self._bounds.append(len(self._text))
            missing.update((path, None) for path in record.paths() if not folders.has(path))
        if missing:
            shown = [*missing][:MISSING_FILES_SHOWN] + ["..."] * (len(missing) > MISSING_FILES_SHOWN)
            raise DataError(listing.path, f"needs files that do not exist ({len(missing)}): {', '.join(shown)}")
        if not len(self):
            raise NoSuchSplit(listing.path, f"has no row of the {listing.split} split")

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Example:
        loaded = load(self.record(index), self.resolution, paired=self.split in PAIRED_SPLITS)
        if isinstance(loaded, list):
            raise loaded[0]
        return loaded

    def record(self, index: int) -> Record:
        """The files that item `index` is made from."""
        row = range(len(self))[index]
        record = self._listing.parse(self._text[self._bounds[row] : self._bounds[row + 1]].decode())
        assert record, "only lines of this split were kept"
        return record
