"""Completes one row of a manifest. Each file that it makes is named by a digest of its inputs, and so is made once."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from mmvto_fast.annotation import matching, photos, prompts
from mmvto_fast.annotation.models import SEGMENTER, Models
from mmvto_fast.annotation.prompts import Unsure
from mmvto_fast.data.batch import PAIRED_SPLITS
from mmvto_fast.data.errors import DataError, blaming
from mmvto_fast.data.pictures import read_cut_out, read_picture
from mmvto_fast.data.records import LayFlatFiles, PersonFiles
from mmvto_fast.data.sources.keypoints import read_keypoints
from mmvto_fast.data.sources.loading import load_garment, load_person
from mmvto_fast.data.sources.manifest import VERSION
from mmvto_fast.publishing import write_file

FILES_FOLDER = "annotations"
Entry = dict[str, Any]  # a row's person, or one of its garments
_PALETTE = [level for label in range(20) for level in (label * 97 % 256, label * 57 % 256, label * 181 % 256)]


class Annotator:
    """With `known_pairs`, worn pairs are taken at their word and not matched."""

    def __init__(self, out: Path, models: Models, known_pairs: bool = False) -> None:
        self._out, self._models, self._known_pairs = out, models, known_pairs
        self._appearance = functools.lru_cache(maxsize=64)(self._appearance_of)

    def completed(self, given: dict[str, Any], split: str) -> dict[str, Any]:
        """`given` has absolute paths. Raises a `DataError` for a bad file, which is caused by `Unsure` for a doubt."""
        row, added = copy.deepcopy(given), dict[str, str]()
        garments, is_paired = row["garments"], split in PAIRED_SPLITS
        worn = {kind for kind, entry in garments.items() if self._is_worn(entry)}
        certain = tuple(kind for kind in garments if is_paired and kind not in worn)
        added |= {f"person.{key}": model for key, model in self._person(row["person"], certain).items()}
        for kind, entry in garments.items():
            new = self._person(entry, () if is_paired else (kind,)) if kind in worn else self._lay_flat(entry)
            if kind in worn and is_paired and "same_garment" not in entry:
                entry["same_garment"], by_model = self._is_same(row["person"], entry, kind)
                new |= {"same_garment": self._models.embedder} if by_model else {}
            added |= {f"garments.{kind}.{key}": model for key, model in new.items()}
        for name, model in added.items():
            marks = row.setdefault("model_labelled", {})
            marks[model] = [*marks.get(model, ()), name]
        return row if row == given else row | {"version": VERSION}

    def is_worn(self, image: str) -> bool:
        def decide(draft: Path) -> None:
            draft.write_text(json.dumps(photos.is_worn(self._models, image, read_picture(image))))

        return (
            photos.keypoints_beside(image) is not None
            or Path(self._made("worn.json", image, (), decide)).read_text() == "true"
        )

    def looks_alike(self, person: Entry, garment: Entry, kind: str) -> bool:
        return matching.same_garment(*(self._appearance(_files(entry), kind) for entry in (person, garment)))

    def _is_worn(self, entry: Entry) -> bool:
        if entry.keys() & {"keypoints", "parse_map", "same_garment"}:
            return True
        return "mask" not in entry and (entry.pop("worn") if "worn" in entry else self.is_worn(entry["image"]))

    def _person(self, entry: Entry, kinds: tuple[str, ...]) -> dict[str, str]:
        """Fills the entry in, and gives the model behind each new key."""
        image, models, added = entry["image"], self._models, {}

        def write_pose(draft: Path) -> None:
            points = photos.find_pose(models, read_picture(image)).astype(float).round(3).ravel().tolist()
            draft.write_text(json.dumps({"version": 1.3, "people": [{"pose_keypoints_2d": points}]}))

        def write_parse_map(draft: Path) -> None:
            picture = read_picture(image)
            keypoints = read_keypoints(entry["keypoints"], None, picture.size)
            labels = Image.fromarray(photos.find_parse_map(models, picture, keypoints, kinds))
            labels.putpalette(_PALETTE)
            labels.save(draft)

        entry.pop("worn", None)
        if "keypoints" not in entry and (beside := photos.keypoints_beside(image)):
            entry["keypoints"] = beside
        if "keypoints" not in entry:
            entry["keypoints"] = self._made("keypoints.json", image, (models.pose_model,), write_pose)
            added["keypoints"] = models.pose_model
        if "parse_map" not in entry:
            inputs = models.segmenter, _digest(entry["keypoints"]), sorted(kinds)
            entry |= {"parse_map": self._made("parse.png", image, inputs, write_parse_map), "labels": "cihp"}
            added["parse_map"] = models.segmenter
        return added

    def _lay_flat(self, entry: Entry) -> dict[str, str]:
        entry.pop("worn", None)
        if "mask" in entry or read_cut_out(entry["image"])[1] is not None:
            return {}

        def write_mask(draft: Path) -> None:
            Image.fromarray(prompts.lay_flat_mask(self._models.prompter(read_picture(entry["image"])))).save(draft)

        model = self._models.segmenter if self._models.is_promptable else SEGMENTER
        entry["mask"] = self._made("mask.png", entry["image"], (model,), write_mask)
        return {"mask": model}

    def _is_same(self, person: Entry, wearer: Entry, kind: str) -> tuple[bool, bool]:
        """And whether the embedder said so."""
        both = [load_person(PersonFiles(*(entry[key] for key in PersonFiles._fields))) for entry in (person, wearer)]
        if not all(photo.wears(kind) for photo in both):
            return False, False
        if self._known_pairs or person["image"] == wearer["image"]:
            return True, False

        def decide(draft: Path) -> None:
            draft.write_text(json.dumps(self.looks_alike(person, wearer, kind)))

        files = [_digest(path) for path in (person["parse_map"], wearer["image"], wearer["parse_map"])]
        verdict = self._made("match.json", person["image"], (self._models.embedder, kind, files), decide)
        return Path(verdict).read_text() == "true", True

    def _appearance_of(self, files: PersonFiles | LayFlatFiles, kind: str) -> matching.Appearance:
        return matching.appearance(self._models, load_garment(files, kind))

    def _made(self, ending: str, image: str, inputs: object, write: Callable[[Path], None]) -> str:
        key = hashlib.sha256(repr((_digest(image), inputs)).encode()).hexdigest()
        path = self._out / FILES_FOLDER / key[:2] / f"{Path(image).stem[:40]}-{key[:20]}-{ending}"
        if not path.exists():
            try:
                write_file(path, write)
            except Unsure as doubt:
                raise DataError(image, str(doubt)) from doubt
        return str(path)


def _files(entry: Entry) -> PersonFiles | LayFlatFiles:
    kind = PersonFiles if "parse_map" in entry else LayFlatFiles
    return kind(**{key: entry[key] for key in kind._fields if key in entry})


def _digest(path: str) -> str:
    with blaming(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
