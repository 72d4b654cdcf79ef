"""Writes a small VITON-HD folder of drawn figures."""

import json
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageOps

from mmvto_fast.data.preprocess.photos import Part
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import random_scene

# Each person's own top is a plain rectangle, so a test can tell whose it was given.
CLOTH_COLOURS = {"00000_00": (220, 30, 30), "00001_00": (30, 30, 220)}
PAIRS = "00000_00.jpg 00001_00.jpg\n00001_00.jpg 00000_00.jpg\n"
LABELS = {Part.HEAD: 13, Part.NECK: 10, Part.ARMS: 14, Part.LEGS: 16, Part.SHOES: 18, Part.UPPER: 5, Part.LOWER: 9}
HEIGHT, WIDTH, BORDER = 256, 192, 32


def body_25(points, confidence=0.9):
    """One entry of `people`, from 18 points. The 7 that BODY_25 adds get a place where no real one is."""
    rows = [[float(x), float(y), confidence] for x, y in points]
    extra = [1.0, 1.0, confidence]
    return {"pose_keypoints_2d": [value for row in [*rows[:8], extra, *rows[8:], *[extra] * 6] for value in row]}


def write_viton_folder(root: Path) -> Path:
    for split in ("train", "test"):
        for name in ("image", "image-parse-v3", "openpose_json", "cloth", "cloth-mask"):
            (root / split / name).mkdir(parents=True)
        (root / f"{split}_pairs.txt").write_text(PAIRS)
        for person_id in CLOTH_COLOURS:
            _write_person(root / split, person_id)
            _write_cloth(root / split, person_id)
    return root


def _write_person(folder, person_id):
    scene = random_scene(Random(person_id), ["upper"])
    person = draw_person(scene, HEIGHT)
    ImageOps.expand(person.picture, (BORDER, 0), scene.backdrop).save(folder / f"image/{person_id}.jpg", quality=95)
    labels = np.array([LABELS.get(part, 0) for part in Part], np.uint8)[person.parts]
    parse_map = ImageOps.expand(Image.fromarray(labels), (BORDER, 0))
    parse_map.putpalette(Random(0).randbytes(768))  # a reader that converts to grey gets nonsense
    parse_map.save(folder / f"image-parse-v3/{person_id}.png")
    people = [body_25(person.keypoints + np.array([BORDER, 0]))]
    (folder / f"openpose_json/{person_id}_keypoints.json").write_text(json.dumps({"people": people}))


def _write_cloth(folder, person_id):
    for name, ground, ink in (("cloth", "white", CLOTH_COLOURS[person_id]), ("cloth-mask", (90,) * 3, (200,) * 3)):
        picture = Image.new("RGB", (WIDTH, HEIGHT), ground)
        picture.paste(ink, (16, 64, 176, 192))  # wider than a centre crop
        picture.save(folder / f"{name}/{person_id}.jpg", quality=95)
