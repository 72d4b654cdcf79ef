"""Kills, signals and full disks."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import time

import pytest
import torch

from mmvto_fast.training import checkpoints as checkpoint_store
from mmvto_fast.training import run
from tests.training.launching import Launch, assert_same_run, checkpoints, contents, rows

pytestmark = pytest.mark.xdist_group("training")

ENDLESS = "--steps", 100_000, "--steps", 3


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory, recipe):
    out = tmp_path_factory.mktemp("stopped") / "run"
    assert "2 of 6 steps are done" in Launch(out, *recipe, "--stop-at", 2).finish()
    return out


@pytest.fixture
def stopped(_stopped, out):
    """A run that has saved step 2 of 6."""
    return shutil.copytree(_stopped, out)


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.large)])
def test_kills_at_random_moments_change_nothing(tmp_path, out, recipe, kills):
    """Saving every other step, the run spends about half of its time in saves; every third kill waits for one."""
    flags = *recipe, "--steps", 2 * kills, "--steps", 2 * kills, "--save-every", 2, "--keep", 1, "--resume"
    Launch(tmp_path / "unbroken", *flags).finish()
    two_steps = 2 * min(row["seconds"] for row in rows(tmp_path / "unbroken"))
    moments = random.Random(0)
    for kill in range(kills):
        launch = Launch(out, *flags)
        launch.wait_for_step(3 * kill + 1)
        if kill % 3 == 1:
            launch.wait_until(lambda: any(out.glob("checkpoints/.*")))
        else:
            time.sleep(moments.uniform(0, two_steps))
        launch.kill()
        assert launch.processes[0].exitcode == -signal.SIGKILL, launch.output
    Launch(out, *flags).finish()
    assert_same_run(out, tmp_path / "unbroken")
    assert checkpoints(out) == [f"step-{step:09d}" for step in (4 * kills - 2, 4 * kills)]
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "unbroken"))


def test_a_kill_between_the_last_checkpoint_and_its_export_is_made_good(stopped, unbroken):
    Launch(stopped, "--resume", prepare=_die_before_the_last_export).finish(-signal.SIGKILL)
    Launch(stopped, "--resume").finish()
    assert_same_run(stopped, unbroken)


def _die_before_the_last_export():
    export = run.Run.export
    run.Run.export = lambda self, *rest: (
        signal.raise_signal(signal.SIGKILL) if self.position.step == 6 else export(self, *rest)
    )


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_the_run_and_its_workers_saves_first(out, recipe, number):
    launch = Launch(out, *recipe, *ENDLESS, "--workers", 1)
    launch.wait_for_step(1)
    os.killpg(launch.processes[0].pid, number)
    assert f"stopped by {number.name}" in launch.finish(128 + number)
    assert checkpoints(out) == [f"step-{len(rows(out)):09d}"]


def test_max_time_saves_and_workers_change_nothing(out, recipe, unbroken):
    assert "stopped by --max-time" in Launch(out, *recipe, "--max-time", "0s").finish()
    assert checkpoints(out) == ["step-000000001"]
    Launch(out, "--resume", "--workers", 2, "--save-minutes", 1e-9, "--keep", 3).finish()
    assert_same_run(out, unbroken)
    assert checkpoints(out) == ["step-000000004", "step-000000005", "step-000000006"]


def test_a_failed_write_leaves_the_last_checkpoint_whole(stopped, unbroken):
    output = Launch(stopped, "--resume", "--keep", 1, prepare=_limit_files_to_twice_the_weights).finish(1)
    assert "error: cannot save" in output
    assert "File too large" in output
    assert checkpoints(stopped) == ["step-000000002"]
    Launch(stopped, "--resume").finish()
    assert_same_run(stopped, unbroken)


def _limit_files_to_twice_the_weights():
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))


def test_resuming_unpickles_nothing_and_drops_a_torn_row(stopped, unbroken):
    with (stopped / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    Launch(stopped, "--resume", prepare=_forbid_unpickling).finish()
    assert_same_run(stopped, unbroken)
    assert {path.suffix for path in stopped.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def _forbid_unpickling():
    pickle.load = pickle.loads = pickle.Unpickler = torch.load = None


def test_a_checkpoint_in_many_files_loads(out, recipe, unbroken):
    Launch(out, *recipe, "--stop-at", 2, prepare=_use_small_files).finish()
    assert len(list(out.glob("checkpoints/*/*.safetensors"))) > 3
    Launch(out, "--resume").finish()
    assert_same_run(out, unbroken)


def _use_small_files():
    checkpoint_store.FILE_BYTES = 100_000


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--steps", 1), "already holds a run"),
        (("--resume", "--seed", 1), "cannot change seed from 0 to 1"),
        (("--resume", "--steps", 1, "--steps", 3), "2 steps at 8x4"),
    ],
)
def test_a_run_is_never_overwritten(stopped, flags, cause):
    before = contents(stopped)
    assert cause in Launch(stopped, *flags).finish(1)
    assert contents(stopped) == before


def test_weights_without_a_checkpoint_are_never_overwritten(stopped, start, recipe):
    shutil.rmtree(stopped / "checkpoints")
    for folder, cause in ((stopped, "has weights but no checkpoint"), (start, "not written by train")):
        before = contents(folder)
        assert cause in Launch(folder, *recipe, "--resume").finish(1)
        assert contents(folder) == before


def test_a_folder_of_other_files_is_left_alone(out, recipe):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "is not empty" in Launch(out, *recipe, "--resume").finish(1)
    assert os.listdir(out) == ["notes.txt"]


def test_two_runs_never_share_a_folder(out, recipe):
    first = Launch(out, *recipe, *ENDLESS)
    try:
        first.wait_for_step(1)
        assert "another job is using" in Launch(out, "--resume").finish(1)
    finally:
        first.kill()


def test_a_run_can_be_lengthened_and_its_learning_rate_lowered(stopped):
    output = Launch(stopped, "--resume", "--resolution", "8x4", "--steps", 4, "--learning-rate", 1e-4).finish()
    assert "changing learning_rate from 0.001 to 0.0001" in output
    assert [row["learning_rate"] for row in rows(stopped)] == [5e-4, 1e-3, 1e-4, 1e-4]
    assert json.loads((stopped / "config.json").read_text())["recipe"]["learning_rate"] == 1e-4
