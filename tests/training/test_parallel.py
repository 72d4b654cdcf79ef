import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.utils import _to_kwargs

from mmvto_fast import UDiT, diffusion_loss
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.training import draws, learner, parallel
from tests.training.launching import TIMEOUT, Launch, assert_same_run, assert_same_to_rounding, free_port, rows

pytestmark = pytest.mark.xdist_group("training")

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_recipe_has_a_step_in_which_one_rank_alone_has_no_garment():
    def has_garment(step, positions):
        return bool(draws.dropped(0, step, positions, random_batch([1, 1], (2, 2))[1], 0.5).present.any())

    assert any(has_garment(step, range(2)) != has_garment(step, range(2, 4)) for step in range(1, 7))


def test_accumulation_gives_the_weights_of_one_large_batch(out, recipe, unbroken, start):
    Launch(out, *recipe, "--micro-batch", 3).finish()
    assert_same_to_rounding(out, unbroken, start)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", id="default"),
        pytest.param("--recompute none", id="none", marks=pytest.mark.large),
        pytest.param("--recompute block", id="block", marks=pytest.mark.large),
        pytest.param("--recompute max --micro-batch 2", id="max", marks=pytest.mark.large),
        pytest.param("--compile", id="compiled", marks=pytest.mark.large),
    ],
)
def test_two_ranks_reach_the_weights_of_one_process(out, recipe, unbroken, start, mode, flags):
    output = Launch(out, *recipe, "--parallel", mode, "--sheet-samples", 1, *flags.split(), ranks=2).finish()
    assert "UserWarning" not in output
    assert_same_to_rounding(out, unbroken, start)
    assert (out / "samples/step-6.png").exists()


@pytest.mark.parametrize("shardings", [(2,), pytest.param((4, 2), marks=pytest.mark.large)], ids=str)
def test_a_run_resumes_on_other_numbers_of_ranks_and_in_other_modes(out, recipe, unbroken, start, shardings):
    """Four ranks leave one with an empty shard of the three-channel head."""
    Launch(out, *recipe, "--stop-at", 1).finish()
    for step, ranks in enumerate(shardings, 2):
        Launch(out, "--resume", "--stop-at", step, "--parallel", "fsdp", ranks=ranks).finish()
    Launch(out, "--resume", "--stop-at", 4, "--parallel", "ddp", ranks=2).finish()
    Launch(out, "--resume").finish()
    assert_same_to_rounding(out, unbroken, start)


@pytest.mark.large
def test_fsdp_on_two_nodes_of_two_ranks_accumulates_before_it_leaves_a_node(tmp_path, out, recipe, start):
    flags = *recipe, "--batch-size", 8, "--resolution", "8x4", "--steps", 3
    Launch(tmp_path / "one", *flags).finish()
    Launch(out, *flags, "--parallel", "fsdp", "--stop-at", 1, ranks=4, per_node=2).finish()
    Launch(out, "--resume", ranks=4, per_node=2).finish()
    assert_same_to_rounding(out, tmp_path / "one", start)


@pytest.mark.parametrize(("mode", "ranks"), [("ddp", 3), pytest.param("fsdp", 2, marks=pytest.mark.large)])
def test_ranks_resume_bit_for_bit_after_a_signal_to_one_of_them(tmp_path, out, recipe, mode, ranks):
    """It takes three ranks for the order of an all-reduce's sum to show."""
    flags = *recipe, "--parallel", mode, "--batch-size", ranks, "--held-out-samples", 0
    Launch(tmp_path / "unbroken", *flags, ranks=ranks).finish()
    Launch(out, *flags, ranks=ranks, prepare=_signal_rank_one_in_step_two).finish(128 + signal.SIGUSR1)
    assert len(rows(out)) == 2
    Launch(out, "--resume", ranks=ranks).finish()
    assert_same_run(out, tmp_path / "unbroken")


def _signal_rank_one_in_step_two():
    gradients = learner.Learner.gradients

    def signalled(self, step, *rest):
        if step == 2 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGUSR1)
        return gradients(self, step, *rest)

    learner.Learner.gradients = signalled


def test_every_rank_reports_an_error_that_the_leader_finds(unbroken, recipe):
    assert Launch(unbroken, *recipe, ranks=2).finish(1).count("already holds a run") == 2


def test_a_batch_that_the_ranks_cannot_share_is_refused(out, recipe):
    assert "multiple of the 2 ranks, got 3" in Launch(out, *recipe, "--batch-size", 3, ranks=2).finish(1)
    assert not out.exists()


def test_fsdps_move_of_the_inputs_does_not_reach_the_conditions():
    images, conditions = random_batch([1], (2, 2))
    enclosed = parallel._enclose_conditions(None, (images, torch.rand(1), conditions))
    (moved,), _ = _to_kwargs(enclosed, {}, torch.device("meta"), False)  # what the root's hook calls on a GPU
    z_t, _, disclosed = parallel._disclose_conditions(None, moved)
    assert z_t.is_meta
    assert disclosed is conditions


@pytest.mark.large
def test_compiled_blocks_stop_compiling_as_garment_counts_vary(start):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    def gradients(model, counts):
        torch.manual_seed(0)
        loss = diffusion_loss(model, *random_batch(counts, (8, 4)))
        return torch.autograd.grad(loss, list(model.parameters()))

    eager, compiled = UDiT.from_pretrained(start), UDiT.from_pretrained(start)
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8, optimize_ddp=True):  # to put back what the next line sets
        parallel.compile_blocks(compiled, counting)
        for counts in ([2, 1, 1], [2, 2, 1], [0, 0, 0], [0, 1, 0]):
            torch.testing.assert_close(gradients(compiled, counts), gradients(eager, counts), rtol=1e-4, atol=1e-6)
        settled = len(graphs)
        for counts in ([1, 1, 0], [3, 0, 0], [3, 3, 0], [3, 2, 2], [3, 3, 2], [3, 3, 3], [0, 0, 0], [1, 0, 0]):
            torch.testing.assert_close(gradients(compiled, counts), gradients(eager, counts), rtol=1e-4, atol=1e-6)
    assert 0 < settled == len(graphs)


def test_the_example_loop_runs_under_torchrun(tmp_path):
    script = EXAMPLES / "ddp_loop.py"
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    environment = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(EXAMPLES.parent)}
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, script, tmp_path, "2"
    subprocess.run(command, env=os.environ | environment | {"OMP_NUM_THREADS": "1"}, check=True, timeout=TIMEOUT)
    assert UDiT.from_pretrained(tmp_path).decoder.head.weight.any()  # it starts at 0
    assert len(script.read_text().splitlines()) <= 30


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_a_deterministic_run_resumes_bit_for_bit_on_a_gpu(tmp_path, out, mode):
    flags = "--preset", "small", "--resolution", "128x64", "--steps", 6, "--deterministic", "--parallel", mode
    ranks = {"ranks": min(2, torch.cuda.device_count()), "on_gpu": True}
    Launch(tmp_path / "unbroken", *flags, **ranks).finish()
    Launch(out, *flags, "--stop-at", 3, **ranks).finish()
    Launch(out, "--resume", **ranks).finish()
    assert_same_run(out, tmp_path / "unbroken")


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_8_bits_resume_bit_for_bit_and_follow_the_exact_run(out, recipe, unbroken, mode):
    flags, straight = (*recipe, "--quantize", "all", "--parallel", mode), out.with_name("straight")
    assert "activations saved in 8 bits; matmuls in INT8" in Launch(straight, *flags, ranks=2).finish()
    Launch(out, *flags, "--stop-at", 2, ranks=2).finish()
    Launch(out, "--resume", ranks=2).finish()
    assert_same_run(out, straight)
    losses, exact = ([row["loss"] for row in rows(run) if "loss" in row] for run in (out, unbroken))
    assert losses != pytest.approx(exact, rel=1e-6)
    assert losses == pytest.approx(exact, rel=1e-2)
