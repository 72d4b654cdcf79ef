"""`python -m benchmarks.annotation_quality VITON_HD`: the annotating models against that set's own annotations.

It gives a row for each measure, over the photos of `train` and `test`. The prompts were tuned on `train`, so each row
also has the figure of `test` alone.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image

from benchmarks.command import run
from mmvto_fast.annotation import matching, photos, prompts
from mmvto_fast.annotation.models import Models
from mmvto_fast.bench.rows import stamped
from mmvto_fast.data.preprocess.agnostic import agnostic_image
from mmvto_fast.data.preprocess.photos import GarmentPhoto, Mask, PersonPhoto
from mmvto_fast.data.sources.loading import load_garment, load_person
from mmvto_fast.data.sources.schemes import parsed_person
from mmvto_fast.data.sources.viton_hd import VitonFiles
from mmvto_fast.environment import default_device

MODELS = Models()


def iou(found: Mask, true: Mask) -> float:
    return np.count_nonzero(found & true) / np.count_nonzero(found | true)


def worn_scores(person: PersonPhoto) -> dict[str, float]:
    labels = photos.find_parse_map(MODELS, person.picture, person.keypoints, ("upper",))
    found, top = parsed_person(person.picture, labels, person.keypoints, "cihp"), person.garment("upper").mask
    is_left = (np.asarray(agnostic_image(found, ["upper"])) == np.asarray(person.picture)).all(2)
    return {
        "tops, IoU": iou(found.garment("upper").mask, top),
        "top left in the agnostic image, %": 100 * is_left[top].mean(),
    }


def lay_flat_scores(garment: GarmentPhoto) -> dict[str, float]:
    size, mask = garment.picture.size, Image.fromarray(garment.mask)
    shade = Image.linear_gradient("L").resize(size).point(lambda level: 235 - level * 0.35).convert("RGB")
    grounds = {"its own": garment.picture, "a shaded": shade, "a white": Image.new("RGB", size, "white")}
    scores = {}
    for name, ground in grounds.items():
        try:
            found = prompts.lay_flat_mask(MODELS.prompter(Image.composite(garment.picture, ground, mask)))
        except prompts.Unsure:
            found = np.zeros_like(garment.mask)
        scores[f"lay-flat on {name} ground, IoU"] = iou(found, garment.mask)
    return scores


def main(root: Annotated[Path, typer.Argument(help="A folder with VITON-HD's `train` and `test`.")]) -> None:
    scores, worn, flat = defaultdict(list), [], []
    for split in ("train", "test"):
        files = VitonFiles(root / split)
        for path in sorted((root / split / "image").glob("*.jpg")):
            person, garment = load_person(files.person(path.stem)), load_garment(files.garment(path.stem), "upper")
            found = worn_scores(person) | lay_flat_scores(garment)
            for name, photo, truth in (("worn", person, True), ("lay-flat", garment, False)):
                verdict = MODELS.shows_person(photo.picture)
                found |= {f"{name} photos told": verdict is truth, f"{name} photos mistaken": verdict is (not truth)}
            typer.echo(f"{split}/{path.stem}: {found}", err=True)
            for name, value in found.items():
                scores[name].append((split, value))
            worn.append((split, matching.appearance(MODELS, person.garment("upper"))))
            flat.append(matching.appearance(MODELS, garment))
    for i, (split, first) in enumerate(worn):
        for j, second in enumerate(flat):
            scores[f"{'true' if i == j else 'false'} pairs kept"].append((split, matching.same_garment(first, second)))
    for name, values in scores.items():
        row = {"op": "annotation", "case": name, "of": len(values)} | summary([value for _, value in values])
        row["test"] = summary(tested := [value for split, value in values if split == "test"]) | {"of": len(tested)}
        print(json.dumps(stamped(row, default_device())), flush=True)


def summary(values: list[float]) -> dict[str, float]:
    if isinstance(values[0], bool):
        return {"count": sum(values)}
    return dict(zip(("least", "median", "most"), np.quantile(values, [0, 0.5, 1]).round(3).tolist(), strict=True))


if __name__ == "__main__":
    run(main)
