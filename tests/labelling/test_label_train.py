import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from mmvto_fast.cli.label import label
from mmvto_fast.data import DataError, Layout, open_dataset, parse_layout
from mmvto_fast.data.layout.questions import Sleeve
from mmvto_fast.labelling import fine_tuning
from mmvto_fast.labelling.samples import labelled_samples
from mmvto_fast.labelling.storage import load_labeller
from tests.data import drawn_files
from tests.data.drawn_files import person_entry, write_manifest

LAYOUTS = {
    "ann": "rolled sleeves, tucked in, no jacket",
    "bea": "sleeveless, untucked, no jacket",
    "cat": "sleeves rolled down, untucked, jacket open",
}


def run(*arguments, precision="fp32"):
    return CliRunner().invoke(label, [*map(str, arguments), "--precision", precision], catch_exceptions=False)


def row(**changes):
    """By default with a worn garment, so that the person's photo is the row's only labelled one."""
    return drawn_files.row(garments={"upper": person_entry("bea")}) | changes


def copy_of(folder, name, number=0):
    """The same person under another file name, which counts as another photo."""
    shutil.copy(folder / f"{name}.jpg", folder / f"{name}{number}.jpg")
    return person_entry(name) | {"image": f"{name}{number}.jpg"}


def test_a_model_is_fine_tuned_saved_and_used_to_label(tiny_model, folder):
    rows = [row(person=person_entry(name), layout=text) for name, text in LAYOUTS.items()]
    rows += [row(person=copy_of(folder, name), layout=text, split="test_paired") for name, text in LAYOUTS.items()]
    out, settings = (
        folder / "tuned",
        ["--steps", 50, "--batch-size", 3, "--learning-rate", 5e-3, "--resolution", "32x16"],
    )
    result = run("train", "--model", tiny_model, "--data", write_manifest(folder, *rows), "--out", out, *settings)
    record = json.loads((out / "labeller.json").read_text())
    assert {when: scores["all"] for when, scores in record["accuracy"].items()} == {
        "majority": 1 / 3,
        "before": 0,
        "after": 1,
    }
    assert record["accuracy"]["majority"]["tucked"] == 2 / 3
    assert ["all", "3", "33.3%", "0.0%", "100.0%"] in [line.split() for line in result.stdout.splitlines()]

    before, after = (load_file(f"{each}/model.safetensors") for each in (tiny_model, out))
    changed = {name for name in before | after if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "proj" in name and "text_model" in name}
    assert {file.suffix for file in out.iterdir()} == {".json", ".jinja", ".safetensors"}

    manifest = write_manifest(folder, *(row(garments={"upper": person_entry(name)}, split="test") for name in LAYOUTS))
    report = json.loads(run("write", "--model", out, "--data", manifest, "--out", manifest, "--json").stdout)
    assert (report["model"], report["rows"]["labelled"]) == ("tiny, fine-tuned as tuned", 3)
    dataset = open_dataset(manifest, (64, 32), "test")
    assert [dataset.record(index).layout for index in range(3)] == list(map(parse_layout, LAYOUTS.values()))


def test_drawn_figures_need_no_files(tiny_model, tmp_path):
    settings = ["--steps", 1, "--held-out-samples", 2, "--resolution", "32x16", "--json"]
    report = json.loads(
        run("train", "--model", tiny_model, "--data", "procedural", "--out", tmp_path, *settings).stdout
    )
    assert (report["training_photos"], report["held_out_photos"]["all"]) == (1500, 2)
    assert (tmp_path / "model.safetensors").exists()


def test_a_folder_in_use_is_refused(tiny_model, folder):
    with pytest.raises(ValueError, match="exists already"):
        run("train", "--model", tiny_model, "--data", "procedural", "--out", folder)


QUICK = ("--steps", 2, "--batch-size", 2, "--held-out-samples", 1, "--resolution", "32x16")


def test_adapters_trained_in_bf16_are_merged_stored_and_loaded_in_fp32(tiny_model, tmp_path, monkeypatch):
    train, exact = fine_tuning.fine_tune, {}

    def train_and_note_the_sums(labeller, *rest):
        adapted = train(labeller, *rest)
        for name, layer in labeller.model.named_modules():
            if hasattr(layer, "lora_A"):
                update = layer.lora_B["default"].weight.double() @ layer.lora_A["default"].weight.double()
                exact[f"{name}.weight"] = (layer.weight.double() + 2 * update).detach().cpu()
        return adapted

    monkeypatch.setattr(fine_tuning, "fine_tune", train_and_note_the_sums)
    run("train", "--model", tiny_model, "--data", "procedural", "--out", tmp_path, *QUICK, precision="bf16")
    loaded = load_labeller(str(tmp_path)).model.cpu().state_dict()
    assert len(exact) == 7
    for name, weight in exact.items():
        torch.testing.assert_close(loaded[name], weight.float(), rtol=0, atol=2e-7)
        assert (weight.bfloat16() - weight).abs().max() > 1e-5


def test_bad_rows_and_photos_are_named_once_and_the_rest_is_learnt(tiny_model, folder):
    people = [person_entry("ann"), person_entry("dan"), copy_of(folder, "bea"), copy_of(folder, "cat")]
    (folder / "bea0.jpg").write_text("<html>")
    rows = [row(person=person, layout="no jacket") for person in people]
    rows[-1]["split"] = "test_paired"
    manifest = write_manifest(folder, *rows, "{", row(layout={"sleeve": "short", "rolled": "yes"}))
    result = run("train", "--model", tiny_model, "--data", manifest, "--out", folder / "tuned", *QUICK)
    assert [result.stderr.count(each) for each in ("dan.jpg", "bea0.jpg", "line 5", "line 6")] == [1] * 4
    assert json.loads((folder / "tuned/labeller.json").read_text())["faults"] == 4


@pytest.mark.parametrize(("split", "cause"), [("train", "training"), ("test_paired", "held-out")])
def test_a_list_with_no_readable_photo_is_an_error(tiny_model, folder, split, cause):
    splits = {"train": "ann", "test_paired": "bea"} | {split: "dan"}
    rows = [row(person=person_entry(name), split=each, layout="no jacket") for each, name in splits.items()]
    with pytest.raises(ValueError, match=f"none of the {cause} photos"):
        run("train", "--model", tiny_model, "--data", write_manifest(folder, *rows), "--out", folder / "tuned", *QUICK)
    assert not (folder / "tuned").exists()


@pytest.mark.parametrize(
    "flag", ["--steps=10000000000", "--batch-size=1000000", "--resolution=102400x51200", f"--seed={2**64}"]
)
def test_absurd_sizes_are_refused(tiny_model, tmp_path, flag):
    with pytest.raises(ValueError, match="must "):
        run("train", "--model", tiny_model, "--data", "procedural", "--out", tmp_path, "--training-samples=1", flag)


def images(samples):
    return {sample.photo.__self__.files.image.rpartition("/")[2] for sample in samples}


def test_no_held_out_photo_and_no_models_answer_is_trained_on(folder):
    rows = [row(person=person_entry(name), layout="tucked in, long sleeves") for name in LAYOUTS]
    rows[1]["model_labelled"] = {"other": ["tucked"]}
    rows[2]["model_labelled"] = {"other": ["tucked", "sleeve"]}
    samples = labelled_samples(write_manifest(folder, *rows, rows[0] | {"split": "test_paired"}), pytest.fail, 10)
    assert (images(samples.training), images(samples.held_out)) == ({"bea.jpg"}, {"ann.jpg"})
    assert samples.training[0].label == parse_layout("long sleeves")


@pytest.mark.parametrize(("jacket", "flat"), [("no jacket", [Layout(Sleeve.LONG)]), ("jacket open", [])])
def test_a_lay_flat_photo_is_taught_the_sleeves_that_no_jacket_covers(folder, jacket, flat):
    rows = [drawn_files.row(layout=f"rolled sleeves, tucked in, {jacket}")]
    rows.append(row(person=person_entry("cat"), layout="no top", split="test_paired"))
    training, _ = labelled_samples(write_manifest(folder, *rows), pytest.fail, 10)
    assert [sample.label for sample in training if images([sample]) == {"top.jpg"}] == flat


def test_without_a_test_split_a_tenth_of_the_photos_is_held_out(folder):
    rows = [row(person=copy_of(folder, "ann", number), layout="no jacket") for number in range(20)]
    training, held_out = labelled_samples(write_manifest(folder, *rows, *rows), pytest.fail, 10)
    assert (len(training), len(held_out), len(images(training + held_out))) == (18, 2, 20)
    with pytest.raises(DataError, match="two photos or more"):
        labelled_samples(write_manifest(folder, rows[0], row()), pytest.fail, 10)
