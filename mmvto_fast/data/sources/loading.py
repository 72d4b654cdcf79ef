"""From a record's files to photos, noting every bad file on the way and not only the first."""

from __future__ import annotations

from collections.abc import Callable

from mmvto_fast.data.batch import Example
from mmvto_fast.data.errors import DataError
from mmvto_fast.data.pictures import read_labels, read_mask, read_picture, read_unmasked_garment
from mmvto_fast.data.preprocess import prepare
from mmvto_fast.data.preprocess.colours import same_colours
from mmvto_fast.data.preprocess.photos import GarmentPhoto, PersonPhoto
from mmvto_fast.data.preprocess.replacement import replaced_kinds
from mmvto_fast.data.records import LayFlatFiles, MatchedFiles, PersonFiles, Record
from mmvto_fast.data.sources.keypoints import read_keypoints
from mmvto_fast.data.sources.schemes import parsed_person


def load(record: Record, resolution: tuple[int, int], paired: bool) -> Example | list[DataError]:
    """What the model receives, or all that is wrong with the record's files.

    In a `paired` record the person wears the garments given. One that someone else wears, and that has not been
    matched, is only a candidate: it is dropped if the colours differ.
    """
    reader = _Reader()
    person = reader.person(record.person)
    garments = {}
    for kind, files in record.garments.items():
        if isinstance(files, LayFlatFiles):
            if paired and person and not any(map(person.wears, replaced_kinds(person, [kind]))):
                # Nothing would be hidden, and the model would learn to copy.
                reader.note_absent(record.person, kind)
            garment = reader.lay_flat(files)
        elif paired:
            garment = reader.shared_garment(files, kind, person)
        else:
            garment = reader.worn_garment(files, kind)
        if garment:
            garments[kind] = garment
    if reader.faults or person is None:
        return reader.faults
    if not garments:
        others = ", ".join(dict.fromkeys(files.image for files in record.garments.values()))
        return [DataError(record.person.image, f"shares no {' or '.join(record.garments)} garment with {others}")]
    return prepare(person, garments, record.layout, resolution)


def load_person(files: PersonFiles) -> PersonPhoto:
    reader = _Reader()
    return reader.or_fault(reader.person(files))


def load_garment(files: LayFlatFiles | PersonFiles, kind: str) -> GarmentPhoto:
    reader = _Reader()
    return reader.or_fault(
        reader.lay_flat(files) if isinstance(files, LayFlatFiles) else reader.worn_garment(files, kind)
    )


class _Reader:
    """Each method gives None, and adds to `faults`, where a file is bad."""

    def __init__(self) -> None:
        self.faults: list[DataError] = []
        self._people: dict[PersonFiles, PersonPhoto | None] = {}  # one photo can fill all three slots

    def or_fault[Result](self, result: Result | None) -> Result:
        if result is None:
            raise self.faults[0]
        return result

    def person(self, files: PersonFiles) -> PersonPhoto | None:
        if files not in self._people:
            self._people[files] = self._read_person(files)
        return self._people[files]

    def lay_flat(self, files: LayFlatFiles) -> GarmentPhoto | None:
        if files.mask is None:
            return self._attempt(read_unmasked_garment, files.image)
        picture = self._attempt(read_picture, files.image)
        mask = self._attempt(read_mask, files.mask, picture.size if picture else None)
        return None if picture is None or mask is None else GarmentPhoto.lay_flat(picture, mask)

    def worn_garment(self, files: PersonFiles, kind: str) -> GarmentPhoto | None:
        wearer = self.person(files)
        if wearer and not wearer.wears(kind):
            self.note_absent(files, kind)
            return None
        return wearer.garment(kind) if wearer else None

    def shared_garment(self, files: PersonFiles, kind: str, person: PersonPhoto | None) -> GarmentPhoto | None:
        """Also None, with no fault, where the two people do not both wear it."""
        wearer = self.person(files)
        if not (person and wearer and person.wears(kind) and wearer.wears(kind)):
            return None
        garment = wearer.garment(kind)
        return garment if isinstance(files, MatchedFiles) or same_colours(garment, person.garment(kind)) else None

    def note_absent(self, files: PersonFiles, kind: str) -> None:
        self.faults.append(DataError(files.parse_map, f"shows no {kind} garment, going by the {files.labels} labels"))

    def _read_person(self, files: PersonFiles) -> PersonPhoto | None:
        picture = self._attempt(read_picture, files.image)
        labels = self._attempt(read_labels, files.parse_map, picture.size if picture else None)
        keypoints = self._attempt(read_keypoints, files.keypoints, labels)
        if picture is None or labels is None or keypoints is None:
            return None
        try:
            return parsed_person(picture, labels, keypoints, files.labels)
        except ValueError as error:
            self.faults.append(DataError(files.parse_map, str(error)))
            return None

    def _attempt[**Arguments, Result](
        self, read: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result | None:
        try:
            return read(*args, **kwargs)
        except DataError as fault:
            self.faults.append(fault)
            return None
