import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

from mmvto_fast.data import DataError, collate, open_dataset
from tests.data.viton_folder import CLOTH_COLOURS, PAIRS, body_25, write_viton_folder

RESOLUTION = (256, 128)
IMAGE, CLOTH, MASK = (f"train/{folder}/00000_00.jpg" for folder in ("image", "cloth", "cloth-mask"))
PARSE_MAP = "train/image-parse-v3/00000_00.png"
KEYPOINTS = "train/openpose_json/00000_00_keypoints.json"
PAIR_LIST = "train_pairs.txt"


@pytest.fixture
def root(tmp_path):
    return write_viton_folder(tmp_path)


def first_example(root, split="train"):
    return open_dataset(str(root), RESOLUTION, split)[0]


def write(content):
    return lambda path: path.write_bytes(content.encode() if isinstance(content, str) else content)


def redraw(change, **options):
    def apply(path):
        with Image.open(path) as picture:
            changed = change(picture.copy())
        changed.save(path, **{"format": "PNG", **options})

    return apply


def edit_people(change):
    return lambda path: path.write_text(json.dumps({"people": change(json.loads(path.read_text())["people"])}))


def rename(name):
    return lambda path: path.rename(path.with_name(name))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


def store_sideways(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    redraw(lambda picture: picture.rotate(90, expand=True), exif=exif)(path)


@pytest.mark.parametrize(("split", "owner"), [("train", "00000_00"), ("test_paired", "00000_00"), ("test", "00001_00")])
def test_paired_splits_use_the_persons_own_top_and_the_test_the_listed_one(root, split, owner):
    example = first_example(root, split)
    assert example.garments[0, 128, 64].tolist() == pytest.approx(CLOTH_COLOURS[owner], abs=3)
    assert example.present.tolist() == [True, False, False]
    assert (example.garment_poses == -1).all()
    assert (example.layout == 0).all()


def test_a_wide_garment_is_whole_undistorted_and_on_grey(root):
    cloth = (first_example(root).garments[0] != 128).any(-1)
    assert not cloth[:, [0, -1]].any()
    assert cloth.any(0).sum() / cloth.any(1).sum() == pytest.approx(160 / 128, rel=0.02)


def test_body_25_rows_become_the_18_and_unsure_points_go_missing(root):
    points = np.stack([np.full(18, 96), 60 + 8 * np.arange(18)], axis=1)
    person = body_25(points)
    person["pose_keypoints_2d"][3 * 4 + 2] = 0.29
    edit_people(lambda _: [person])(root / KEYPOINTS)
    want = points[:, 1] / 256
    want[4] = -1
    assert first_example(root).person_pose[:, 1].tolist() == pytest.approx(want)


HARMLESS_CHANGES = {
    "BOM and CRLF": (PAIR_LIST, write("\ufeff" + PAIRS.replace("\n", "\r\n"))),
    "tabs and blank lines": (PAIR_LIST, write("\n" + PAIRS.replace(" ", " \t").replace("\n", " \n\n"))),
    "commas, quotes and an empty row": (PAIR_LIST, write('"00000_00.jpg","00001_00.jpg"\n,\n')),
    "semicolons": (PAIR_LIST, write(PAIRS.replace(" ", ";"))),
    "upper-case extension in the list": (PAIR_LIST, write(PAIRS.replace("jpg", "JPG"))),
    "upper-case extension on disk": (IMAGE, rename("00000_00.JPG")),
    "demo parse folder": ("train/image-parse-v3", rename("image-parse")),
    "demo keypoint folder": ("train/openpose_json", rename("openpose-json")),
    "BOM in JSON": (KEYPOINTS, lambda path: path.write_text(path.read_text(), encoding="utf-8-sig")),
    "bystander listed first": (KEYPOINTS, edit_people(lambda people: [body_25(np.ones((18, 2)), 0.5), *people])),
    "EXIF rotation": (IMAGE, store_sideways),
    "RGBA": (IMAGE, redraw(lambda picture: picture.convert("RGBA"))),
    "CMYK": (CLOTH, redraw(lambda picture: picture.convert("CMYK"), format="TIFF")),
    "grey mask": (MASK, redraw(lambda picture: picture.convert("L"))),
    "grey parse map": (PARSE_MAP, redraw(lambda picture: Image.fromarray(np.asarray(picture)))),
}


@pytest.mark.parametrize(("name", "change"), HARMLESS_CHANGES.values(), ids=HARMLESS_CHANGES)
def test_files_as_people_have_them_read_like_clean_ones(root, name, change):
    clean = first_example(root)
    change(root / name)
    torch.testing.assert_close(first_example(root), clean, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "colour", "level"), [("L", 70, 70), ("RGBA", (9, 9, 9, 0), 255)])
def test_grey_stays_grey_and_transparent_turns_white(root, mode, colour, level):
    redraw(lambda picture: Image.new(mode, picture.size, colour))(root / IMAGE)
    assert (first_example(root).image == level).all()


def test_a_garment_photo_of_another_size_gives_the_same_cut_out(root):
    clean = first_example(root).garments
    for name in (CLOTH, MASK):
        redraw(lambda picture: picture.resize((576, 768)))(root / name)
    assert (first_example(root).garments.float() - clean).abs().mean() < 2


FAULTS = {
    "one column": (PAIR_LIST, write(PAIRS + "00002_00.jpg\n"), "line 3: expected 2 columns"),
    "no pairs": (PAIR_LIST, write("\n"), "no samples"),
    "no list": (PAIR_LIST, lambda path: path.unlink(), "No such file"),
    "truncated JPEG": (IMAGE, truncate, "truncated"),
    "truncated PNG": (PARSE_MAP, truncate, "truncated"),
    "not a picture": (CLOTH, write("<html>"), "not a picture"),
    "16 bits": (IMAGE, redraw(lambda picture: Image.new("I;16", picture.size, 30000)), "8 bits"),
    "coloured parse map": (PARSE_MAP, redraw(lambda picture: picture.convert("RGB")), "palette indices"),
    "unknown label": (PARSE_MAP, redraw(lambda picture: Image.new("L", picture.size, 20)), "label 20"),
    "nobody parsed": (PARSE_MAP, redraw(lambda picture: Image.new("L", picture.size)), "all background"),
    "small parse map": (PARSE_MAP, redraw(lambda picture: picture.resize((96, 128))), "96 wide and 128 high"),
    "empty mask": (MASK, redraw(lambda picture: Image.new("L", picture.size)), "empty"),
    "truncated JSON": (KEYPOINTS, truncate, "line 1"),
    "other JSON": (KEYPOINTS, write("[1, 2]"), "expected OpenPose JSON"),
    "no person": (KEYPOINTS, edit_people(lambda _: []), "no person"),
    "17 points": (KEYPOINTS, edit_people(lambda _: [{"pose_keypoints_2d": [1] * 51}]), "BODY_25"),
    "points of a larger photo": (KEYPOINTS, edit_people(lambda _: [body_25(np.full((18, 2), 400))]), "another size"),
}


@pytest.mark.parametrize(("name", "damage", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_bad_file_is_named_with_its_cause(root, name, damage, cause):
    damage(root / name)
    with pytest.raises(DataError) as raised:
        first_example(root)
    path, _, message = str(raised.value).partition(": ")
    assert path == str(root / name)
    assert cause in message


def test_opening_names_what_is_missing(root):
    for name in (KEYPOINTS, MASK):
        (root / name).unlink()
    with pytest.raises(DataError, match=rf"\(2\): .*{KEYPOINTS}, .*{MASK}"):
        open_dataset(str(root), RESOLUTION)
    shutil.rmtree(root / "train/image-parse-v3")
    with pytest.raises(DataError, match=rf"\(4\): .*{PARSE_MAP}"):
        open_dataset(str(root), RESOLUTION)
    with pytest.raises(DataError, match="procedurl: no such folder"):
        open_dataset("procedurl", RESOLUTION)


def test_a_workers_error_reaches_the_trainer_as_a_data_error(root):
    truncate(root / IMAGE)
    with pytest.raises(DataError, match=IMAGE):
        list(DataLoader(open_dataset(str(root), RESOLUTION), collate_fn=collate, num_workers=1))
