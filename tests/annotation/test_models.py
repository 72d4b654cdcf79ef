"""The models' own code paths, from folders with small random weights."""

import json
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from mmvto_fast.annotation import matching, models, photos, prompts
from mmvto_fast.annotation.models import ModelError, Models
from mmvto_fast.data import DataError
from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.procedural.drawing import draw_lay_flat, draw_person
from mmvto_fast.data.procedural.scene import random_scene
from mmvto_fast.data.sources.keypoints import read_keypoints
from tests.annotation.stand_ins import COCO_FROM_OURS

SCENE = random_scene(Random(0), ["upper", "lower"])
PERSON = draw_person(SCENE, 256)
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
pytestmark = pytest.mark.usefixtures("annotating_models")


def saved(folder, network, processor):
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def vitpose(tmp_path):
    config = transformers.VitPoseConfig(backbone_config=transformers.VitPoseBackboneConfig(**SMALL), num_labels=17)
    return saved(tmp_path, transformers.VitPoseForPoseEstimation(config), transformers.VitPoseImageProcessor())


def test_a_pose_model_with_random_weights_runs_and_finds_nobody(vitpose):
    assert Models(pose_model=vitpose).coco_points(PERSON.picture, Box(0, 0, 128, 256)).shape == (17, 3)
    with pytest.raises(prompts.Unsure, match="finds no person"):
        photos.find_pose(Models(pose_model=vitpose), PERSON.picture)


def test_heat_maps_decode_to_where_the_network_saw_each_joint(vitpose, monkeypatch):
    """Each photo has one white spot, and the heat maps are drawn at the spot in the crop that the network is given."""
    network, _ = models._load(vitpose, "pose model", "VitPoseForPoseEstimation")

    def spot(pixels):
        light = pixels[0, 0] - pixels[0, 0].min()
        rows, columns = torch.meshgrid(torch.linspace(0, 255, 64), torch.linspace(0, 191, 48), indexing="ij")
        y, x = (
            (light.sum(1 - axis) @ torch.arange(float(side))) / light.sum() for axis, side in enumerate(light.shape)
        )
        return SimpleNamespace(heatmaps=torch.exp(-((rows - y) ** 2 + (columns - x) ** 2) / 128).expand(1, 17, 64, 48))

    monkeypatch.setattr(network, "forward", spot)
    for x, y in PERSON.keypoints[COCO_FROM_OURS[::4]].astype(int).tolist():
        picture = PERSON.picture.point(lambda level: 0)
        picture.paste("white", (x - 2, y - 2, x + 3, y + 3))
        points = Models(pose_model=vitpose).coco_points(picture, Box(10, 5, 120, 250))
        np.testing.assert_allclose(points[:, :2], np.tile([x, y], (17, 1)), atol=0.5)


def test_a_clothes_parsers_labels_are_read_by_name(tmp_path, monkeypatch):
    names = ["Background", "Upper-clothes", "leftArm", "Pants", "Face", "Bag"]
    config = transformers.SegformerConfig(
        depths=[1] * 4,
        hidden_sizes=[8] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
        id2label=dict(enumerate(names)),
    )
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 64})
    parser = Models(saved(tmp_path, transformers.SegformerForSemanticSegmentation(config), processor))
    assert not parser.is_promptable
    labels, read = parser.parse(PERSON.picture)
    assert labels.shape == PERSON.parts.shape
    top, bottom = PERSON.garment("upper").mask, PERSON.garment("lower").mask
    monkeypatch.setattr(Models, "parse", lambda *_: (np.select([top, bottom, PERSON.parts > 0], [1, 3, 2]), read))
    found = photos.find_parse_map(parser, PERSON.picture, PERSON.keypoints)
    assert np.array_equal(
        found, np.select([top, bottom, PERSON.parts > 0], [prompts.UPPER, prompts.PANTS, prompts.ARM])
    )


def test_an_embedder_loads_from_a_folder_and_another_model_does_not_pass_for_a_segmenter(tmp_path):
    folder = saved(
        tmp_path, transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)), transformers.BitImageProcessor()
    )
    seen = matching.appearance(Models(embedder=folder), PERSON.garment("upper"))
    assert matching.similarity(seen, seen) == pytest.approx(1, abs=1e-4)
    with pytest.raises(ModelError, match=r"cannot (load|use).* segmenter"):
        Models(segmenter=folder).parse(PERSON.picture)


@pytest.mark.large
def test_the_pretrained_models_cut_out_drawn_garments():
    garment = draw_lay_flat(SCENE.outfit.only("upper"), 256)
    mask = prompts.lay_flat_mask(Models().prompter(garment.picture))
    assert (mask & garment.mask).sum() / (mask | garment.mask).sum() > 0.9
    assert Models().shows_person(garment.picture) is not True


def openpose(points, **canvas):
    return {"people": [{"pose_keypoints_2d": np.column_stack([points, np.ones(18)]).ravel().tolist()}]} | canvas


SHARES = PERSON.keypoints / (128, 256)


@pytest.mark.parametrize(
    "document",
    [
        openpose(SHARES),
        [openpose(SHARES, canvas_width=512, canvas_height=1024)],
        [openpose(PERSON.keypoints * 4, canvas_width=512, canvas_height=1024)],
        {"bodies": {"candidate": SHARES[::-1].tolist(), "subset": [[-1] * 18, list(range(17, -1, -1))]}},
    ],
    ids=["shares", "frames", "canvas", "subsets"],
)
def test_dwpose_files_give_the_photos_own_pixels(tmp_path, document):
    (path := tmp_path / "pose.json").write_text(json.dumps(document))
    np.testing.assert_allclose(read_keypoints(str(path), PERSON.parts), PERSON.keypoints, atol=1e-3)


def test_a_subset_past_the_candidates_is_refused(tmp_path):
    (path := tmp_path / "pose.json").write_text(json.dumps({"bodies": {"candidate": [[0, 0]], "subset": [[3] * 18]}}))
    with pytest.raises(DataError, match="names row 3 of 1"):
        read_keypoints(str(path), None)
