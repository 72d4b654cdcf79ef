"""Whatever ends a run, its finished steps are saved; and what only watches a run does not end it."""

import errno
import fcntl
import multiprocessing
import os

import pytest

from mmvto_fast.data import DataError, Procedural
from mmvto_fast.training import held_out, learner, loop, sheets
from mmvto_fast.training import step as step_module
from tests.support.devices import first_always
from tests.training.launching import Launch, assert_same_run, assert_same_to_rounding, checkpoints, rows, train_here

pytestmark = [pytest.mark.xdist_group("training"), pytest.mark.usefixtures("on_cpu")]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


class _FromStepThree:
    """Replaces a function from then on, on one rank."""

    def __init__(self, owner, name, error, rank="0"):
        self.owner, self.name, self.error, self.rank = owner, name, error, rank

    def __call__(self, replace=setattr):
        gradients = learner.Learner.gradients

        def failing(instance, step, *rest):
            if step == 3 and os.environ.get("RANK", "0") == self.rank:
                replace(self.owner or step_module, self.name, raising(self.error))
            return gradients(instance, step, *rest)

        replace(learner.Learner, "gradients", failing)


VANISHED = Procedural, "__getitem__", DataError("a.jpg", "No such file")
BROKEN = None, "diffusion_loss", OSError("the card fell off the bus")


@pytest.mark.parametrize("failure", [VANISHED, (None, "diffusion_loss", ZeroDivisionError())], ids=["data", "bug"])
def test_the_finished_steps_are_saved_and_exported(out, recipe, unbroken, monkeypatch, failure):
    with monkeypatch.context() as patch:
        _FromStepThree(*failure)(patch.setattr)
        with pytest.raises((ValueError, ZeroDivisionError)):
            train_here(out, *recipe)
    assert checkpoints(out) == ["step-000000002"]
    assert (out / "model.safetensors").exists()
    train_here(out, "--resume")
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("mode", first_always(["fsdp", "ddp"]))
@pytest.mark.parametrize(("failure", "cause"), [(VANISHED, "a.jpg"), (BROKEN, "fell off")], ids=["data", "exception"])
def test_so_they_are_when_one_rank_of_two_fails(out, recipe, unbroken, start, mode, failure, cause):
    output = Launch(out, *recipe, "--parallel", mode, ranks=2, prepare=_FromStepThree(*failure, rank="1")).finish(1)
    assert output.count(cause) == 2
    assert checkpoints(out) == ["step-000000002"]
    train_here(out, "--resume")
    assert_same_to_rounding(out, unbroken, start)


def test_rank_zero_saves_when_it_outlives_another_replica(out, recipe):
    launch = Launch(out, *recipe, "--steps", 1000, "--steps", 1, ranks=2)
    launch.wait_for_step(2)
    launch.processes[1].kill()
    launch.wait_until(lambda: False)
    assert checkpoints(out) == [f"step-{len(rows(out)):09d}"], launch.output
    assert (out / "model.safetensors").exists()


def test_a_worker_killed_during_an_update_does_not_tear_it(out, recipe):
    output = Launch(out, *recipe, "--workers", 1, "--steps", 50, "--steps", 1, prepare=_kill_the_worker).finish(1)
    assert "error: the data loader failed" in output
    assert checkpoints(out) == [f"step-{len(rows(out)):09d}"]


def _kill_the_worker():
    update = learner.Learner.update

    def killing(self, *arguments):
        for worker in multiprocessing.active_children():
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        update(self, *arguments)

    learner.Learner.update = killing


@pytest.mark.parametrize("fault", ["listing", "samples", "pass"])
def test_a_held_out_loss_or_a_sheet_that_fails_is_a_warning(out, recipe, monkeypatch, capsys, fault):
    def broken_when_held_out(function, split_of):
        error = raising(DataError("test_pairs.txt", "unreadable"))
        return lambda *given: (function if split_of(given) == "train" else error)(*given)

    if fault == "listing":
        monkeypatch.setattr(loop, "open_dataset", broken_when_held_out(loop.open_dataset, lambda given: given[2]))
    elif fault == "samples":
        read = broken_when_held_out(Procedural.__getitem__, lambda given: given[0].split)
        monkeypatch.setattr(Procedural, "__getitem__", read)
    else:
        monkeypatch.setattr(held_out, "diffusion_loss", raising(RuntimeError("unreadable")))
    monkeypatch.setattr(sheets, "TryOnPipeline", raising(RuntimeError("no pipeline")))
    train_here(out, *recipe, "--sheet-samples", 1, "--resolution", "8x4", "--steps", 1)
    output = capsys.readouterr().out
    assert "unreadable" in output
    assert "no sample sheet at step 1: no pipeline" in output
    assert rows(out)[-1].get("held_out_loss") is None
    assert (out / "model.safetensors").exists()


def test_training_starts_on_a_file_system_without_locks(out, recipe, monkeypatch):
    monkeypatch.setattr(fcntl, "lockf", raising(OSError(errno.ENOSYS, "Function not implemented")))
    train_here(out, *recipe, "--stop-at", 1)
    assert checkpoints(out) == ["step-000000001"]
