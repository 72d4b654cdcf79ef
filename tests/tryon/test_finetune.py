import json
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import mmvto_fast as mf
from mmvto_fast.bench.check import relative_error
from mmvto_fast.data import Layout, Procedural, collate
from mmvto_fast.data.preprocess import framed
from mmvto_fast.data.preprocess.masks import dilated
from mmvto_fast.data.preprocess.parsing import parse_try_on
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS
from mmvto_fast.data.sources.subjects import open_person
from mmvto_fast.training import synthetic_pairs
from mmvto_fast.training.finetune import FeatureTuner, Tuning
from mmvto_fast.tryon import PersonFeatures, Sampling, TryOnPipeline
from tests.data.viton_folder import write_viton_folder
from tests.model.common import random_model
from tests.support.devices import DEVICE
from tests.tryon.conftest import RESOLUTION

PERSON, OUTFIT = "procedural:0", {"upper": "procedural:1", "lower": "procedural:2"}  # the first wears both kinds
ONE_STEP = Sampling(steps=1)


def pairs_of(pipeline, count=3):
    return [pipeline.example(PERSON, [f"procedural:{n}", f"procedural:{n + 9}", None]) for n in range(count)]


@pytest.fixture(scope="module")
def tuned(pipeline):
    tuner = FeatureTuner(pipeline, pairs_of(pipeline), Tuning(steps=2, learning_rate=0.5))
    tuner.step(1)
    return tuner.result(("upper", "lower"))


@pytest.fixture
def wearers_own_parse(monkeypatch):
    """A model with random weights draws no garments to find."""
    monkeypatch.setattr(synthetic_pairs, "parse_try_on", lambda result, wearer, *_: wearer.parts)


@pytest.mark.usefixtures("wearers_own_parse")
def test_the_command_writes_a_file_that_sample_uses(command, tmp_path):
    file = tmp_path / "people/me.safetensors"
    flags = "--person", PERSON, "--data", "procedural", "--pairs", 3, "--steps", 2, "--sampler-steps", 1, "--out", file
    assert "step 2/2" in command("finetune", *flags)
    assert "does not exist yet" in command("finetune", *flags, fails=True)
    flags = "--person", PERSON, "--upper", "procedural:5", "--lower", "procedural:6", "--steps", 1
    command("sample", *flags, "--out", tmp_path / "plain")
    command("sample", *flags, "--out", tmp_path / "tuned", "--person-features", file)
    assert len({(tmp_path / name / "pictures/000000.png").read_bytes() for name in ("plain", "tuned")}) == 2
    flags = *flags, "--person-features", file, "--out", tmp_path / "refused"
    assert "at 32x16, and cannot be used at 64x32" in command("sample", *flags, "--resolution", "64x32", fails=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--garment", "full"), "shows upper, lower"),
        (("--pairs", 10**6), "pairs must"),
        (("--steps", 10**12), "steps must"),
        (("--batch-size", 10**12), "batch_size must"),
        (("--loss", "l1"), "loss must"),
    ],
)
def test_bad_input_is_named(command, tmp_path, flags, cause):
    out = tmp_path / "me.safetensors"
    assert cause in command("finetune", "--person", PERSON, "--data", "procedural", "--out", out, *flags, fails=True)
    assert not out.exists()


def test_a_file_that_appears_during_the_job_stays_and_so_does_the_result(command, tmp_path, monkeypatch):
    def parse_while_another_program_writes(result, wearer, *_):
        out.write_text("theirs")
        return wearer.parts

    out = tmp_path / "me.safetensors"
    monkeypatch.setattr(synthetic_pairs, "parse_try_on", parse_while_another_program_writes)
    flags = "--person", PERSON, "--data", "procedural", "--pairs", 1, "--steps", 1, "--sampler-steps", 1, "--out", out
    assert "me-1.safetensors" in command("finetune", *flags, fails=True)
    features = PersonFeatures.load(tmp_path / "me-1.safetensors")
    features.save(tmp_path / "me-1.safetensors")
    with pytest.raises(ValueError, match="exists already"):
        features.save(out)
    assert out.read_text() == "theirs"


@pytest.mark.usefixtures("wearers_own_parse")
def test_the_other_people_are_counted_truly(command, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic_pairs, "segmented", lambda picture, wearer, kinds: wearer)
    data = write_viton_folder(tmp_path / "data")
    flags = "--data", data, "--split", "test", "--pairs", 3, "--steps", 1, "--sampler-steps", 1, "--garment", "upper"
    for person, people in ((PERSON, "2 other people"), (data / "test/image/00000_00.jpg", "1 other person")):
        printed = command("finetune", "--person", person, *flags, "--out", tmp_path / f"{people}.safetensors")
        assert f"making 3 pairs: trying the upper garment on {people}" in printed


def make_pairs(pipeline, dye=0.0):
    person, others = open_person(PERSON, RESOLUTION), Procedural(RESOLUTION)
    settings = {"count": 3, "batch_size": 2, "sampling": ONE_STEP, "dye": dye, "seed": 0, "say": print}
    return list(synthetic_pairs.synthetic_pairs(pipeline, person, ["upper", "lower"], Layout(), others, **settings))


@pytest.mark.usefixtures("wearers_own_parse")
def test_pairs_have_the_person_as_target_and_garments_in_other_poses(pipeline):
    batch = collate(make_pairs(pipeline))
    assert len(batch.images.unique(dim=0)) == len(batch.agnostic.unique(dim=0)) == 1
    assert torch.equal(batch.images[0], pairs_of(pipeline, 1)[0].image)
    assert len(batch.garment_poses.unique(dim=0)) == 3
    assert batch.present.tolist() == [[True, True, False]] * 3


@pytest.mark.usefixtures("wearers_own_parse")
def test_dye_changes_the_garments_and_nothing_else_of_the_person(pipeline):
    plain, dyed = (collate(make_pairs(pipeline, dye)) for dye in (0.0, 0.8))
    garments = framed(open_person(PERSON, RESOLUTION), RESOLUTION).mask(GARMENT_PARTS.values())
    changed = (dyed.images != plain.images).any(3).numpy()
    assert changed[:, garments].mean() > 0.95
    assert not changed[:, ~dilated(garments, 2)].any()
    assert len(dyed.images.unique(dim=0)) == 3
    assert torch.equal(dyed.agnostic, plain.agnostic)


def test_try_ons_that_show_no_garment_end_in_an_error(pipeline, monkeypatch):
    monkeypatch.setattr(synthetic_pairs, "parse_try_on", lambda result, wearer, *_: np.zeros_like(wearer.parts))
    with pytest.raises(ValueError, match="only 0 of 6 try-ons"):
        make_pairs(pipeline)


@pytest.mark.parametrize("kinds", [["upper", "lower"], ["upper"], ["full"]])
def test_garments_are_found_in_a_perfect_try_on(kinds):
    drawn, overlaps = Procedural((128, 64), kinds=kinds), []
    for index in range(8):
        owner, wearer = drawn.scene(index), drawn.scene(100 + index)
        outfit = owner.outfit._replace(bottom=wearer.outfit.bottom) if kinds == ["upper"] else owner.outfit
        scenes = wearer._replace(outfit=outfit), wearer, owner
        result, *photos = (framed(drawn.person(scene), drawn.resolution) for scene in scenes)
        parts = parse_try_on(result.picture, *photos, kinds)
        for part in map(GARMENT_PARTS.get, kinds):
            got, want = parts == part, result.parts == part
            overlaps.append((got & want).sum() / (got | want).sum())
    assert statistics.fmean(overlaps) > 0.8


class _ConvGradients(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.wanted = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.mmvto_fast.library_conv_backward.default:
            self.wanted.append("weight" if args[3] else "input")
        return op(*args, **(kwargs or {}))


@pytest.mark.usefixtures("library_convs")
def test_only_the_features_gradient_is_computed_and_the_encoders_keep_nothing():
    model, saved, saved_before_the_dit = random_model(), [], []
    model.dit.register_forward_pre_hook(lambda *_: saved_before_the_dit.append(len(saved)))
    pipeline = TryOnPipeline(model, RESOLUTION, precision="fp32")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = FeatureTuner(pipeline, pairs_of(pipeline), Tuning()).loss(1, range(2))
    with _ConvGradients() as gradients:
        loss.backward()
    assert saved_before_the_dit == [0]
    decoder_convs = [m for m in model.decoder.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.ConvTranspose2d)]
    assert gradients.wanted == ["input"] * len(decoder_convs)
    assert all(parameter.grad is None for parameter in (*model.parameters(), *pipeline.model.parameters()))


def test_the_features_gradient_is_the_references_for_any_micro_batch():
    def gradient(backend, micro_batch):
        pipeline = TryOnPipeline(random_model(backend), RESOLUTION, precision="fp32")
        tuner = FeatureTuner(pipeline, pairs_of(pipeline), Tuning(micro_batch=micro_batch))
        tuner.step(1)
        return tuner.features.grad

    assert relative_error(gradient("auto", 3), gradient("reference", 4)) < 2e-5


def test_tuning_lowers_the_loss(pipeline):
    tuner = FeatureTuner(pipeline, pairs_of(pipeline), Tuning(steps=8))
    before = tuner.loss(99, range(4)).item()
    for step in range(1, 9):
        tuner.step(step)
    assert tuner.loss(99, range(4)).item() < before


def test_untuned_features_change_nothing(pipeline):
    untuned = FeatureTuner(pipeline, pairs_of(pipeline), Tuning()).result(("upper", "lower"))
    want = pipeline.try_on(PERSON, **OUTFIT, sampling=ONE_STEP)
    assert pipeline.try_on(PERSON, **OUTFIT, person_features=untuned, sampling=ONE_STEP) == want


def test_garments_that_stay_on_are_put_on_again(pipeline, tuned):
    example = pipeline.example(PERSON, ["procedural:1", None, None], tuned)
    assert example.present.tolist() == [True, True, False]
    assert pipeline(collate([example]).to(DEVICE)[1], person_features=tuned, sampling=ONE_STEP).shape == (1, 3, 32, 16)


def test_features_refuse_another_model_person_or_outfit(pipeline, tuned):
    model = random_model()
    model.dit.project_in.weight.data.mul_(1.01)
    with pytest.raises(ValueError, match="another model"):
        TryOnPipeline(model, RESOLUTION).try_on(PERSON, **OUTFIT, person_features=tuned)
    with pytest.raises(ValueError, match="another photo"):
        pipeline.try_on("procedural:3", **OUTFIT, person_features=tuned)
    top_alone = collate([pipeline.example(PERSON, ["procedural:1", None, None])]).to(DEVICE)[1]
    with pytest.raises(ValueError, match="hides other garments"):
        pipeline(top_alone, person_features=tuned)


def test_a_paper_file_takes_6_mib_and_reads_back(tuned, tmp_path):
    config, path = mf.UDiTConfig.preset("paper"), tmp_path / "person.safetensors"
    stored = replace(tuned, features=torch.randn(1024 * 512 // config.stride**2, config.widths[-1]))
    stored.save(path)
    assert round(path.stat().st_size / 2**20, 1) == 6
    for name, value in vars(PersonFeatures.load(path)).items():
        assert torch.equal(value, vars(stored)[name]) if torch.is_tensor(value) else value == vars(stored)[name]


def test_format_version_1_opens_and_other_files_do_not(checkpoint, tmp_path):
    def written(**changes):
        facts = {"format_version": 1, "kinds": ["upper"], "resolution": [32, 16], "model": "0123"} | changes
        tensors = {"features": torch.ones(128, 16), "pose": torch.zeros(18, 2), "thumbnail": torch.zeros(3, 32, 16)}
        save_file(tensors, tmp_path / "person", {"mmvto_fast_person": json.dumps(facts)})
        return tmp_path / "person"

    assert PersonFeatures.load(written()).kinds == ("upper",)
    for path, cause in [
        (lambda: written(format_version=2), "format version 2"),
        (lambda: written(kinds=["hat"]), "kinds must"),
        (lambda: written(kinds=["hat"] * 10**5), "length of its metadata"),
        (lambda: written(resolution=[10**9, 16]), "side of its resolution"),
        (lambda: checkpoint / "model.safetensors", "not written by finetune"),
        (lambda: checkpoint / "config.json", "as person features"),
    ]:
        with pytest.raises(ValueError, match=cause):
            PersonFeatures.load(path())
