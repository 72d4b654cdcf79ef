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


class MatchedFiles(PersonFiles):
    """Someone who is known to wear the same garment as their row's person."""

    __slots__ = ()


class PlainPhoto(NamedTuple):
    """A person's photo that has no parse map, and perhaps no keypoints, until a model makes them."""

    image: str
    keypoints: str | None = None


class LayFlatFiles(NamedTuple):
    image: str
    mask: str | None = None

    def paths(self) -> tuple[str, ...]:
        return (self.image, self.mask) if self.mask else (self.image,)


class Record(NamedTuple):
    person: PersonFiles
    garments: Mapping[str, LayFlatFiles | PersonFiles]  # by kind; a person stands for the garment that they wear
    layout: Layout = Layout()

    @property
    def has_unmatched_pair(self) -> bool:
        """Whether a garment is worn in another photo, and nothing says that it is the one which the person wears."""
        return any(type(files) is PersonFiles and files.image != self.person.image for files in self.garments.values())

    def paths(self) -> Iterator[str]:
        for files in (self.person, *self.garments.values()):
            yield from files.paths()
