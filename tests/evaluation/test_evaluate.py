import hashlib
import json
from pathlib import Path

import pytest
import torch
import typer
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from mmvto_fast.cli.evaluate import evaluate
from mmvto_fast.data import open_dataset
from mmvto_fast.data.results import picture_path, write_description
from mmvto_fast.evaluation import networks, scoring
from mmvto_fast.evaluation.weights import INCEPTION, Published, find_weights
from tests.data.drawn_files import write_dress_code
from tests.data.viton_folder import write_viton_folder
from tests.evaluation import formulas

RESOLUTION = (64, 32)
# On a flat, bright ground the variances are fp32 rounding, and SSIM divides them by 0.03 squared.
SSIM_ROUNDING = 2 * torch.finfo(torch.float32).eps / 0.03**2


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    app = typer.Typer()
    app.command()(evaluate)
    return CliRunner().invoke(app, ["out", *map(str, arguments)], catch_exceptions=False).stdout


def report(*arguments):
    return json.loads(run(*arguments, "--json"))


def write_results(data="procedural", split="test_paired", count=3, resolution=RESOLUTION, **more):
    """The agnostic pictures stand for a method's results. Returns them and the true ones."""
    dataset = open_dataset(data, resolution, split)
    examples = [dataset[index] for index in range(count)]
    Path("out/pictures").mkdir(parents=True)
    for index, example in enumerate(examples):
        Image.fromarray(example.agnostic.numpy()).save(picture_path("out", index))
    size = dict(zip(("height", "width"), resolution, strict=True))
    write_description("out", {"data": data, "split": split, "count": count, **size, **more})
    return [
        torch.stack([getattr(each, side) for each in examples]).permute(0, 3, 1, 2) for side in ("agnostic", "image")
    ]


def test_all_four_scores_follow_their_formulas_and_are_saved_with_their_protocol(inception_file, alexnet_file):
    generated, true = write_results(sampler="ddim", steps=8)
    weights = ["--inception-weights", inception_file, "--lpips-weights", alexnet_file, "--custom-weights"]
    result = report(*weights, "--batch-size", 2, "--seed", 7)
    features = networks.inception(find_weights(INCEPTION, inception_file, True))(torch.cat([true, generated])).chunk(2)
    want = {
        "fid_custom_weights": formulas.fid(*features),
        "kid_custom_weights": formulas.kid(*features),
        "ssim": formulas.ssim(generated, true),
        "lpips_custom_weights": formulas.lpips(generated, true, load_file(alexnet_file)),
    }
    tolerances = {name: SSIM_ROUNDING if name == "ssim" else 1e-4 * abs(value) for name, value in want.items()}
    assert result["scores"] == {name: pytest.approx(want[name], abs=tolerances[name]) for name in want}
    assert result == json.loads(Path("out/scores.json").read_text())

    protocol = result["protocol"]
    assert (result["format_version"], protocol["count"], protocol["items_in_split"]) == (1, 3, 1000)
    assert protocol["sampling"]["sampler"] == "ddim"
    assert protocol["pixels_sha256"]["true"] == hashlib.sha256(true.numpy().tobytes()).hexdigest()
    assert protocol["metrics"]["kid_custom_weights"].items() >= {"subsets": 1, "subset_size": 3, "seed": 7}.items()
    lpips_hash = hashlib.sha256(alexnet_file.read_bytes()).hexdigest()
    assert protocol["metrics"]["lpips_custom_weights"]["weights_sha256"] == lpips_hash
    assert any("FID is biased" in note for note in result["notes"])


def test_the_published_file_gives_the_plain_name(alexnet_file, monkeypatch):
    name = f"alexnet-{hashlib.sha256(alexnet_file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(scoring, "ALEXNET", Published("AlexNet", "--lpips-weights", name))
    write_results(count=1)
    assert "\nlpips: 0." in run("--metrics", "LPIPS", "--lpips-weights", alexnet_file)


@pytest.mark.parametrize(("split", "layout"), [("test", None), ("test_triplets", None), ("test_paired", "untucked")])
def test_ssim_and_lpips_need_a_true_picture(split, layout, alexnet_file, monkeypatch):
    Path(write_dress_code(Path("set"), 64), "multigarment_test_triplets.txt").write_text(
        "21_0 00_1 10_1\n01_0 00_1 11_1"
    )
    write_results("set", split, count=2, layout=layout)
    with pytest.raises(ValueError, match="ssim needs a true picture"):
        run("--metrics", "ssim")
    monkeypatch.setattr(networks, "inception", lambda _: torch.nn.Flatten())  # for speed: the pixels as features
    scores = report("--inception-weights", alexnet_file, "--custom-weights")["scores"]
    assert list(scores) == ["fid_custom_weights", "kid_custom_weights"]


def test_another_methods_pictures_are_found_by_the_persons_name_and_scaled():
    write_viton_folder(Path("set"))
    Path("out").mkdir()
    for photo in Path("set/test/image").iterdir():
        Image.open(photo).save(f"out/{photo.stem}.PNG")
    with pytest.raises(ValueError, match=r"no sampling\.json.*--data, --split and --resolution"):
        run()
    arguments = ["--data", "set", "--split", "test_paired", "--metrics", "ssim", "--resolution"]
    result = report(*arguments, "64x48")
    assert result["scores"] == {"ssim": pytest.approx(1, abs=SSIM_ROUNDING)}
    assert len(set(result["protocol"]["pixels_sha256"].values())) == 1
    with pytest.raises(ValueError, match="is 256x192, which does not scale to 64x32"):
        run(*arguments, "64x32")


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (3, 1)])
def test_missing_items_are_named_and_the_rest_are_scored(batch_size, workers):
    generated, true = write_results(count=4)
    picture_path("out", 0).write_text("<html>")
    picture_path("out", 2).unlink()
    printed = run("--metrics", "ssim", "--batch-size", batch_size, "--workers", workers)
    assert "2 of 4 items are missing, and the scores leave them out: 0, 2" in printed
    assert "item 0: out/pictures/000000.png: not a picture" in printed
    result = json.loads(Path("out/scores.json").read_text())
    assert ([gap["item"] for gap in result["missing"]], result["protocol"]["count"]) == ([0, 2], 2)
    assert result["scores"]["ssim"] == pytest.approx(formulas.ssim(generated[1::2], true[1::2]), abs=SSIM_ROUNDING)


def test_nothing_to_score_is_an_error():
    write_results(count=1)
    picture_path("out", 0).write_text("<html>")
    with pytest.raises(ValueError, match=r"only 0 of the 1 items .*000000\.png: not a picture"):
        run("--metrics", "ssim")
    picture_path("out", 0).unlink()
    with pytest.raises(ValueError, match=r"has none of the 1 pictures: 000000\.png"):
        run("--metrics", "ssim")
    assert not Path("out/scores.json").exists()


def test_only_the_persons_photo_and_box_are_read():
    root = write_dress_code(Path("set"), 64)
    _, true = write_results("set")
    for path in [*root.glob("*/images/*_1.jpg"), *root.glob("*/keypoints/*")]:
        path.unlink()
    for path in root.glob("*/label_maps/*"):
        Image.open(path).point(lambda label: 4 * bool(label)).save(path)
    result = report("--metrics", "ssim")
    assert result["protocol"]["pixels_sha256"]["true"] == hashlib.sha256(true.numpy().tobytes()).hexdigest()
    (root / "dresses/images/21_0.jpg").write_text("<html>")
    [gap] = report("--metrics", "ssim")["missing"]
    assert (gap["item"], "21_0.jpg: not a picture" in gap["cause"]) == (2, True)


def test_scores_of_a_running_job_or_a_later_release_are_not_replaced():
    write_results(count=1)
    with scoring.claimed_scores(Path("out/scores.json")), pytest.raises(OSError, match="another job"):
        run("--metrics", "ssim")
    Path("out/scores.json").write_text('{"format_version": 2, "scores": {}, "protocol": {}}')
    with pytest.raises(ValueError, match="not this command's to replace"):
        run("--metrics", "ssim")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "cannot download the Inception weights"),
        (["--metrics", "fid,psnr"], "metrics must be some of fid, kid, ssim, lpips"),
        (["--count", 1], "fid needs two pictures"),
        (["--count", 1001], "has 1000 items"),
        (["--split", "test"], "of the test_paired split"),
        (["--resolution", "32x16"], "lpips needs pictures of 31 pixels"),
        (["--out", "out/sampling.json"], "not this command's to replace"),
    ],
)
def test_what_cannot_be_scored_is_refused(arguments, cause):
    write_results(count=2)
    with pytest.raises((ValueError, OSError), match=cause):
        run(*arguments)


def test_a_missing_extra_is_named(monkeypatch):
    write_results(count=1)
    monkeypatch.setattr(scoring, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'mmvto_fast\[torchmetrics\]'"):
        run()
