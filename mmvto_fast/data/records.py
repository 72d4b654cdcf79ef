"""The files of one sample, in the one form that every source lists them in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mmvto_fast.data.layout.questions import Layout


class PersonFiles(NamedTuple):
    image: str
    parse_map: str
    labels: str  # a key of `SCHEMES`
    keypoints: str

    def paths(self) -> tuple[str, ...]:
        return self.image, self.parse_map, self.keypoints


class LayFlatFiles(NamedTuple):
    image: str
    mask: str | None = None

    def paths(self) -> tuple[str, ...]:
        return (self.image, self.mask) if self.mask else (self.image,)


class Record(NamedTuple):
    person: PersonFiles
    garments: Mapping[str, LayFlatFiles | PersonFiles]  # by kind; a person stands for the garment that they wear
    layout: Layout = Layout()

    def paths(self) -> Iterator[str]:
        for files in (self.person, *self.garments.values()):
            yield from files.paths()
