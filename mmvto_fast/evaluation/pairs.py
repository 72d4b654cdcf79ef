"""Each generated picture beside the photo of the person that it was made from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from mmvto_fast.data.batch import PAIRED_SPLITS, ExampleDataset
from mmvto_fast.data.errors import DataError, first_few
from mmvto_fast.data.pictures import read_labels, read_picture
from mmvto_fast.data.preprocess import framed_picture
from mmvto_fast.data.preprocess.framing import Box, Frame
from mmvto_fast.data.preprocess.photos import GREY
from mmvto_fast.data.results import DESCRIPTION_FILE, ONE_PERSON, PICTURES_FOLDER, picture_path, read_description
from mmvto_fast.data.sources.folders import PICTURE_EXTENSIONS, Folders
from mmvto_fast.data.sources.listing import FileDataset
from mmvto_fast.data.sources.opening import PROCEDURAL, open_dataset
from mmvto_fast.data.sources.subjects import person_of
from mmvto_fast.formats import brief


class Pairs(Dataset[tuple[Tensor, Tensor]]):
    """Item i is (generated, true), each [3, H, W] uint8, without any padding that framing has added. Reading one
    whose files are missing or bad raises `DataError`. Of the data set, only the person's photo and parse map are read.

    The arguments override the folder's `sampling.json`. Without that file `data`, `split` and `resolution` are needed,
    and `count` is the whole split by default.
    """

    def __init__(
        self,
        folder: Path,
        data: str | None = None,
        split: str | None = None,
        resolution: tuple[int, int] | None = None,
        count: int | None = None,
    ) -> None:
        if not folder.is_dir():
            raise DataError(folder, "no such folder")
        self.sampling = read_description(folder) if (folder / DESCRIPTION_FILE).exists() else None
        if self.sampling:
            if self.sampling["split"] == ONE_PERSON:
                raise DataError(folder, "was sampled with --person, and only a list sampled with --data can be scored")
            if split not in (None, self.sampling["split"]):
                raise DataError(folder, f"its pictures are of the {self.sampling['split']} split, not of {split}")
            data, split = data or self.sampling["data"], self.sampling["split"]
            resolution = resolution or (self.sampling["height"], self.sampling["width"])
            count = count or self.sampling["count"]
        if not (data and split and resolution):
            advice = "finish sampling, or give --data, --split and --resolution for another method's pictures"
            raise DataError(folder, f"has no {DESCRIPTION_FILE}: {advice}")
        self.data = data if data == PROCEDURAL else str(Path(data).expanduser().absolute())
        self.dataset = open_dataset(data, resolution, split, check_files=False)
        count = len(self.dataset) if count is None else count
        if not 0 < count <= len(self.dataset):
            raise DataError(data, f"has {len(self.dataset)} items in {split}, so {brief(count)} cannot be scored")
        self.named_by, self._paths = _find_pictures(folder, self.dataset, count)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        generated = _read_scaled(self._paths[index], self.dataset.resolution)
        true, shown = self._true_picture(index)
        return generated[shown.slices].permute(2, 0, 1), true[shown.slices].permute(2, 0, 1)

    def _true_picture(self, index: int) -> tuple[Tensor, Box]:
        """And the part of it that shows the photo."""
        if isinstance(self.dataset, FileDataset):
            files = self.dataset.record(range(len(self))[index]).person
            photo = read_picture(files.image)
            labels = read_labels(files.parse_map, photo.size)
        else:
            photo, labels, _ = person_of(self.dataset, index)
        frame = Frame.for_person(Box.around(labels), photo.size, self.dataset.resolution)
        return framed_picture(photo, labels, self.dataset.resolution), frame.without_padding(photo.size)

    @property
    def why_unpaired(self) -> str | None:
        """Why a person's photo is not what their generated picture should be, or None if it is."""
        if self.dataset.split not in PAIRED_SPLITS:
            return f"{self.dataset.split} is not a paired split"
        return "the pictures were given another layout" if self.sampling and self.sampling.get("layout") else None

    def protocol(self) -> dict[str, Any]:
        height, width = self.dataset.resolution
        return {
            "data": self.data,
            "split": self.dataset.split,
            "items_in_split": len(self.dataset),
            "height": height,
            "width": width,
            "pictures_named_by": self.named_by,
            "true_pictures": "the person's photo of each scored item, framed as for training",
            "padding": "cut from both pictures",
            "resizing": "to height and width: bilinear with antialiasing, on uint8",
            "sampling": self.sampling,
        }


def _find_pictures(folder: Path, dataset: ExampleDataset, count: int) -> tuple[str, list[str]]:
    """Pictures are named by item, as `sample` writes them, or after the person's photo, as most methods do."""
    home = str(folder / PICTURES_FOLDER if (folder / PICTURES_FOLDER).is_dir() else folder)
    stems = {"item": [picture_path(folder, index).stem for index in range(count)]}
    if isinstance(dataset, FileDataset) and not (folder / DESCRIPTION_FILE).exists():
        people = [Path(dataset.record(index).person.image).stem for index in range(count)]
        if len(set(people)) == count:
            stems = {"person": people, **stems}  # first, since photos may have six-digit names of their own
    files = Folders()
    extensions = sorted(PICTURE_EXTENSIONS, key=lambda extension: extension != ".png")
    paths = {naming: [files.find([home], stem, extensions) for stem in names] for naming, names in stems.items()}
    naming = max(paths, key=lambda naming: sum(map(files.has, paths[naming])))
    if not any(map(files.has, paths[naming])):
        names = [Path(path).name for path in paths[naming]]
        raise DataError(home, f"has none of the {count:,} pictures: {first_few(names)}")
    return naming, paths[naming]


def _read_scaled(path: str, resolution: tuple[int, int]) -> Tensor:
    picture, (height, width) = read_picture(path), resolution
    if picture.height * width != picture.width * height:  # stretched, it would not line up with the photo
        size = f"{picture.height}x{picture.width}"
        raise DataError(path, f"is {size}, which does not scale to {height}x{width}; give --resolution {size}")
    return Frame(Box(0, 0, *picture.size), resolution).picture(picture, GREY)
