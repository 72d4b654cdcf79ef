import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mmvto_fast.cli.label import label
from mmvto_fast.data import DataError, Layout, open_dataset, parse_layout
from mmvto_fast.data.batch import SPLITS
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, agrees
from mmvto_fast.labelling.writing import Job
from tests.data.drawn_files import person_entry, row, write_dress_code, write_manifest
from tests.data.viton_folder import write_viton_folder

EVERY = list(Layout._fields)


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def relabelled(labeller, folder, *rows, replace="none"):
    manifest = write_manifest(folder, *rows)
    Job(manifest, Path(manifest), replace).run(labeller, batch_size=2)
    return read(manifest)


def test_gaps_are_filled_and_marked_and_all_else_is_kept(labeller, folder):
    rows = [
        row(split="test_paired", version=1),
        row(layout="rolled sleeves", split=None),
        row(layout={"closed": "no", "sleeve": "not_applicable", "tucked": None}),
        row(layout="sleeveless, no top, no jacket"),
    ]
    written = relabelled(labeller, folder, *rows)
    marks = [each.get("model_labelled") for each in written]
    assert marks == [{"tiny": EVERY}, {"tiny": EVERY[2:]}, {"tiny": EVERY[1:4]}, None]
    rest = {"layout": None, "model_labelled": None}
    assert [each | rest for each in written] == [each | rest for each in rows]
    assert written[3] == rows[3]
    dataset = open_dataset(str(folder / "data.jsonl"), (64, 32))
    assert dataset.record(0).layout in COMPLETE_LAYOUTS
    assert agrees(dataset.record(0).layout, parse_layout("rolled sleeves"))
    assert agrees(dataset.record(1).layout, parse_layout("jacket open"))
    assert written[2]["layout"]["sleeve"] == "not_applicable"
    assert relabelled(labeller, folder, *written) == written


@pytest.mark.parametrize(
    ("replace", "marks"),
    [
        ("none", {"old": ["tucked"], "tiny": ["outer", "closed"]}),
        ("model", {"tiny": EVERY[2:]}),
        ("all", {"tiny": EVERY}),
    ],
)
def test_answers_are_replaced_only_when_asked(labeller, folder, replace, marks):
    earlier = row(layout="short sleeves, tucked in", model_labelled={"old": ["tucked"]})
    assert relabelled(labeller, folder, earlier, replace=replace)[0]["model_labelled"] == marks


def test_a_try_on_is_labelled_from_whoever_wears_its_top(folder):
    worn, trousers = {"upper": person_entry("cat")}, {"lower": {"image": "top.jpg"}}
    rows = [row(split="test", garments=worn), row(split="test", garments=trousers), row(split="test"), row(), row()]
    job = Job(write_manifest(folder, *rows), folder / "new.jsonl")
    assert [Path(query.photo.image).name for query in job.queries] == ["cat.jpg", "ann.jpg"]


@pytest.mark.parametrize(("write", "splits"), [(write_viton_folder, SPLITS[:3]), (write_dress_code, SPLITS)])
def test_a_folder_becomes_a_manifest_of_the_same_samples(labeller, tmp_path, monkeypatch, write, splits):
    monkeypatch.chdir(tmp_path)
    write(Path("set"))
    Job("set", Path("set/all.jsonl")).run(labeller)
    Path("set").rename("moved")
    for split in splits:
        listed, original = (open_dataset(source, (64, 32), split) for source in ("moved/all.jsonl", "moved"))
        assert len(listed) == len(original)
        torch.testing.assert_close(listed[-1][:-1], original[-1][:-1], rtol=0, atol=0)
        assert listed[-1].layout.all() == (split in ("train", "test_paired"))


def test_an_untidy_manifest_written_to_another_folder_still_finds_its_files(labeller, folder):
    (folder / "top.jpg").rename(folder / "blüse.jpg")
    untidy = json.dumps(
        row(garments={"upper": {"image": "blüse.jpg", "mask": None}, "lower": None}), ensure_ascii=False
    )
    manifest = write_manifest(folder, f"\ufeff{untidy}\r", " \r")
    Job(manifest, folder / "new/labelled.jsonl").run(labeller)
    original, moved = (
        open_dataset(str(path), (64, 32)).record(0) for path in (manifest, folder / "new/labelled.jsonl")
    )
    assert list(moved.paths()) == list(original.paths())
    assert original.layout == Layout()


def test_a_linked_private_manifest_stays_linked_and_private(labeller, folder):
    manifest, link = Path(write_manifest(folder, row())), folder / "link.jsonl"
    manifest.chmod(0o600)
    link.symlink_to(manifest)
    Job(str(link), link).run(labeller)
    assert "layout" in read(manifest)[0]
    assert (link.is_symlink(), manifest.stat().st_mode & 0o777) == (True, 0o600)


def test_a_bad_photo_costs_only_its_own_row(tiny_model, folder):
    (folder / "cat.jpg").write_text("<html>")
    manifest = write_manifest(folder, row(person=person_entry("cat")), row())
    arguments = ["write", "--model", tiny_model, "--data", manifest, "--out", manifest, "--precision", "fp32"]
    result = CliRunner().invoke(label, arguments, catch_exceptions=False)
    assert result.exit_code == 1
    assert "cat.jpg': not a picture" in result.stdout
    assert ["layout" in each for each in read(manifest)] == [False, True]


def test_an_edit_made_meanwhile_is_not_lost(labeller, folder):
    manifest = write_manifest(folder, row())
    with pytest.raises(ValueError, match="changed while"):
        Job(manifest, Path(manifest)).run(labeller, on_photos=lambda _: write_manifest(folder, row(), row()))
    assert read(manifest) == [row(), row()]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row(layout={"sleeve": "short", "rolled": "yes"}), "contradicts itself"),
        (row(person=person_entry("dan")), r"does not exist: .*dan\.jpg"),
        ("{", "not one whole JSON object"),
    ],
)
def test_a_bad_row_is_found_before_any_work(folder, bad, cause):
    with pytest.raises(DataError, match=f"line 2: .*{cause}"):
        Job(write_manifest(folder, row(), bad), folder / "new.jsonl")


def test_no_other_file_is_overwritten(folder):
    with pytest.raises(ValueError, match=r"ann\.json exists already"):
        Job(write_manifest(folder, row()), folder / "ann.json")
