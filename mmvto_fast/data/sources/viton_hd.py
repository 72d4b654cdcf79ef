"""The VITON-HD folder structure: people and lay-flat tops."""

from __future__ import annotations

from pathlib import Path

from mmvto_fast.data.batch import PAIRED_SPLITS
from mmvto_fast.data.errors import NoSuchSplit
from mmvto_fast.data.records import LayFlatFiles, PersonFiles, Record
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS, Folders
from mmvto_fast.data.sources.listing import Listing, stems

SPLIT_FOLDERS = {"train": "train", "test_paired": "test", "test": "test"}


class VitonHD(Listing):
    """The people of `train_pairs.txt` or `test_pairs.txt`, each with one upper garment."""

    def __init__(self, root: Path, split: str) -> None:
        if split not in SPLIT_FOLDERS:
            raise NoSuchSplit(root, f"VITON-HD has no {split} split")
        super().__init__(root / f"{SPLIT_FOLDERS[split]}_pairs.txt", split)
        self._files = VitonFiles(root / SPLIT_FOLDERS[split])

    @staticmethod
    def lives_in(folder: Path) -> bool:
        return any((folder / name).is_dir() for name in SPLIT_FOLDERS.values())

    def parse(self, line: str) -> Record:
        person, garment = stems(line, "person", "garment")
        if self.split in PAIRED_SPLITS:
            garment = person  # both lists pair people with someone else's top, which their photo does not show
        return Record(self._files.person(person), {"upper": self._files.garment(garment)})


class VitonFiles:
    """Finds the files of a person or a garment in `train/` or `test/`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._folders = Folders()

    def person(self, stem: str) -> PersonFiles:
        # The second folder names are those of the authors' demo download.
        return PersonFiles(
            image=self._find(["image"], stem),
            parse_map=self._find(["image-parse-v3", "image-parse"], stem, (".png",)),
            labels="viton_hd",
            keypoints=self._find(["openpose_json", "openpose-json"], f"{stem}_keypoints", (".json",)),
        )

    def garment(self, stem: str) -> LayFlatFiles:
        return LayFlatFiles(self._find(["cloth"], stem), self._find(["cloth-mask"], stem))

    def _find(self, folder_names: list[str], stem: str, extensions: tuple[str, ...] = PICTURE_EXTENSIONS) -> str:
        return self._folders.find([f"{self._folder}/{name}" for name in folder_names], stem, extensions)
