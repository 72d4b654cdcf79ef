"""`mmvto-fast sample` and the pipeline's photo interface, as users call them."""

import os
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
from mmvto_fast.tryon.output import held_output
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


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), os.remove], ids=["empty", "missing"])
def test_a_bad_item_is_named_the_rest_are_made_and_a_rerun_fills_the_gap(command, viton, tmp_path, damage):
    data, out = shutil.copytree(viton, tmp_path / "data"), tmp_path / "out"
    broken, flags = data / "test/image/00000_00.jpg", ("--data", data, "--out", out)
    damage(broken)
    error = command("sample", *flags, *QUICK, fails=True)
    assert f"item 0: {broken}" in error
    assert "wrote 1 of 2" in error
    assert [(item, str(broken) in cause) for item, cause in read_description(out)["failed"].items()] == [("0", True)]
    assert (out / "sheet.png").exists()
    made = picture_path(out, 1).stat()

    shutil.copy(viton / "test/image/00000_00.jpg", broken)
    assert "other settings (steps)" in command("sample", *flags, "--steps", 3, fails=True)
    rows = (data / "test_pairs.txt").read_text()
    (data / "test_pairs.txt").write_text("\n".join(rows.splitlines()[::-1]))
    assert "item 1, whose row in the list has changed" in command("sample", *flags, *QUICK, fails=True)
    (data / "test_pairs.txt").write_text(rows)
    command("sample", *flags, *QUICK)
    command("sample", "--data", viton, "--out", tmp_path / "clean", *QUICK)
    assert picture_path(out, 1).stat().st_ino == made.st_ino
    assert all(alike(picture(out, index), picture(tmp_path / "clean", index)) for index in range(2))
    assert "failed" not in read_description(out)
    assert "not empty" in command("sample", *flags, *QUICK, fails=True)


def test_a_job_that_the_last_release_left_unfinished_goes_on(command, viton, tmp_path):
    flags = "--data", viton, "--out", tmp_path, *QUICK
    command("sample", *flags)
    (tmp_path / "sampling.json").rename(tmp_path / "unfinished.json")  # it held the same entries
    picture_path(tmp_path, 1).unlink()
    kept = picture_path(tmp_path, 0).stat()
    command("sample", *flags)
    assert (picture_path(tmp_path, 0).stat().st_ino, picture_path(tmp_path, 1).exists()) == (kept.st_ino, True)


def test_a_folder_that_another_job_holds_is_refused(command, tmp_path):
    with held_output(tmp_path):
        assert "another job is using" in command("sample", *DRAWN, *QUICK, "--out", tmp_path, fails=True)
    assert list(tmp_path.iterdir()) == []


def test_running_out_of_memory_is_one_line(command, tmp_path, monkeypatch):
    monkeypatch.setattr(TryOnPipeline, "__call__", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory" in command("sample", *DRAWN, "--out", tmp_path, fails=True)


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
        (("--data", "procedural", "--count", 10**12), "to 1,000,000"),
        ((*DRAWN, "--batch-size", 10**12), "to 4,096"),
        ((*DRAWN, "--steps", 10**12), "to 10,000"),
        ((*DRAWN, "--guidance", 1e300), "to 1000"),
        ((*DRAWN, "--resolution", "9" * 5000 + "x16"), "at most 8192"),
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
