"""One person or one garment, named as a user names them: by a picture's path, or as `procedural:N`."""

from __future__ import annotations

import os
import re
from pathlib import Path

from mmvto_fast.data.batch import ExampleDataset
from mmvto_fast.data.errors import DataError
from mmvto_fast.data.preprocess.photos import GarmentPhoto, PersonPhoto
from mmvto_fast.data.procedural.dataset import SPLIT_LENGTHS, Procedural
from mmvto_fast.data.records import LayFlatFiles, PersonFiles, PlainPhoto
from mmvto_fast.data.sources.dress_code import dress_code_person
from mmvto_fast.data.sources.folders import Folders
from mmvto_fast.data.sources.listing import FileDataset
from mmvto_fast.data.sources.loading import load_garment, load_person
from mmvto_fast.data.sources.opening import PROCEDURAL
from mmvto_fast.data.sources.schemes import SCHEMES
from mmvto_fast.data.sources.viton_hd import VitonFiles
from mmvto_fast.formats import brief

Name = str | os.PathLike[str]
Person = Name | PersonFiles | PersonPhoto | PlainPhoto  # `annotation.photos` opens the last
Garment = Name | LayFlatFiles | PersonFiles | GarmentPhoto | PlainPhoto  # a person stands for what they wear

_DRAWN_SPLIT = "test"


def open_person(person: Name | PersonFiles | PersonPhoto, resolution: tuple[int, int]) -> PersonPhoto:
    """A picture inside a VITON-HD or DressCode folder brings that set's annotations; any other needs `PersonFiles`."""
    if isinstance(person, PersonPhoto):
        return person
    if isinstance(person, PersonFiles):
        return load_person(_checked(person))
    if (index := _drawn_index(person)) is not None:
        return person_of(Procedural(resolution, _DRAWN_SPLIT), index)
    files = _files_of(person)
    if isinstance(files, LayFlatFiles):
        raise DataError(
            files.image,
            "is not a person's photo in a VITON-HD or DressCode folder, so it needs its parse map, the kind of labels "
            "in that, and its keypoints (--parse-map, --labels and --keypoints, or a PersonFiles)",
        )
    return load_person(files)


def open_garment(
    garment: Name | LayFlatFiles | PersonFiles | GarmentPhoto, kind: str, resolution: tuple[int, int]
) -> GarmentPhoto:
    """A picture is a lay-flat photo, unless it is a person's inside a VITON-HD or DressCode folder."""
    if isinstance(garment, GarmentPhoto):
        return garment
    if isinstance(garment, LayFlatFiles | PersonFiles):
        return load_garment(_checked(garment) if isinstance(garment, PersonFiles) else garment, kind)
    if (index := _drawn_index(garment)) is not None:
        drawn = Procedural(resolution, _DRAWN_SPLIT, kinds=[kind])
        return drawn.garments(drawn.scene(index).outfit, index)[kind]
    return load_garment(_files_of(garment), kind)


def unannotated_path(subject: object) -> str | None:
    """The photo that this names, if it has neither annotations nor a mask beside it, nor is a DressCode garment."""
    if not isinstance(subject, str | os.PathLike) or _drawn_index(subject) is not None:
        return None
    files, path = _files_of(subject), Path(subject)
    is_product = path.stem.endswith("_1") and (path.parent.parent / "label_maps").is_dir()
    return files.image if isinstance(files, LayFlatFiles) and files.mask is None and not is_product else None


def person_of(dataset: ExampleDataset, index: int) -> PersonPhoto:
    """The person of an item, before any preprocessing."""
    if isinstance(dataset, Procedural):
        return dataset.person(dataset.scene(index))
    if isinstance(dataset, FileDataset):
        return load_person(dataset.record(index).person)
    raise TypeError(f"dataset must come from open_dataset, got {type(dataset).__name__}")


def _checked(files: PersonFiles) -> PersonFiles:
    if files.labels not in SCHEMES:
        raise ValueError(f"labels must be one of {', '.join(SCHEMES)}, got {brief(files.labels)}")
    return files


def _drawn_index(name: Name) -> int | None:
    source, _, number = os.fspath(name).partition(":")
    if source != PROCEDURAL:
        return None
    count = SPLIT_LENGTHS[_DRAWN_SPLIT]
    if not (re.fullmatch("[0-9]{1,9}", number) and int(number) < count):
        raise ValueError(f"a drawn figure or garment is {PROCEDURAL}:N with N from 0 to {count - 1}, got {brief(name)}")
    return int(number)


def _files_of(name: Name) -> PersonFiles | LayFlatFiles:
    path = Path(name).expanduser().absolute()
    if not os.path.isfile(path):
        raise DataError(name if isinstance(name, str) else path, "no such file")
    folder, home = path.parent.name, path.parent.parent
    files: PersonFiles | LayFlatFiles | None = None
    if folder == "image":
        files = VitonFiles(home).person(path.stem)
    elif folder == "cloth":
        files = VitonFiles(home).garment(path.stem)
    elif folder == "images" and path.stem.endswith("_0"):
        files = dress_code_person(str(path), path.stem, Folders())
    # A folder of one's own may have such a name too, and then has no annotations beside it.
    if files and any(os.path.isdir(os.path.dirname(annotation)) for annotation in files.paths()[1:]):
        return files._replace(image=str(path))
    return LayFlatFiles(str(path))
