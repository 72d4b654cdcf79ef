import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from mmvto_fast.cli.label import label
from mmvto_fast.data import Layout, open_dataset, parse_layout
from mmvto_fast.data.batch import SPLITS
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, agrees
from mmvto_fast.labelling.photos import Photo
from mmvto_fast.labelling.writing import write_labels
from tests.data import drawn_files
from tests.data.drawn_files import person_entry, write_dress_code, write_manifest
from tests.data.viton_folder import write_viton_folder

EVERY = list(Layout._fields)
FLAT = {"image": "top.jpg", "mask": "top.png"}


def row(**changes):
    """By default Ann, and her top as Bea wears it."""
    return drawn_files.row(garments={"upper": person_entry("bea")}) | changes


class Parrot:
    """A labeller that always gives one layout, and keeps the pictures that it was shown."""

    name, resolution = "parrot", (32, 16)

    def __init__(self, text="rolled sleeves, tucked in, jacket open"):
        self.layout, self.shown = parse_layout(text), []

    def predict(self, photos, known):
        self.shown += photos
        return [self.layout] * len(photos)


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def relabelled(labeller, folder, *rows, replace="none"):
    manifest = write_manifest(folder, *rows)
    write_labels(manifest, Path(manifest), lambda: labeller, replace, batch_size=2)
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


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("garment", [person_entry("bea"), FLAT], ids=["worn", "flat"])
def test_the_labeller_sees_the_garments_photo_once_and_never_the_target(folder, split, garment):
    parrot = Parrot()
    relabelled(parrot, folder, *[row(split=split, garments={"upper": garment})] * 3)
    record = open_dataset(str(folder / "data.jsonl"), (64, 32), split).record(0)
    assert parrot.shown == [Photo(record.garments["upper"]).read(parrot.resolution)]
    assert parrot.shown != [Photo(record.person).read(parrot.resolution)]


@pytest.mark.parametrize(
    ("garments", "seen", "kept"),
    [
        ({"upper": person_entry("cat"), "full": FLAT}, "rolled sleeves, tucked in, jacket open", EVERY),
        ({"full": person_entry("cat"), "lower": FLAT}, "rolled sleeves, tucked in, jacket open", EVERY[:2]),
        ({"lower": person_entry("cat")}, "rolled sleeves, tucked in, jacket open", []),
        ({"upper": FLAT}, "rolled sleeves, tucked in, jacket open", EVERY[:1]),
        ({"full": FLAT}, "short sleeves, tucked in, jacket open", EVERY[:2]),
    ],
)
def test_only_the_attributes_of_the_garments_kind_are_kept(folder, garments, seen, kept):
    parrot = Parrot(seen)
    [written] = relabelled(parrot, folder, row(split="test", garments=garments))
    assert written.get("layout", {}) == {key: getattr(parrot.layout, key).name.lower() for key in kept}
    assert relabelled(parrot, folder, written) == [written]
    assert len(parrot.shown) == bool(kept)


def test_a_top_that_a_worn_pair_does_not_share_is_not_labelled(folder):
    other_top = row(garments={"upper": person_entry("cat"), "lower": person_entry("ann")})
    assert relabelled(Parrot(), folder, other_top) == [other_top]


@pytest.mark.parametrize("replace", ["model", "all"])
def test_replacing_drops_a_models_answers_that_the_garment_cannot_give_and_keeps_anyone_elses(folder, replace):
    earlier = {"layout": "sleeveless, tucked in, no jacket", "model_labelled": {"old": ["sleeve", "rolled", "tucked"]}}
    rows = [row(garments={kind: FLAT}, **earlier) for kind in ("upper", "lower")]
    top, bottom = relabelled(Parrot(), folder, *rows, replace=replace)
    own = {"outer": "no", "closed": "no_outer_top"}
    assert (top["layout"], top["model_labelled"]) == ({"sleeve": "long"} | own, {"parrot": ["sleeve"]})
    assert (bottom["layout"], bottom["model_labelled"]) == (own, {})


@pytest.mark.parametrize(("write", "splits"), [(write_viton_folder, SPLITS[:3]), (write_dress_code, SPLITS)])
def test_a_folder_becomes_a_manifest_of_the_same_samples(labeller, tmp_path, monkeypatch, write, splits):
    monkeypatch.chdir(tmp_path)
    write(Path("set"))
    write_labels("set", Path("set/all.jsonl"), lambda: labeller)
    Path("set").rename("moved")
    for split in splits:
        listed, original = (open_dataset(source, (64, 32), split) for source in ("moved/all.jsonl", "moved"))
        assert len(listed) == len(original)
        torch.testing.assert_close(listed[-1][:-1], original[-1][:-1], rtol=0, atol=0)
        assert listed[-1].layout[0]
        assert not listed[-1].layout[2:].any()  # both sets lay their garments flat


def test_an_untidy_manifest_written_to_another_folder_still_finds_its_files(labeller, folder):
    (folder / "top.jpg").rename(folder / "blüse.jpg")
    untidy = json.dumps(
        row(garments={"upper": {"image": "blüse.jpg", "mask": None}, "lower": None}), ensure_ascii=False
    )
    manifest = write_manifest(folder, f"\ufeff{untidy}\r", " \r")
    write_labels(manifest, folder / "new/labelled.jsonl", lambda: labeller)
    original, moved = (
        open_dataset(str(path), (64, 32)).record(0) for path in (manifest, folder / "new/labelled.jsonl")
    )
    assert list(moved.paths()) == list(original.paths())
    assert original.layout == Layout()


def test_a_linked_private_manifest_stays_linked_and_private(labeller, folder):
    manifest, link = Path(write_manifest(folder, row())), folder / "link.jsonl"
    manifest.chmod(0o600)
    link.symlink_to(manifest)
    write_labels(str(link), link, lambda: labeller)
    assert "layout" in read(manifest)[0]
    assert (link.is_symlink(), manifest.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (row(split="test", garments={"upper": person_entry("cat")}), "cat.jpg': not a picture"),
        (row(person=person_entry("cat")), "cat.jpg': not a picture"),
        (row(garments={"upper": {"image": "gone.jpg"}}), "gone.jpg': No such file"),
        (row(layout={"sleeve": "short", "rolled": "yes"}), "line 1': the layout contradicts itself"),
        (row(version=3), "line 1'"),
        ("{", "line 1': not one whole JSON object"),
    ],
)
def test_a_bad_row_costs_only_itself(tiny_model, folder, bad, cause):
    (folder / "cat.jpg").write_text("<html>")
    manifest = Path(write_manifest(folder, bad, row()))
    first_line = manifest.read_text().splitlines()[0]
    arguments = ["write", "--model", tiny_model, "--data", manifest, "--out", manifest, "--precision", "fp32"]
    result = CliRunner().invoke(label, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1
    assert cause in result.stdout
    first, second = manifest.read_text().splitlines()
    assert first == first_line
    assert list(json.loads(second)["layout"]) == EVERY


def test_neither_an_edit_made_meanwhile_nor_the_labels_are_lost(folder):
    manifest = write_manifest(folder, row())
    with pytest.raises(ValueError, match=r"result is in .*data-1\.jsonl"):
        write_labels(manifest, Path(manifest), Parrot, on_rows=lambda *_: write_manifest(folder, row(), row()))
    assert read(manifest) == [row(), row()]
    assert "layout" in read(folder / "data-1.jsonl")[0]


@pytest.mark.parametrize(
    ("lines", "out", "batch_size", "cause"),
    [
        (["name,age", "ann,7"], "new.jsonl", 1, "line 1: not one whole JSON object"),
        ([], "new.jsonl", 1, "lists no samples"),
        ([row()], "ann.json", 1, r"ann\.json exists already"),
        ([row()], "new.jsonl", 10**9, "from 1 to 1,024"),
    ],
)
def test_a_job_that_cannot_be_done_is_refused_before_the_model_is_loaded(folder, lines, out, batch_size, cause):
    with pytest.raises(ValueError, match=cause):
        write_labels(write_manifest(folder, *lines), folder / out, pytest.fail, batch_size=batch_size)
