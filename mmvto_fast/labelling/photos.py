"""Which photo answers which of a row's layout questions, and how the labeller sees it.

As in the paper's section 3.1, it is the garment's photo. The person's is the target: answers read from it would tell
the try-on model part of what it is scored on.
"""

from __future__ import annotations

from typing import NamedTuple

from PIL import Image

from mmvto_fast.data.batch import PAIRED_SPLITS
from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.data.pictures import read_parse_map, read_picture
from mmvto_fast.data.preprocess.framing import Box, Frame
from mmvto_fast.data.preprocess.photos import GREY
from mmvto_fast.data.records import LayFlatFiles, PersonFiles, Record
from mmvto_fast.data.sources.loading import load, load_garment
from mmvto_fast.data.sources.schemes import SCHEMES
from mmvto_fast.model.conditions import GARMENT_KINDS

# Outermost first. A jacket is an upper garment, and none of the questions is about a lower one.
QUESTIONS_OF_KIND = {"upper": Layout._fields, "full": ("sleeve", "rolled")}
LAY_FLAT_QUESTIONS = ("sleeve",)  # the others ask how somebody wears it
_ANY_RESOLUTION = (2, 1)


class Photo(NamedTuple):
    files: PersonFiles | LayFlatFiles
    kind: str = "upper"

    @property
    def questions(self) -> tuple[str, ...]:
        return LAY_FLAT_QUESTIONS if isinstance(self.files, LayFlatFiles) else QUESTIONS_OF_KIND[self.kind]

    def read(self, resolution: tuple[int, int]) -> Image.Image:
        """Framed as for the try-on model, but not cut out: sleeves and hems are judged against the body."""
        if isinstance(self.files, LayFlatFiles):
            picture, mask, _ = load_garment(self.files, self.kind)
            frame = Frame.for_garment(Box.around(mask), resolution)
        else:
            picture = read_picture(self.files.image)
            parts = read_parse_map(self.files.parse_map, picture.size, SCHEMES[self.files.labels].label_parts)
            frame = Frame.for_person(Box.around(parts), picture.size, resolution)
        return Image.fromarray(frame.picture(picture, GREY).numpy())


def garment_photos(record: Record) -> list[Photo]:
    """Those that answer a question, outermost first."""
    return [Photo(record.garments[kind], kind) for kind in QUESTIONS_OF_KIND if kind in record.garments]


def answering_photo(record: Record, split: str) -> Photo | None:
    """The outermost garment that the try-on model is given. In a worn pair, that is one which both people wear."""
    photos = garment_photos(record)
    if split in PAIRED_SPLITS and photos and isinstance(photos[0].files, PersonFiles):
        example = load(record, _ANY_RESOLUTION, paired=True)
        if isinstance(example, list):
            raise example[0]
        photos = [photo for photo in photos if example.present[GARMENT_KINDS.index(photo.kind)]]
    return photos[0] if photos else None
