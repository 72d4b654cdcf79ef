"""Models for drawn figures. They answer from the drawing, through the same calls as the pretrained ones."""

import json
from random import Random

import numpy as np
import torch
from PIL import Image

from mmvto_fast.annotation import models
from mmvto_fast.data.preprocess.photos import Part
from mmvto_fast.data.procedural.drawing import draw_lay_flat, draw_person
from mmvto_fast.data.procedural.scene import random_scene

HEIGHT = 256
COCO_FROM_OURS = [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10]


class Regions:
    """A segmenter that offers the part at the first point, the parts at all points, and the whole figure."""

    def __init__(self, parts):
        self.parts, self.size = parts, parts.shape[::-1]

    def candidates(self, on, off=(), box=None):
        hit = [self.parts[int(y), int(x)] for x, y in on]
        masks = np.isin(self.parts, hit[:1]), np.isin(self.parts, hit), self.parts > 0
        return [
            models.Candidate(torch.from_numpy(mask) * 2.0 - 1, score)
            for mask, score in zip(masks, (0.95, 0.9, 0.8), strict=True)
        ]


class Studio:
    """Draws photos into a folder, and remembers the truth about each."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.truth, self.prompted = folder, {}, 0
        folder.mkdir()
        monkeypatch.setattr(models.Models, "is_promptable", True)
        for name in ("prompter", "shows_person", "coco_points", "patch_features"):
            monkeypatch.setattr(models.Models, name, staticmethod(getattr(self, name)))

    def person(self, name, outfit_of=None, kinds=("upper", "lower"), keypoints=False):
        scene = random_scene(Random(name), kinds)._replace(outfit=random_scene(Random(outfit_of or name), kinds).outfit)
        person = draw_person(scene, HEIGHT)
        if keypoints:
            points = np.column_stack([person.keypoints, np.ones(18)]).ravel().tolist()
            (self.folder / f"{name}_keypoints.json").write_text(json.dumps({"people": [{"pose_keypoints_2d": points}]}))
        return self._saved(name, person.picture, person.parts, person.keypoints, True), person

    def lay_flat(self, name, outfit_of, shows_person=False):
        garment = draw_lay_flat(random_scene(Random(outfit_of), ("upper", "lower")).outfit.only("upper"), HEIGHT)
        return self._saved(name, garment.picture, garment.mask * int(Part.UPPER), None, shows_person), garment

    def _saved(self, name, picture, *truth):
        picture.save(path := self.folder / f"{name}.png")
        self.truth[picture.tobytes()] = truth
        return path

    def prompter(self, picture):
        self.prompted += 1
        return Regions(self.truth[picture.tobytes()][0])

    def shows_person(self, picture):
        return self.truth[picture.tobytes()][2]

    def coco_points(self, picture, box):
        keypoints = self.truth[picture.tobytes()][1]
        if keypoints is None:
            return np.zeros((17, 3), np.float32)
        return np.column_stack([keypoints[COCO_FROM_OURS], np.ones(17)]).astype(np.float32)

    def patch_features(self, pixels):
        return torch.from_numpy(np.array(pixels.resize((16, 16), Image.Resampling.BOX))) - 127.5
