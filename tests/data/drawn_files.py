"""Writes drawn figures as a DressCode folder and as a manifest."""

import json
from random import Random

import numpy as np
from PIL import Image, ImageOps

from mmvto_fast.data.preprocess.photos import Part
from mmvto_fast.data.procedural.drawing import draw_lay_flat, draw_person
from mmvto_fast.data.procedural.scene import random_scene

CATEGORIES = {"upper_body": "upper", "lower_body": "lower", "dresses": "full"}
LABELS = {
    Part.HEAD: 11,
    Part.NECK: 11,
    Part.ARMS: 14,
    Part.LEGS: 12,
    Part.SHOES: 9,
    Part.UPPER: 4,
    Part.LOWER: 6,
    Part.FULL: 7,
}


def widened(picture, fill):
    """From the drawings' 2:1 to the public sets' 4:3."""
    return ImageOps.expand(picture, (picture.height // 8, 0), fill)


def write_person(scene, image, parse_map, keypoints, height=256):
    person = draw_person(scene, height)
    widened(person.picture, scene.backdrop).save(image, quality=95)
    labels = np.array([LABELS.get(part, 0) for part in Part], np.uint8)[person.parts]
    widened(Image.fromarray(labels), 0).save(parse_map)
    points = (person.keypoints + np.array([height // 8, 0])) * 512 / height
    keypoints.write_text(json.dumps({"keypoints": [[*xy, 0.9, 40 - row] for row, xy in enumerate(points.tolist())]}))


def write_lay_flat(clothes, image, mask=None, height=256):
    garment = draw_lay_flat(clothes, height)
    on_white = Image.new("RGB", garment.picture.size, "white")
    on_white.paste(garment.picture, mask=Image.fromarray(garment.mask))
    widened(on_white, "white").save(image, quality=95)
    if mask:
        widened(Image.fromarray(garment.mask), 0).save(mask)


def write_dress_code(root, height=256):
    """Category c has the people and garments c0 and c1."""
    lists = {"train_pairs.txt": (0, 0), "test_pairs_paired.txt": (1, 1), "test_pairs_unpaired.txt": (1, 0)}
    for number, (category, kind) in enumerate(CATEGORIES.items()):
        folder = root / category
        for name in ("images", "label_maps", "keypoints"):
            (folder / name).mkdir(parents=True)
        for item in (f"{number}0", f"{number}1"):
            scene = random_scene(Random(item), [kind])
            names = f"images/{item}_0.jpg", f"label_maps/{item}_4.png", f"keypoints/{item}_2.json"
            write_person(scene, *(folder / name for name in names), height)
            write_lay_flat(scene.outfit.only(kind), folder / f"images/{item}_1.jpg", height=height)
        for name, (person, garment) in lists.items():
            pair = f"{number}{person}_0.jpg\t{number}{garment}_1.jpg"
            (folder / name).write_text(f"{pair}\n")
            with (root / name).open("a") as file:
                print(pair, number, sep="\t", file=file)
    (root / "multigarment_test_triplets.txt").write_text("21_0.jpg\t00_1.jpg\t10_1.jpg\n")
    return root


def person_entry(name):
    return {"image": f"{name}.jpg", "parse_map": f"{name}.png", "labels": "dress_code", "keypoints": f"{name}.json"}


def write_manifest_files(folder, height=256):
    """Ann and Bea wear the same top and other bottoms; Cat shares nothing with them. `top` is that top, laid flat."""
    ann, bea, cat = (random_scene(Random(name), ["upper", "lower"]) for name in ("ann", "bea", "cat"))
    bea = bea._replace(outfit=ann.outfit._replace(bottom=bea.outfit.bottom))
    for name, scene in {"ann": ann, "bea": bea, "cat": cat}.items():
        write_person(scene, *(folder / f"{name}.{extension}" for extension in ("jpg", "png", "json")), height)
    write_lay_flat(ann.outfit.only("upper"), folder / "top.jpg", folder / "top.png", height)
    return folder


def row(**changes):
    return {"person": person_entry("ann"), "garments": {"upper": {"image": "top.jpg", "mask": "top.png"}}} | changes


def write_manifest(folder, *rows):
    """A row is a dict, or a line as it is."""
    lines = (line if isinstance(line, str) else json.dumps(line) for line in rows)
    path = folder / "data.jsonl"
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)
