"""A model refuses the garment kinds and layout answers that it was never trained on."""

import pytest

from mmvto_fast.data import Procedural, collate, parse_layout
from mmvto_fast.data.layout.questions import Tucked
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.training import synthetic_pairs
from mmvto_fast.training.finetune import Tuning, finetune_person
from mmvto_fast.tryon import Sampling, TryOnPipeline
from tests.model.common import random_model
from tests.tryon.conftest import RESOLUTION

NONE, ONE_STEP = frozenset(), Sampling(steps=1)
TUCKED_TOPS = TrainedOn(frozenset({"upper"}), (NONE, NONE, frozenset({Tucked.YES}), NONE, NONE))
PERSON = "--person", "procedural:0"  # in a top and a bottom


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("tops"), random_model(device="cpu")
    model.trained_on = TUCKED_TOPS
    model.save_pretrained(folder, {"resolution": {"height": 32, "width": 16}})
    return folder


@pytest.fixture(scope="module")
def pipeline(checkpoint):
    return TryOnPipeline.from_pretrained(checkpoint, precision="fp32")


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("sample", (*PERSON, "--lower", "procedural:1"), "on lower garments; it has learned upper"),
        ("sample", (*PERSON, "--upper", "procedural:1", "--layout", "untucked"), "tucked=no; it has learned yes"),
        ("sample", ("--data", "procedural", "--layout", "sleeveless"), "it has learned no answer"),
        ("finetune", (*PERSON, "--data", "procedural", "--garment", "lower"), "on lower garments"),
        ("finetune", (*PERSON, "--data", "procedural", "--layout", "untucked"), "tucked=no"),
    ],
)
def test_the_commands_refuse_and_leave_nothing(command, tmp_path, name, flags, cause):
    assert cause in command(name, *flags, "--out", tmp_path / "out.safetensors", fails=True)
    assert list(tmp_path.iterdir()) == []


def test_a_lists_items_are_refused_unless_they_are_drawn_as_the_runs_own_were(command, pipeline, tmp_path):
    flags = "--data", "procedural", "--count", 1, "--steps", 1, "--out", tmp_path / "out"
    assert "item 0: this model was never trained on lower" in command("sample", *flags, fails=True)
    pipeline.model.save_pretrained(tmp_path / "run", {"recipe": {"data": "procedural"}})
    assert "wrote" in command("sample", *flags, "--checkpoint", tmp_path / "run", "--resolution", "32x16")


def test_the_pipeline_takes_what_was_learned_and_no_more(pipeline):
    assert pipeline.try_on("procedural:0", upper="procedural:1", layout="tucked in", sampling=ONE_STEP).size == (16, 32)
    for kinds, cause in ((["full"], "full garments"), (["upper"], "layout answer sleeve")):
        with pytest.raises(ValueError, match=cause):
            pipeline(collate([Procedural(RESOLUTION, kinds=kinds)[0]]).to("cpu")[1], sampling=ONE_STEP)


def test_fine_tuning_hides_only_what_the_model_can_put_back(pipeline, monkeypatch):
    monkeypatch.setattr(synthetic_pairs, "parse_try_on", lambda result, wearer, *_: wearer.parts)
    said, tuning, others = [], Tuning(pairs=1, steps=1, sampling=ONE_STEP), Procedural(RESOLUTION, kinds=["upper"])
    features = finetune_person(
        pipeline, "procedural:0", others, layout=parse_layout("tucked in"), tuning=tuning, say=said.append
    )
    assert features.kinds == ("upper",)
    assert "leaving the lower garment on" in said[0]
    assert pipeline.example("procedural:0", ["procedural:1", None, None], features).present.tolist() == [1, 0, 0]
    dresses = Procedural(RESOLUTION, kinds=["full"])
    with pytest.raises(ValueError, match="never trained on full garments"):
        finetune_person(pipeline, dresses.person(dresses.scene(0)), others)
