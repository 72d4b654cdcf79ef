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
    inception = networks.inception(find_weights(INCEPTION, inception_file, True), torch.device("cpu"))
    features = inception(torch.stack([*map(networks.clean_resized, (*true, *generated))])).chunk(2)
    want = {
        "fid_clean_custom_weights": formulas.fid(*features),
        "kid_clean_custom_weights": formulas.kid(*features),
        "ssim": formulas.ssim(generated, true),
        "lpips_alex_custom_weights": formulas.lpips(generated, true, load_file(alexnet_file)),
    }
    tolerances = {name: SSIM_ROUNDING if name == "ssim" else 1e-4 * abs(value) for name, value in want.items()}
    assert result["scores"] == {name: pytest.approx(want[name], abs=tolerances[name]) for name in want}
    assert result == json.loads(Path("out/scores.json").read_text())

    protocol = result["protocol"]
    assert (result["format_version"], protocol["count"], protocol["items_in_split"]) == (2, 3, 1000)
    assert protocol["sampling"]["sampler"] == "ddim"
    assert protocol["pixels_sha256"]["true"] == hashlib.sha256(true.numpy().tobytes()).hexdigest()
    assert (
        protocol["metrics"]["kid_clean_custom_weights"].items() >= {"subsets": 1, "subset_size": 3, "seed": 7}.items()
    )
    lpips_hash = hashlib.sha256(alexnet_file.read_bytes()).hexdigest()
    assert protocol["metrics"]["lpips_alex_custom_weights"]["weights_sha256"] == lpips_hash
    assert any("FID is biased" in note for note in result["notes"])


def test_the_published_file_gives_the_plain_name(alexnet_file, monkeypatch):
    name = f"alexnet-{hashlib.sha256(alexnet_file.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(scoring, "ALEXNET", Published("AlexNet", "--lpips-weights", name))
    write_results(count=1)
    assert "\nlpips_alex: 0." in run("--metrics", "LPIPS", "--lpips-weights", alexnet_file)


@pytest.mark.parametrize(("split", "layout"), [("test", None), ("test_triplets", None), ("test_paired", "untucked")])
def test_ssim_and_lpips_need_a_true_picture(split, layout, alexnet_file, monkeypatch):
    Path(write_dress_code(Path("set"), 64), "multigarment_test_triplets.txt").write_text(
        "21_0 00_1 10_1\n01_0 00_1 11_1"
    )
    write_results("set", split, count=2, layout=layout)
    with pytest.raises(ValueError, match="ssim needs a true picture"):
        run("--metrics", "ssim")
    monkeypatch.setattr(networks, "inception", lambda *_: lambda x: x[..., ::20, ::20].flatten(1))  # for speed
    scores = report("--inception-weights", alexnet_file, "--custom-weights")["scores"]
    assert list(scores) == ["fid_clean_custom_weights", "kid_clean_custom_weights"]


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
    Path("out/scores.json").write_text('{"format_version": 3, "scores": {}, "protocol": {}}')
    with pytest.raises(ValueError, match="not this command's to replace"):
        run("--metrics", "ssim")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "cannot download the Inception weights"),
        (["--metrics", "fid,psnr"], "metrics must be some of fid_clean, kid_clean"),
        (["--count", 1], "fid_clean needs two pictures"),
        (["--count", 1001], "has 1000 items"),
        (["--split", "test"], "of the test_paired split"),
        (["--resolution", "32x16"], "lpips_alex needs pictures of 31 pixels"),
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


@pytest.mark.parametrize("size", [(512, 384), (64, 32)])
def test_the_clean_resizing_is_clean_fid_s(size):
    resize = pytest.importorskip("cleanfid.resize")
    picture = 255 * torch.randint(2, (3, *size), dtype=torch.uint8)
    want = resize.build_resizer("clean")(picture.permute(1, 2, 0).numpy())
    assert torch.equal(networks.clean_resized(picture), torch.from_numpy(want).permute(2, 0, 1))


def test_the_bilinear_features_are_torchmetrics_own(inception_file):
    from torchmetrics.image.fid import NoTrainInceptionV3

    weights, picture = find_weights(INCEPTION, inception_file, True), torch.randint(256, (3, 64, 32), dtype=torch.uint8)
    torch.save(weights.read(), "weights.pth")
    want = NoTrainInceptionV3("inception-v3-compat", ["2048"], "weights.pth", antialias=True)(picture[None])
    torch.testing.assert_close(networks.inception(weights, "cpu")(networks.bilinear_resized(picture)[None]), want)


def test_lpips_on_squeezenet_follows_its_formula():
    from torchvision.models import squeezenet1_1

    (generated, true), network = write_results(count=2), squeezenet1_1()
    torch.save(network.state_dict(), "squeeze.pth")
    scores = report("--metrics", "lpips_squeeze", "--squeezenet-weights", "squeeze.pth", "--custom-weights")["scores"]
    want = formulas.squeeze_lpips(generated, true, network.features)
    assert scores == {"lpips_squeeze_custom_weights": pytest.approx(want, rel=1e-3)}


def test_padding_is_not_scored():
    write_viton_folder(Path("set"))
    _, true = write_results("set", count=1, resolution=(96, 16))  # so narrow that the photo is padded above
    picture = true[0].permute(1, 2, 0).clone()
    picture[:30] = 0
    Image.fromarray(picture.numpy()).save(picture_path("out", 0))
    assert report("--metrics", "ssim")["scores"] == {"ssim": pytest.approx(1, abs=SSIM_ROUNDING)}
