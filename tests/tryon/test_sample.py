"""`mmvto-fast sample` and the pipeline's photo interface, as users call them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mmvto_fast.data import Layout, collate, open_dataset
from mmvto_fast.data.layout.questions import Rolled, Sleeve, Tucked
from mmvto_fast.data.results import picture_path, read_description
from mmvto_fast.data.sheet import GAP, LEAST_TILE_HEIGHT
from mmvto_fast.evaluation.pairs import Pairs
from mmvto_fast.tryon import Sampling, TryOnPipeline
from tests.data.drawn_files import write_lay_flat, write_person
from tests.data.viton_folder import write_viton_folder
from tests.model.common import random_model

QUICK = "--steps", 2
DRAWN = "--person", "procedural:3", "--upper", "procedural:4"


def picture(folder, index=0):
    return np.asarray(Image.open(picture_path(folder, index))).astype(int)


def alike(first, second):
    return np.abs(np.asarray(first).astype(int) - second).max() <= 1


@pytest.fixture(scope="module")
def viton(tmp_path_factory):
    return write_viton_folder(tmp_path_factory.mktemp("viton"))


def test_a_list_becomes_pictures_a_sheet_and_a_description(command, tmp_path):
    flags = "--data", "procedural", "--count", 3, "--seed", 7, *QUICK
    printed = command("sample", *flags, "--out", tmp_path / "a", "--json")
    command("sample", *flags, "--out", tmp_path / "b", "--batch-size", 2)
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == ["pictures", "sampling.json", "sheet.png"]
    assert read_description(tmp_path / "a") == {"format_version": 1, **printed}
    assert [printed[key] for key in ("split", "height", "width", "count", "steps")] == ["test", 32, 16, 3, 2]
    assert all(alike(picture(tmp_path / "a", index), picture(tmp_path / "b", index)) for index in range(3))
    sheet, zoom = np.asarray(Image.open(tmp_path / "a/sheet.png")), LEAST_TILE_HEIGHT // 32
    assert (sheet[2 * (LEAST_TILE_HEIGHT + GAP) :: zoom, -16 * zoom :: zoom] == picture(tmp_path / "a", 2)).all()


@pytest.mark.parametrize("kinds", [["upper"], ["lower"], ["full"], ["upper", "lower"], ["upper", "lower", "full"]])
def test_the_command_and_the_pipeline_agree_for_any_garments(command, pipeline, tmp_path, kinds):
    garments = {kind: f"procedural:{number}" for number, kind in enumerate(kinds)}
    flags = [word for kind, name in garments.items() for word in (f"--{kind}", name)]
    command(
        "sample", "--person", "procedural:9", *flags, "--layout", "tucked in", "--count", 2, "--out", tmp_path, *QUICK
    )
    want = pipeline.try_on("procedural:9", **garments, layout="tucked in", seed=1, sampling=Sampling(steps=2))
    assert alike(want, picture(tmp_path, 1))
    assert not alike(want, picture(tmp_path, 0))


def test_evaluate_pairs_a_lists_pictures_with_the_true_ones_and_refuses_one_persons(command, tmp_path):
    command("sample", "--data", "procedural", "--split", "test_paired", "--count", 2, "--out", tmp_path / "a", *QUICK)
    generated, true = (image.permute(1, 2, 0) for image in Pairs(tmp_path / "a")[1])
    assert (generated.numpy() == picture(tmp_path / "a", 1)).all()
    assert torch.equal(true, open_dataset("procedural", (32, 16), "test_paired")[1].image)
    command("sample", *DRAWN, "--out", tmp_path / "b", *QUICK)
    with pytest.raises(ValueError, match="sampled with --person"):
        Pairs(tmp_path / "b")


def test_a_layout_takes_the_place_of_the_answers_it_names(pipeline):
    conditions = collate([open_dataset("procedural", (32, 16))[0]]).to("cpu")[1]

    def sampled(stored, wanted=None):
        return pipeline(conditions._replace(layout=torch.tensor([stored])), layout=wanted, sampling=Sampling(steps=1))

    short = Layout(Sleeve.SHORT, Rolled.SLEEVE_NOT_LONG, Tucked.YES)
    assert torch.equal(sampled(short, "rolled sleeves"), sampled(Layout(Sleeve.LONG, Rolled.YES, Tucked.YES)))
    assert not torch.equal(sampled(short, "rolled sleeves"), sampled(short))


def test_photos_in_a_viton_folder_bring_their_annotations(command, viton, tmp_path):
    person, top = viton / "test/image/00000_00.jpg", viton / "test/cloth/00001_00.jpg"
    command("sample", "--data", viton, "--out", tmp_path / "list", *QUICK)
    command("sample", "--person", person, "--upper", top, "--out", tmp_path / "one", *QUICK)
    assert alike(picture(tmp_path / "one"), picture(tmp_path / "list"))


def test_a_persons_photo_stands_for_the_garment_they_wear(pipeline, viton):
    person, wearer = (viton / f"test/image/0000{number}_00.jpg" for number in (0, 1))
    example = pipeline.example(person, [None, wearer, None])
    assert example.present.tolist() == [False, True, False]
    assert (example.garment_poses[1] >= 0).any()


def test_photos_of_ones_own_and_dress_codes(command, tmp_path):
    scene = open_dataset("procedural", (32, 16)).scene(0)
    files = [tmp_path / "set" / name for name in ("images/7_0.jpg", "label_maps/7_4.png", "keypoints/7_2.json")]
    for path in (*files, tmp_path / "image/me.jpg"):
        path.parent.mkdir(parents=True)
    write_person(scene, *files)
    write_lay_flat(scene.outfit, tmp_path / "image/clothes.png")
    own = shutil.copy(files[0], tmp_path / "image/me.jpg")
    flags = "--full", tmp_path / "image/clothes.png", *QUICK
    command("sample", "--person", files[0], *flags, "--out", tmp_path / "a")
    assert "--parse-map" in command("sample", "--person", own, *flags, "--out", tmp_path / "b", fails=True)
    annotations = "--parse-map", files[1], "--keypoints", files[2], "--labels", "dress_code"
    command("sample", "--person", own, *annotations, *flags, "--out", tmp_path / "b")
    assert (picture(tmp_path / "a") == picture(tmp_path / "b")).all()


def test_a_job_that_was_cut_off_goes_on_where_it_stopped(command, viton, tmp_path):
    data = shutil.copytree(viton, tmp_path / "data")
    broken, flags = data / "test/image/00001_00.jpg", ("--data", data, "--batch-size", 1, "--out", tmp_path / "out")
    broken.write_bytes(b"")
    assert str(broken) in command("sample", *flags, *QUICK, fails=True)
    first = picture_path(tmp_path / "out", 0).stat()
    shutil.copy(viton / "test/image/00001_00.jpg", broken)
    assert "other settings" in command("sample", *flags, "--steps", 3, fails=True)
    command("sample", *flags, *QUICK)
    assert picture_path(tmp_path / "out", 0).stat().st_ino == first.st_ino
    assert read_description(tmp_path / "out")["count"] == 2
    assert "not empty" in command("sample", *flags, *QUICK, fails=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "either --person"),
        ((*DRAWN, "--data", "procedural"), "either --person"),
        (DRAWN[:2], "at least one garment"),
        ((*DRAWN, "--lower", "absent.jpg"), "absent.jpg: no such file"),
        ((*DRAWN, "--lower", "procedural:1000"), "from 0 to 999"),
        ((*DRAWN, "--layout", "sleeves on fire"), "tucked"),
        ((*DRAWN, "--layout", "sleeveless, rolled sleeves"), "sleeveless"),
        ((*DRAWN, "--labels", "cihp"), "all of --parse-map"),
        ((*DRAWN, "--sampler", "euler"), "ancestral, ddim, dpm++"),
        ((*DRAWN, "--resolution", "33x16"), "multiples of 2"),
        ((*DRAWN, "--seed", 2**32), "under 2^32"),
        ((*DRAWN, "--count", 10**9), "at most"),
        ((*DRAWN, "--person-features", "absent.safetensors"), "no person file"),
        (("--data", "procedural", "--split", "val"), "split must be"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(command, tmp_path, flags, cause):
    assert cause in command("sample", *flags, "--out", tmp_path / "out", fails=True)
    assert list(tmp_path.iterdir()) == []


def test_the_resolution_is_the_one_trained_at_and_is_never_guessed(tmp_path):
    model, stages = random_model(device="cpu"), [{"height": 8, "width": 4}, {"height": 16, "width": 8}]
    for extra in ({}, {"recipe": {"stages": stages}}):
        model.save_pretrained(tmp_path, extra)
        with pytest.raises(ValueError, match="give --resolution"):
            TryOnPipeline.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path, {"recipe": {"stages": stages[1:]}})
    assert TryOnPipeline.from_pretrained(tmp_path).resolution == (16, 8)


def test_broken_weights_give_an_error_and_no_picture():
    model = random_model()
    model.decoder.head.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        TryOnPipeline(model, (32, 16)).try_on("procedural:0", upper="procedural:1", sampling=Sampling(steps=1))
