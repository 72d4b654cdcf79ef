"""A text file that lists one sample a line, and the data set that it makes."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mmvto_fast.data.batch import PAIRED_SPLITS, Example, ExampleDataset
from mmvto_fast.data.errors import DataError, NoSuchSplit, blaming, first_few
from mmvto_fast.data.records import Record
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS, Folders
from mmvto_fast.data.sources.loading import load
from mmvto_fast.formats import brief

MAX_LIST_BYTES, MAX_LINES, MAX_LINE_LENGTH = 2**31, 10_000_000, 2**16
MAX_BAD_LINES = 100  # a file with more is no such list
SEPARATORS = " \t,;"  # between the columns of a pair list; a line of nothing else is blank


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
        number = bad_lines = 0
        for number, line in self.lines():
            try:
                record = self.parse(line)
            except ValueError as error:
                yield DataError(self.path, f"line {number}: {error}")
                if (bad_lines := bad_lines + 1) == MAX_BAD_LINES:
                    raise DataError(self.path, f"not read past its first {MAX_BAD_LINES} bad lines") from error
            else:
                if record:
                    yield line, record
        if not number:
            yield DataError(self.path, "lists no samples")

    def lines(self) -> Iterator[tuple[int, str]]:
        """The lines of every split with their numbers, but for blank ones."""
        with blaming(self.path):
            _check_size(self.path)
            with self.path.open(encoding="utf-8-sig") as file:
                for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), start=1):
                    if len(line.removesuffix("\n")) > MAX_LINE_LENGTH:
                        raise ValueError(f"line {number} is longer than the limit of {MAX_LINE_LENGTH:,} characters")
                    if line.strip().strip(SEPARATORS):
                        yield number, line.strip()


def _check_size(path: Path) -> None:
    """At the speed of the disk, since parsing a list up to its limit takes minutes."""
    if not path.is_file() or path.stat().st_size > MAX_LIST_BYTES:
        raise ValueError(f"a list must be an ordinary file of at most {MAX_LIST_BYTES:,} bytes")
    if path.stat().st_size > MAX_LINES:
        with path.open(encoding="latin-1") as file:  # any bytes, and any line ends
            if sum(block.count("\n") for block in iter(partial(file.read, 2**20), "")) > MAX_LINES:
                raise ValueError(f"has more lines than the limit of {MAX_LINES:,}")


def stems(line: str, *columns: str) -> list[str]:
    """The fields of a line that has these columns, without any picture's extension."""
    fields = re.findall(rf'[^\s"{SEPARATORS}]+', line)
    if len(fields) != len(columns):
        raise ValueError(f"expected {len(columns)} columns ({', '.join(columns)}), got {brief(line)}")
    return [field.rpartition(".")[0] if field.lower().endswith(PICTURE_EXTENSIONS) else field for field in fields]


class FileDataset(ExampleDataset):
    """The samples of a listing. Opening checks every line, and with `check_files` that every listed file exists.

    The lines are kept in one buffer and parsed again on use. Objects for each row would take several times the memory,
    and every forked worker would copy them by touching their reference counts.
    """

    def __init__(self, listing: Listing, resolution: tuple[int, int], check_files: bool = True) -> None:
        super().__init__(resolution, listing.split)
        self._listing = listing
        self._text, self._bounds = bytearray(), array("Q", [0])
        self.unmatched_pairs = 0  # rows for which only colours say that two people wear the same garment
        folders = Folders()
        missing: dict[str, None] = {}
        for entry in listing.scan():
            if isinstance(entry, DataError):
                raise entry
            line, record = entry
            self._text += line.encode()
            self._bounds.append(len(self._text))
            self.unmatched_pairs += listing.split in PAIRED_SPLITS and record.has_unmatched_pair
            if check_files:
                missing.update((path, None) for path in record.paths() if not folders.has(path))
        if missing:
            raise DataError(listing.path, f"needs files that do not exist ({len(missing)}): {first_few(missing)}")
        if not len(self):
            raise NoSuchSplit(listing.path, f"has no row of the {listing.split} split")

    @property
    def objection_to_training(self) -> str | None:
        if not self.unmatched_pairs:
            return None
        path = self._listing.path
        return (
            f"{path} has worn pairs that nothing but their colours vouches for, in {self.unmatched_pairs:,} rows. "
            f"`mmvto-fast annotate {path} --out DIR` matches them, or with --known-pairs declares them known, "
            'as does "same_garment": true beside a garment\'s image; then train on DIR/manifest.jsonl'
        )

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
