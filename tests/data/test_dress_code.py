import json
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image

from mmvto_fast.data import DataError, NoSuchSplit, open_dataset
from mmvto_fast.data.preprocess.photos import Joint, Part
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import random_scene
from mmvto_fast.data.sources.schemes import separate_face
from tests.data.drawn_files import CATEGORIES, write_dress_code

RESOLUTION = (256, 192)  # the photos' own size, so that nothing moves


@pytest.fixture
def root(tmp_path):
    return write_dress_code(tmp_path)


@pytest.mark.parametrize(("split", "person", "garment"), [("train", 0, 0), ("test_paired", 1, 1), ("test", 1, 0)])
def test_the_root_and_a_category_list_the_same_samples(root, split, person, garment):
    whole = open_dataset(str(root), RESOLUTION, split)
    for number, (category, kind) in enumerate(CATEGORIES.items()):
        record = whole.record(number)
        assert record.person.image == f"{root}/{category}/images/{number}{person}_0.jpg"
        assert record.garments[kind].image == f"{root}/{category}/images/{number}{garment}_1.jpg"
        assert record == open_dataset(str(root / category), RESOLUTION, split).record(0)
        assert whole[number].present.tolist() == [slot == number for slot in range(3)]


def test_a_triplet_spans_folders_and_replaces_a_dress(root):
    example = open_dataset(str(root), RESOLUTION, "test_triplets")[0]
    assert example.present.tolist() == [True, True, False]
    dress = np.asarray(Image.open(root / "dresses/label_maps/21_4.png")) == 7
    assert (example.agnostic.numpy()[dress] == 128).all()
    with pytest.raises(NoSuchSplit):
        open_dataset(str(root / "dresses"), RESOLUTION, "test_triplets")


def test_points_are_scaled_from_384x512_and_taken_by_row(root):
    rows = [[192, 25 * row, 0.9, 99 - row] for row in range(18)]
    rows[4], rows[7][2] = [-1, -1, 0, -1], 0.29
    (root / "upper_body/keypoints/00_2.json").write_text(json.dumps({"keypoints": rows}))
    want = torch.tensor([[0.5, 25 * row / 512] for row in range(18)])
    want[[4, 7]] = -1
    torch.testing.assert_close(open_dataset(str(root), RESOLUTION)[0].person_pose, want)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("00_0.jpg\t00_1.jpg", "line 1: expected 3 columns"),
        ("00_0.jpg\t00_1.jpg\t3", "line 1: the category must be"),
        ("00_0.jpg\t00_1.jpg\t0.5", "line 1: the category must be"),
        ("00_0.jpg\t00_1.jpg\t1", "do not exist.*lower_body/images/00_0.jpg"),
    ],
)
def test_a_bad_line_is_named(root, line, cause):
    (root / "train_pairs.txt").write_text(line)
    with pytest.raises(DataError, match=cause):
        open_dataset(str(root), RESOLUTION)


def test_a_list_saved_from_a_data_frame_reads_the_same(root):
    want = open_dataset(str(root), RESOLUTION).record(1)
    (root / "train_pairs.txt").write_text("10_0.jpg,10_1.jpg,1.0\r\n")
    assert open_dataset(str(root), RESOLUTION).record(0) == want


def test_the_face_is_told_from_the_neck():
    person = draw_person(random_scene(Random(0), ["upper"]), 256)
    parts = person.parts.copy()
    parts[parts == Part.HEAD] = Part.NECK
    separate_face(person._replace(parts=parts))
    (nose_x, nose_y), neck_y = person.keypoints[Joint.NOSE].astype(int), int(person.keypoints[Joint.NECK, 1])
    assert parts[nose_y + 8, nose_x] == Part.HEAD
    assert Part.HEAD not in parts[neck_y - 8 :]
