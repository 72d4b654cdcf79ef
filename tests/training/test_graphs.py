"""The trainer's CUDA graphs. Without a GPU, a recording of a pass's ops stands in for each graph."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mmvto_fast import UDiTConfig, graphs
from mmvto_fast.bench.check import relative_error
from mmvto_fast.model.precision import autocast
from mmvto_fast.training import graphed, learner
from mmvto_fast.training.graphed import GraphedPasses
from mmvto_fast.training.optimizer import make_optimizer
from mmvto_fast.training.step import MicroBatch, accumulate_gradients, micro_batch_loss, update_if
from tests.model.common import mixed_batch, random_model
from tests.support.devices import DEVICE, HAS_GPU
from tests.support.recording import Recording, RecordsOps
from tests.training.launching import Launch, assert_same_run, assert_same_to_rounding, rows


def record_ops(replace=setattr):
    replace(graphs, "Recorder", RecordsOps)
    replace(learner, "replays_graphs", lambda *_: True)


@pytest.fixture(autouse=True)
def _recorded(monkeypatch):
    if not HAS_GPU:
        record_ops(monkeypatch.setattr)


def micro_batch(counts, seed=0, device=DEVICE):
    images, _, conditions = mixed_batch(counts, device)
    torch.manual_seed(seed)
    conditions = conditions._replace(present=conditions.present.roll(seed, 1), garments=conditions.garments.roll(seed))
    return MicroBatch(images.roll(seed), conditions, torch.rand(len(counts)).to(device), torch.randn_like(images))


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def assert_steps_as_plain_launches_do(passes, model, steps, precision="fp32", limit=None):
    limit = limit or (1e-5 if precision == "fp32" else 2e-2)
    optimizer, twin = make_optimizer(model.parameters(), "adam", 1e-3), random_model(config=model.config)
    twin.configure(recompute=model.execution.recompute, quantize=model.execution.quantize)
    for number, outfits in enumerate(steps):
        twin.load_state_dict(model.state_dict())
        batches = [micro_batch(counts, 2 * number + index) for index, counts in enumerate(outfits)]
        share = 1 / len(batches)
        got = passes.accumulate([(share, lambda batch=batch: batch) for batch in batches], 0.5)
        losses = [(share, functools.partial(micro_batch_loss, twin, "v", batch)) for batch in batches]
        want = accumulate_gradients(twin, losses, precision, 0.5)
        assert relative_error(torch.stack(got), torch.stack(want)) < limit
        assert relative_error(flat_gradient(model), flat_gradient(twin)) < limit
        optimizer.param_groups[0]["lr"] = 1e-3 * (number + 1)
        update_if(optimizer, got[1].isfinite())


@pytest.mark.parametrize(
    ("backend", "recompute"), [("auto", "cheap"), ("auto", "block"), ("auto", "max"), ("reference", "none")]
)
def test_one_sample_replays_on_other_pictures_kinds_and_weights(backend, recompute):
    model = random_model(backend, recompute)
    passes = GraphedPasses(model, "v", "fp32", pytest.fail)
    assert_steps_as_plain_launches_do(passes, model, [[(2,), (0,)], [(2,), (2,), (0,)], [(2,)]])
    assert passes.graph_count == (1 if backend == "reference" else 2)


@pytest.mark.parametrize("quantize", ["saved", "all"])
def test_8_bits_are_rounded_anew_in_each_replay(quantize):
    model = random_model()
    model.configure(quantize=quantize)
    passes = GraphedPasses(model, "v", "fp32", pytest.fail)
    assert_steps_as_plain_launches_do(
        passes, model, [[(2,)], [(2,)], [(2,)]], limit=1e-3
    )  # a code may round either way
    assert passes.graph_count == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_mixed_outfits_share_a_graph_with_those_of_about_as_many_garments(precision):
    model = random_model(config=UDiTConfig((8, 16), (1, 1), 1, 64, 1, 16))
    passes = GraphedPasses(model, "v", precision, pytest.fail)
    outfits = [(1, 1, 1, 1, 1, 1, 1, 1), (3, 0, 0, 2, 1, 0, 1, 0), (0, 0, 0, 0, 0, 3, 3, 2)]
    assert_steps_as_plain_launches_do(passes, model, [[counts] for counts in outfits], precision)
    assert passes.graph_count == 1


def reads_a_value(x):
    return x * (x.item() > 0)


def waits_for_the_device(x):
    """Behind PyTorch's back, so that CUDA itself gives up the capture."""
    torch.cuda.Event().synchronize() if not torch.cuda.is_current_stream_capturing() else torch.cuda.synchronize()
    return x


@pytest.mark.parametrize("fault", [reads_a_value, pytest.param(waits_for_the_device, marks=pytest.mark.gpu)])
def test_a_capture_that_fails_is_named_and_training_goes_on(monkeypatch, fault):
    monkeypatch.setattr(graphed, "micro_batch_loss", lambda *given: fault(micro_batch_loss(*given)))
    model, said = random_model(), []
    passes = GraphedPasses(model, "v", "fp32", said.append)
    assert_steps_as_plain_launches_do(passes, model, [[(1,)]] * 3)
    assert len(said) == 1
    assert "without CUDA graphs" in said[0]
    assert "a capture failed" in said[0]
    assert passes.graph_count == 0


def test_a_replay_that_differs_is_not_used(monkeypatch):
    capture = graphs.Recorder.capture

    def losing_a_gradient(self, function):
        replay = capture(self, function)
        return lambda: (replay(), model.decoder.head.weight.grad.zero_())[0]

    monkeypatch.setattr(graphs.Recorder, "capture", losing_a_gradient)
    model, said = random_model(), []
    assert_steps_as_plain_launches_do(GraphedPasses(model, "v", "fp32", said.append), model, [[(1,)]] * 3)
    assert [text.rpartition(": ")[2] for text in said] == ["a graph's gradients differ from those of plain launches"]


@pytest.mark.gpu
def test_a_step_makes_the_host_wait_for_nothing():
    model, batch = random_model(), micro_batch((2, 1))
    passes, optimizer = GraphedPasses(model, "v", "bf16", pytest.fail), make_optimizer(model.parameters(), "adam", 1e-3)
    for mode in ("default", "default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            update_if(optimizer, passes.accumulate([(1.0, lambda: batch)], 1.0)[1].isfinite())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert passes.graph_count == 1


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_packed_pass_touches_nothing_on_the_host(backend):
    """The meta device stands in for the GPU."""
    model, batch = random_model(backend, device="cpu").to("meta"), micro_batch((3, 0, 1), device="meta")
    packed = batch.conditions.packed(2)
    with Recording() as recording:
        conditions = packed._replace(slots=packed.slots.to("meta"))
        recording.calls.clear()
        with autocast("fp32", torch.device("cpu")):
            micro_batch_loss(model, "v", batch._replace(conditions=conditions)).backward()
    assert len(recording.calls) > 100
    assert not [call[0] for call in recording.calls if any(getattr(x, "is_cpu", False) for x in tree_leaves(call[1:]))]


@pytest.mark.xdist_group("training")
def test_two_ranks_that_replay_reach_the_weights_of_one_that_does_not(out, recipe, unbroken, start):
    assert "warning" not in Launch(out, *recipe, ranks=2, prepare=record_ops).finish()
    assert_same_to_rounding(out, unbroken, start)


@pytest.mark.gpu
def test_on_a_gpu_a_deterministic_run_is_the_same_with_a_resume_and_a_profile(tmp_path, out):
    flags = "--preset", "tiny", "--resolution", "64x32", "--steps", 8, "--batch-size", 2, "--deterministic"
    flags += "--micro-batch", 1, "--workers", 1
    whole, part = (
        Launch(folder, *flags, *more, on_gpu=True)
        for folder, more in ((tmp_path / "whole", ()), (out, ("--stop-at", 5, "--profile")))
    )
    assert "warning" not in whole.finish() + part.finish()
    Launch(out, "--resume", on_gpu=True).finish()
    assert_same_run(out, tmp_path / "whole")
    assert all(row["tflops_per_second"] > 0 for row in rows(out))
