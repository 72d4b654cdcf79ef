"""What release 0.2.0 (1b32a50) stored still opens, resumes and gives the same results. `record.py` wrote it."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mmvto_fast as mf
from mmvto_fast.data import open_dataset, parse_layout
from mmvto_fast.tryon import PersonFeatures
from tests.released.commands import EVALUATE, LABEL, RESUME, SAMPLE, SAMPLE_LIST, run

STORED, OUTCOMES = (Path(__file__).with_name("0.2.0") / name for name in ("stored", "outcomes"))


@pytest.fixture(autouse=True)
def _in_a_copy_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU draws other noise


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_pictures(folder, expected):
    """Another order of summation moves the odd pixel over a rounding boundary."""
    got, want = (
        np.stack([Image.open(path) for path in sorted(each.glob("*.png"))]).astype(int)
        for each in (Path(folder, "pictures"), expected)
    )
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 1
    assert (got != want).mean() < 0.01


@pytest.mark.parametrize("name", SAMPLE)
def test_a_run_a_person_file_and_a_manifest_give_the_same_pictures(name):
    run(f"{SAMPLE[name]} --out new")
    assert_same_pictures("new", OUTCOMES / name)


def test_a_run_resumes_to_the_same_losses_and_pictures():
    run(RESUME)
    for got, want in zip(read_lines("run/metrics.jsonl"), read_lines(OUTCOMES / "metrics.jsonl"), strict=True):
        keys = want.keys() & {"step", "stage", "learning_rate", "loss", "gradient_norm", "held_out_loss"}
        assert {key: got[key] for key in keys} == pytest.approx({key: want[key] for key in keys}, rel=1e-4)
    run(f"{SAMPLE_LIST} --out new")
    assert_same_pictures("new", OUTCOMES / "resumed")


def test_a_model_and_a_person_file_that_are_saved_again_still_belong_together():
    mf.UDiT.from_pretrained("run").save_pretrained("again")
    PersonFeatures.load("person.safetensors").save("again.safetensors")
    again = "--checkpoint again --resolution 32x16 --person-features again.safetensors"
    run(f"{SAMPLE['person-file']} {again} --out new")
    assert_same_pictures("new", OUTCOMES / "person-file")


def test_a_results_folder_is_made_again_and_gets_the_same_score():
    run(f"{SAMPLE_LIST} --out new")
    assert_same_pictures("new", STORED / "results/pictures")
    run(EVALUATE)
    got, want = (json.loads(Path(folder, "results/scores.json").read_text()) for folder in (".", STORED))
    assert got["scores"] == pytest.approx(want["scores"], abs=3e-4)  # what the manual promises of SSIM
    assert got["protocol"]["sampling"] == want["protocol"]["sampling"]


def test_a_labeller_gives_the_same_answers():
    run(f"{LABEL} --out photos/new.jsonl")
    assert read_lines("photos/new.jsonl") == read_lines("photos/labelled.jsonl")


def test_a_labelled_manifest_keeps_its_layouts():
    dataset = open_dataset("photos/labelled.jsonl", (32, 16), "test")
    taught = [parse_layout(row["layout"]) for row in read_lines("photos/lessons.jsonl")]
    assert [dataset.record(index).layout for index in range(len(dataset))] == taught


@pytest.mark.parametrize(
    ("command", "printed"),
    [("tables rows.jsonl", "1×32×8×8"), ("diff rows.jsonl rows.jsonl", "rows in both files: 2; regressions: 0")],
)
def test_result_rows_are_read(command, printed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    monkeypatch.delitem(sys.modules, f"benchmarks.{sys.argv[0]}", raising=False)  # or runpy warns
    with pytest.raises(SystemExit) as ended:
        runpy.run_module(f"benchmarks.{sys.argv[0]}", run_name="__main__")
    assert not ended.value.code
    assert printed in capsys.readouterr().out
