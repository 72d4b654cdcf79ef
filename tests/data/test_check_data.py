import json
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from mmvto_fast.cli.check_data import check_data
from mmvto_fast.data import collate, contact_sheet, open_dataset
from mmvto_fast.data.sheet import claimed_sheet
from tests.data.drawn_files import person_entry, row, write_dress_code, write_manifest, write_manifest_files


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(write_manifest_files(tmp_path))
    app = typer.Typer()
    app.command()(check_data)
    return lambda *arguments: CliRunner().invoke(app, [*arguments, "--resolution", "64x32"], catch_exceptions=False)


def test_the_sheet_is_what_training_receives(run):
    manifest = write_manifest(Path(), row(), row(garments={"upper": person_entry("bea")}))
    result = run(manifest)
    assert result.exit_code == 0
    assert "train: 2 good, 0 bad" in result.stdout
    want = contact_sheet(*collate(list(open_dataset(manifest, (64, 32)))).to("cpu"))
    assert (np.asarray(Image.open("sheet.png")) == np.asarray(want)).all()


def test_every_split_of_a_folder_is_read(run):
    report = json.loads(run(str(write_dress_code(Path("set"))), "--json").stdout)
    counts = {split: tally["good"] for split, tally in report["splits"].items()}
    assert counts == {"train": 3, "test_paired": 3, "test": 3, "test_triplets": 1}
    assert report["faults"] == []


@pytest.mark.parametrize("workers", ["0", "2"])
def test_every_bad_file_is_named_once(run, workers):
    Path("cat.jpg").write_text("<html>")
    Path("cat.png").unlink()
    Path("cat.json").write_text('{"people": []}')
    bad = row(person=person_entry("cat"), garments={"upper": {"image": "gone.jpg"}})
    result = run(write_manifest(Path(), "{", bad, bad, row()), "--json", "--workers", workers)
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert report["splits"] == {"train": {"good": 1, "bad": 2}}
    causes = {
        "data.jsonl": "line 1",
        "cat.jpg": "not a picture",
        "cat.png": "No such file",
        "cat.json": "no person",
        "gone.jpg": "No such file",
    }
    assert [fault["path"] for fault in report["faults"]] == list(causes)
    assert all(causes[fault["path"]] in fault["cause"] for fault in report["faults"])


def test_a_list_that_is_not_utf_8_is_a_fault(run):
    Path("data.jsonl").write_text(json.dumps(row()), encoding="utf-16")
    result = run("data.jsonl")
    assert (result.exit_code, result.stdout.splitlines()) == (1, ["data.jsonl: not UTF-8 text", "faults: 1"])


def test_names_are_printed_as_text(run):
    result = run(write_manifest(Path(), row(garments={"upper": {"image": "[red]a[/b]\x1b[2J.jpg"}})))
    assert r"[red]a[/b]\x1b[2J.jpg: No such file" in result.stdout


def test_only_an_earlier_sheet_is_overwritten(run):
    assert [run("procedural").exit_code for _ in range(2)] == [0, 0]
    before = Path("ann.png").read_bytes()
    with pytest.raises(ValueError, match="not this command's to replace"):
        run("procedural", "--out", "ann.png")
    assert Path("ann.png").read_bytes() == before


def test_a_failed_sheet_costs_neither_the_old_one_nor_the_next(run, monkeypatch):
    def fill_the_disk(_, path, *__, **___):
        Path(path).write_bytes(b"\x89PNG")
        raise OSError("No space left on device")

    run("procedural")
    before = Path("sheet.png").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", fill_the_disk)
        with pytest.raises(OSError, match=r"sheet\.png: No space"):
            run("procedural")
    assert Path("sheet.png").read_bytes() == before
    for length in (0, 100):  # as earlier releases could leave it
        Path("sheet.png").write_bytes(before[:length])
        assert run("procedural").exit_code == 0
        assert Path("sheet.png").read_bytes() == before


def test_a_sheet_that_another_job_has_claimed_is_refused_before_any_reading(run):
    with claimed_sheet(Path("sheet.png")), pytest.raises(OSError, match="another job"):
        run("no such data")
