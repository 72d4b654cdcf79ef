"""A good checkpoint is never replaced by a damaged or a diverged one."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mmvto_fast.model.storage import read_trained_on
from mmvto_fast.training import draws, learner, plausibility
from mmvto_fast.training.checkpoints import Damaged, Position
from tests.training.launching import (
    Launch,
    assert_same_run,
    assert_same_to_rounding,
    checkpoints,
    contents,
    rows,
    train_here,
    weights,
)

pytestmark = [pytest.mark.xdist_group("training"), pytest.mark.usefixtures("on_cpu")]


@pytest.fixture
def finished(unbroken, out):
    """It has the checkpoints of steps 3 and 6."""
    return shutil.copytree(unbroken, out)


def change(run, step, pattern, damage):
    path = sorted(run.glob(f"checkpoints/step-{step:09d}/{pattern}"))[-1]
    path.write_bytes(damage(path.read_bytes()))


def zeroed_tail(data, share=0.9):
    return data[: -int(len(data) * share)].ljust(len(data), b"\0")


def as_version_1(run):
    for path in run.glob("checkpoints/*/checkpoint.json"):
        index = json.loads(path.read_text())
        path.write_text(json.dumps({"format_version": 1, "position": index["position"], "files": index["files"]}))
    config = json.loads((run / "config.json").read_text())
    del config["step"], config["trained_on"], config["recipe"]["warmup_each_stage"]
    (run / "config.json").write_text(json.dumps(config | {"run_format_version": 1}))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flipped_in_the_average(data):
    return flipped(data, 8 + int.from_bytes(data[:8], "little"))


@pytest.mark.parametrize(
    ("version", "pattern", "damage"),
    [
        (2, "*.safetensors", lambda data: flipped(data, len(data) // 2)),
        (2, "*.safetensors", lambda data: data[:-1]),
        (2, "*.json", lambda data: data.replace(b'"skipped_in_a_row": 0', b'"skipped_in_a_row": 1')),
        (2, "*.json", zeroed_tail),
        (2, "*.json", lambda _: b"[]"),
        (1, "*.safetensors", zeroed_tail),
        (1, "*.safetensors", lambda data: zeroed_tail(data, 0.6)),
        (1, "*.safetensors", lambda data: data[:-4] + bytes(4)),
        (1, "*.safetensors", flipped_in_the_average),
    ],
)
def test_a_damaged_last_checkpoint_is_set_aside_and_the_weights_stay(finished, unbroken, version, pattern, damage):
    if version == 1:
        as_version_1(finished)
    change(finished, 6, pattern, damage)
    with pytest.raises(ValueError, match=r"was damaged.* trains on from step 3"):
        train_here(finished, "--resume")
    assert checkpoints(finished) == ["damaged-step-000000006", "step-000000003"]
    assert len(rows(finished)) == 6
    torch.testing.assert_close(weights(finished), weights(unbroken), rtol=0, atol=0)


def test_a_run_goes_on_from_the_older_checkpoint_and_keeps_its_newer_weights_meanwhile(finished, unbroken, capsys):
    change(finished, 6, "*.safetensors", zeroed_tail)
    train_here(finished, "--resume", "--steps", 3, "--steps", 4, "--stop-at", 3)
    assert "step-000000006 is damaged: shard-00001" in capsys.readouterr().out
    torch.testing.assert_close(weights(finished), weights(unbroken), rtol=0, atol=0)
    assert json.loads((finished / "config.json").read_text())["resolution"] == {"height": 16, "width": 8}
    train_here(finished, "--resume", "--steps", 3, "--steps", 3)
    assert_same_run(finished, unbroken)
    assert "damaged-step-000000006" in checkpoints(finished)


def test_ranks_agree_on_damage_that_one_of_them_finds(out, recipe, unbroken, start):
    Launch(out, *recipe, "--parallel", "fsdp", "--stop-at", 4, ranks=2).finish()
    change(out, 4, "*.safetensors", zeroed_tail)
    assert "after step 3" in Launch(out, "--resume", ranks=2).finish()
    assert_same_to_rounding(out, unbroken, start)


@pytest.mark.parametrize(
    ("steps", "pattern", "damage", "cause"),
    [
        ((3, 6), "*.safetensors", zeroed_tail, "no older checkpoint is whole"),
        ((6,), "*.json", lambda data: data.replace(b'"format_version": 2', b'"format_version": 3'), "format version 3"),
    ],
)
def test_a_run_that_cannot_resume_is_left_as_it_is(finished, steps, pattern, damage, cause):
    for step in steps:
        change(finished, step, pattern, damage)
    before = contents(finished)
    with pytest.raises(ValueError, match=cause):
        train_here(finished, "--resume")
    assert contents(finished) == before


def test_a_checkpoint_without_checksums_resumes_to_the_same_bits_and_no_record(out, recipe, unbroken):
    train_here(out, *recipe, "--stop-at", 2)
    as_version_1(out)
    train_here(out, "--resume")
    torch.testing.assert_close(weights(out), weights(unbroken), rtol=0, atol=0)
    assert read_trained_on(out) is None


def test_layers_that_are_still_zero_are_no_damage_but_zeroed_ones_are(out):
    train_here(out, "--preset", "tiny", "--resolution", "8x4", "--steps", 2, "--batch-size", 1, "--held-out-samples", 0)
    state = load_file(next(out.glob("checkpoints/*/*.safetensors")))
    plausibility.check_state(state, Position(2))
    for name in ("model.{}", "ema.{}", "optimizer.{}.exp_avg_sq"):
        name = name.format("decoder.head.weight")
        with pytest.raises(Damaged, match=name):
            plausibility.check_state(state | {name: torch.zeros_like(state[name])}, Position(2))


@pytest.mark.parametrize("flags", [("--keep", 1, "--save-every", 1), ("--stop-at", 7), ("--steps", 3, "--steps", 4)])
def test_a_divergence_replaces_nothing_and_the_errors_advice_works(finished, unbroken, flags):
    longer = () if "--steps" in flags else ("--steps", 3, "--steps", 9)
    with pytest.raises(ValueError, match="lower --learning-rate than 10000, which goes on from step 6"):
        train_here(finished, "--resume", "--learning-rate", 1e4, "--max-skipped-steps", 2, *longer, *flags)
    assert checkpoints(finished)[-1] == "step-000000006"
    torch.testing.assert_close(weights(finished), weights(unbroken), rtol=0, atol=0)
    train_here(finished, "--resume", "--learning-rate", 1e-4, "--stop-at", 7)
    assert [row["skipped"] for row in rows(finished)] == [False] * 7


def test_a_diverged_checkpoint_never_evicts_the_one_before_and_is_set_aside(finished, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(learner.Learner, "passes_trial", lambda *_: True)
        train_here(
            finished, "--resume", "--steps", 3, "--steps", 5, "--learning-rate", 1e4, "--keep", 1, "--stop-at", 7
        )
    with pytest.raises(ValueError, match="goes on from step 6"):
        train_here(finished, "--resume")
    assert checkpoints(finished) == ["diverged-step-000000007", "step-000000006"]
    train_here(finished, "--resume", "--learning-rate", 1e-4)
    assert not any(row["skipped"] for row in rows(finished))


@pytest.mark.parametrize(("poisoned", "stop_at", "saved"), [({4}, 4, [1, 2, 3, 5]), ({6}, 6, [1, 2, 3, 4, 5, 6])])
def test_a_save_waits_for_a_sound_step_but_a_last_skipped_one_loses_nothing(
    out, recipe, monkeypatch, poisoned, stop_at, saved
):
    noise, trial = draws.noise, learner.Learner.passes_trial
    monkeypatch.setattr(draws, "noise", lambda *key: noise(*key) * (math.nan if key[1] in poisoned else 1))
    monkeypatch.setattr(learner.Learner, "passes_trial", lambda self, step: trial(self, step + 10))
    train_here(out, *recipe, "--save-every", 1, "--keep", 9, "--stop-at", stop_at)
    assert checkpoints(out) == [f"step-{step:09d}" for step in saved]
    assert {row["step"] for row in rows(out) if row["skipped"] and row["loss"] is None} == poisoned
    assert all(tensor.isfinite().all() for tensor in weights(out).values())
