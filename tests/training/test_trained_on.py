"""The record of the garment kinds and layout answers that a run has seen."""

import functools
import operator

import pytest

from mmvto_fast import UDiT
from mmvto_fast.model.storage import read_trained_on
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.training import step
from tests.training.launching import train_here

pytestmark = [pytest.mark.xdist_group("training"), pytest.mark.usefixtures("on_cpu")]


def test_a_run_records_what_its_steps_gave_the_model(out, recipe, monkeypatch):
    given, loss = [], step.diffusion_loss

    def watched(model, images, conditions, **rest):
        given.append(TrainedOn.of(conditions))
        return loss(model, images, conditions, **rest)

    monkeypatch.setattr(step, "diffusion_loss", watched)
    train_here(out, *recipe, "--stop-at", 2, "--micro-batch", 2)
    want = functools.reduce(operator.or_, given[:4])  # the trial pass that follows teaches nothing
    assert want.kinds
    assert UDiT.from_pretrained(out).trained_on == want


@pytest.mark.parametrize("before", [None, TrainedOn(frozenset({"full"}), (frozenset({1}),) * 5)])
def test_the_first_weights_record_is_carried_over_and_dropped_conditions_add_nothing(
    tmp_path, out, recipe, start, before
):
    model = UDiT.from_pretrained(start)
    model.trained_on = before
    model.save_pretrained(tmp_path / "first")
    train_here(out, *recipe, "--checkpoint", tmp_path / "first", "--stop-at", 1, "--condition-dropout", 1)
    assert read_trained_on(out) == (before and TrainedOn(before.kinds, (frozenset({0, 1}),) * 5))
