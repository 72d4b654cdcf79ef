import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from mmvto_fast.annotation import folders, matching, photos
from mmvto_fast.annotation.models import EMBEDDER, POSE_MODEL, SEGMENTER, ModelError
from mmvto_fast.cli import app
from mmvto_fast.data import DataError, open_dataset
from mmvto_fast.data.preprocess.agnostic import agnostic_image
from mmvto_fast.training.synthetic_pairs import farthest_first, segmented
from tests.data.drawn_files import person_entry, row, write_manifest, write_manifest_files

RESOLUTION = (64, 32)


def annotate(source, out, *flags, exit_code=0):
    result = CliRunner().invoke(
        app, ["annotate", str(source), "--out", str(out), "--json", *flags], catch_exceptions=False
    )
    assert result.exit_code == exit_code
    return json.loads(result.stdout), [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]


def plain(person, **garments):
    return {
        "person": {"image": person.name},
        "garments": {kind: {"image": path.name} for kind, path in garments.items()},
    }


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("kinds", [("upper", "lower"), ("full",)])
@pytest.mark.parametrize("name", ["ann", "bea", "cat"])
def test_the_pose_places_prompts_that_find_each_garment(studio, name, kinds):
    _, truth = studio.person(name, kinds=kinds)
    found = segmented(truth.picture, truth, kinds)
    for kind in kinds:
        mask = truth.garment(kind).mask
        assert iou(found.garment(kind).mask, mask) > 0.9
        assert not (np.asarray(agnostic_image(found, [kind])) == np.asarray(truth.picture)).all(2)[mask].any()


def test_plain_rows_become_a_manifest_that_trains_and_says_which_model_made_what(studio, tmp_path):
    (ann, _), (top, _) = studio.person("ann"), studio.lay_flat("top", "ann")
    source = write_manifest(studio.folder, plain(ann, upper=top) | {"layout": {"tucked": "yes"}})
    outcome, [done] = annotate(source, tmp_path / "out")
    assert (outcome["rows"], outcome["left_out"]) == (1, 0)
    assert done["layout"] == {"tucked": "yes"}
    assert done["model_labelled"] == {
        POSE_MODEL: ["person.keypoints"],
        SEGMENTER: ["person.parse_map", "garments.upper.mask"],
    }
    assert (tmp_path / "out/sheet.png").exists()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert open_dataset(str(moved / "manifest.jsonl"), RESOLUTION)[0].present.tolist() == [True, False, False]


def test_a_second_run_works_only_on_photos_that_changed(studio, tmp_path):
    (ann, _), (top, _) = studio.person("ann"), studio.lay_flat("top", "ann")
    source = write_manifest(studio.folder, plain(ann, upper=top))
    first = annotate(source, tmp_path / "out")
    assert annotate(source, tmp_path / "out") == first
    assert studio.prompted == 2
    studio.lay_flat("top", "bea")
    assert annotate(source, tmp_path / "out") != first
    assert studio.prompted == 3


def test_what_a_row_has_is_kept_and_needs_no_model(tmp_path):
    source = write_manifest(write_manifest_files(tmp_path), row())
    _, [done] = annotate(source, tmp_path / "out")
    assert done["person"]["parse_map"] == str(tmp_path / "ann.png")
    assert "model_labelled" not in done


def test_doubts_and_bad_files_are_named_and_their_rows_set_aside(studio, tmp_path):
    (ann, _), (top, _) = studio.person("ann"), studio.lay_flat("top", "ann")
    unclear, _ = studio.lay_flat("unclear", "bea", shows_person=None)
    rows = (
        plain(ann, upper=top),
        plain(ann, upper=unclear),
        plain(top, upper=top),
        plain(Path("gone.png"), upper=top),
        "{",
    )
    outcome, done = annotate(write_manifest(studio.folder, *rows), tmp_path / "out", exit_code=1)
    assert len(done) == 1
    assert [doubt["path"] for doubt in outcome["unsure"]] == [str(unclear), str(top)]
    assert [Path(fault["path"]).name for fault in outcome["faults"]] == ["gone.png", "data.jsonl"]
    assert len((tmp_path / "out/left-out.jsonl").read_text().splitlines()) == 4


def test_a_folder_with_other_files_is_left_alone(studio):
    studio.person("ann")
    source = write_manifest(studio.folder, row())
    with pytest.raises(ValueError, match="holds other files"):
        annotate(source, studio.folder)


def test_a_folders_photos_are_paired_by_name(studio, tmp_path, monkeypatch):
    monkeypatch.setattr(matching, "MIN_SIMILARITY", 0.5)
    (ann, _), (top, _) = studio.person("101_model", keypoints=True), studio.lay_flat("101_flat", "101_model")
    alone, _ = studio.lay_flat("102_flat", "bea")
    outcome, [done] = annotate(studio.folder, tmp_path / "out")
    assert (done["person"]["image"], done["garments"]["upper"]["image"]) == (str(ann), str(top))
    assert done["person"]["keypoints"] == str(studio.folder / "101_model_keypoints.json")
    assert [doubt["path"] for doubt in outcome["unsure"]] == [str(alone)]
    assert [folders.kind_of(name) for name in ("a/Blue-JEANS.jpg", "dress_2.png", "address.png")] == [
        "lower",
        "full",
        "upper",
    ]


@pytest.mark.parametrize("flags", [(), ("--known-pairs",)])
def test_worn_pairs_train_only_once_they_are_matched_or_declared(studio, tmp_path, flags):
    folder = write_manifest_files(studio.folder)
    source = write_manifest(folder, row(garments=dict.fromkeys(("upper", "lower"), person_entry("bea"))))
    with pytest.raises(ValueError, match=r"annotate .* --known-pairs"):
        CliRunner().invoke(app, ["train", "--data", source, "--out", str(tmp_path / "run")], catch_exceptions=False)
    _, [done] = annotate(source, tmp_path / "out", *flags)
    assert [entry["same_garment"] for entry in done["garments"].values()] == [True, bool(flags)]
    assert (EMBEDDER in done.get("model_labelled", {})) == (not flags)
    matched = open_dataset(str(tmp_path / "out/manifest.jsonl"), RESOLUTION)
    assert matched.objection_to_training is None
    assert matched[0].present.tolist() == [True, bool(flags), False]


def test_a_worn_photo_gives_its_garment_and_not_its_wearer(studio):
    (ann, truth), (top, flat) = studio.person("ann"), studio.lay_flat("top", "ann")
    assert iou(photos.open_garment(ann, "upper", RESOLUTION).mask, truth.garment("upper").mask) > 0.9
    assert iou(photos.open_garment(top, "upper", RESOLUTION).mask, flat.mask) > 0.99
    np.testing.assert_allclose(photos.open_person(ann, RESOLUTION).keypoints[2:], truth.keypoints[2:], atol=1e-3)
    with pytest.raises(DataError, match="may show a person or a garment alone"):
        photos.open_garment(studio.lay_flat("unclear", "bea", shows_person=None)[0], "upper", RESOLUTION)


def test_without_the_extra_a_person_is_refused_and_a_garment_is_not_taken_in_silence(tmp_path):
    write_manifest_files(tmp_path)
    with pytest.raises(ModelError, match=r"mmvto_fast\[transformers\]"):
        photos.open_person(tmp_path / "ann.jpg", RESOLUTION)
    with pytest.warns(UserWarning, match=r"for a lay-flat photo .*mmvto_fast\[transformers\]"):
        photos.open_garment(tmp_path / "top.jpg", "upper", RESOLUTION)


def test_wearers_span_poses_and_builds_before_any_repeats():
    rng = np.random.default_rng(0)
    kinds = np.arange(12) // 3
    people = np.column_stack([np.tile(kinds[:, None] % 2, 36), np.tile(kinds[:, None] // 2, 3)]) + rng.normal(
        0, 0.01, (12, 39)
    )
    people[5, :4] = np.nan
    order = list(farthest_first(people))
    assert sorted(order) == list(range(12))
    assert set(kinds[order[:4]]) == {0, 1, 2, 3}
