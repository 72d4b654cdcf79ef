"""The DressCode folder structure: three categories of people, each with a lay-flat garment and no mask."""

from __future__ import annotations

import os
from pathlib import Path

from mmvto_fast.data.records import LayFlatFiles, PersonFiles, Record
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS, Folders
from mmvto_fast.data.sources.listing import Listing, stems
from mmvto_fast.formats import brief

CATEGORY_KINDS = {"upper_body": "upper", "lower_body": "lower", "dresses": "full"}
NUMBERED_CATEGORIES = {str(number): category for number, category in enumerate(CATEGORY_KINDS)}
SPLIT_LISTS = {
    "train": "train_pairs.txt",
    "test_paired": "test_pairs_paired.txt",
    "test": "test_pairs_unpaired.txt",
    "test_triplets": "multigarment_test_triplets.txt",
}


class DressCode(Listing):
    """The whole set, or the one category whose folder `folder` is."""

    def __init__(self, folder: Path, split: str) -> None:
        super().__init__(folder / SPLIT_LISTS[split], split)
        self._category = _category_of(folder)
        self._category_folders = (
            {self._category: folder} if self._category else {name: folder / name for name in CATEGORY_KINDS}
        )
        self._folders = Folders()

    @staticmethod
    def lives_in(folder: Path) -> bool:
        return _category_of(folder) is not None or any((folder / name).is_dir() for name in CATEGORY_KINDS)

    def parse(self, line: str) -> Record:
        if self.split == "test_triplets":
            person, upper, lower = stems(line, "person", "upper", "lower")
            garments = {"upper": self._garment(upper, "upper_body"), "lower": self._garment(lower, "lower_body")}
            return Record(self._person(person, "upper_body"), garments)
        if self._category:
            (person, garment), category = stems(line, "person", "garment"), self._category
        else:
            person, garment, number = stems(line, "person", "garment", "category")
            number = number.removesuffix(".0")  # as pandas may write it
            if number not in NUMBERED_CATEGORIES:
                raise ValueError(f"the category must be 0 (upper), 1 (lower) or 2 (dress), got {brief(number)}")
            category = NUMBERED_CATEGORIES[number]
        return Record(self._person(person, category), {CATEGORY_KINDS[category]: self._garment(garment, category)})

    def _person(self, stem: str, category: str) -> PersonFiles:
        return dress_code_person(self._image(stem, category), stem, self._folders)

    def _garment(self, stem: str, category: str) -> LayFlatFiles:
        return LayFlatFiles(self._image(stem, category))

    def _image(self, stem: str, category: str) -> str:
        """A triplet does not say which folders its photos are in, so `category` is only the first that is searched."""
        names = sorted(self._category_folders, key=lambda name: name != category)
        searched = names if self.split == "test_triplets" else names[:1]
        folders = [f"{self._category_folders[name]}/images" for name in searched]
        return self._folders.find(folders, stem, PICTURE_EXTENSIONS)


def dress_code_person(image: str, stem: str, folders: Folders) -> PersonFiles:
    home, number = os.path.dirname(os.path.dirname(image)), stem.removesuffix("_0")
    return PersonFiles(
        image=image,
        parse_map=folders.find([os.path.join(home, "label_maps")], f"{number}_4", (".png",)),
        labels="dress_code",
        keypoints=folders.find([os.path.join(home, "keypoints")], f"{number}_2", (".json",)),
    )


def _category_of(folder: Path) -> str | None:
    name = folder.absolute().name
    return name if name in CATEGORY_KINDS and (folder / "images").is_dir() else None
