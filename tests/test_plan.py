"""Counting on fake tensors, and the plans built on it."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import mmvto_fast as mf
from mmvto_fast.bench.counting import count_pass
from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.cli import app
from mmvto_fast.cli.options import parse_memory
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.nn.execution import RECOMPUTE_LEVELS
from mmvto_fast.ops.dispatch import overriding
from mmvto_fast.training.optimizer import make_optimizer, optimizer_tensors
from mmvto_fast.training.plan import GIB, Setup, fit, plan_step

pytestmark = pytest.mark.xdist_group("plan")  # counts are cached
PAPER = Setup(PRESETS["paper"], (1024, 512), batch_size=2, ema="off")
REFERENCE = replace(PAPER, backend="reference", recompute="none")


@pytest.mark.parametrize(
    ("level", "peak_gib", "extra_flops"), [("cheap", 7.5, 0.03), ("block", 4.5, 0.25), ("max", 2.5, 0.6)]
)
def test_each_level_of_the_paper_model_keeps_to_its_budget(level, peak_gib, extra_flops):
    count = replace(PAPER, recompute=level).count(1)
    assert count.peak <= peak_gib * GIB
    assert count.saved <= 6.6 * GIB
    assert 1 < count.flops / REFERENCE.count(1).flops <= 1 + extra_flops


def test_saving_in_8_bits_keeps_a_ninth_of_what_eager_does():
    count = replace(PAPER, quantize="saved").count(1)
    assert count.saved <= min(3.5 * GIB, REFERENCE.count(1).saved / 9)
    assert count.peak <= 4.2 * GIB


def test_what_changes_the_result_is_chosen_only_if_nothing_exact_fits():
    def picked(gib, *fixed):
        setup = fit(replace(PAPER, cuda_graphs=False), gib * GIB, fixed)
        return setup.recompute, setup.quantize, setup.optimizer

    assert picked(20, "recompute") == ("cheap", "none", "adam8bit")
    assert picked(21, "recompute", "optimizer") == ("cheap", "saved", "adam")
    assert picked(21) == ("block", "none", "adam")
    assert picked(16, "recompute") == ("cheap", "saved", "adam8bit")
    assert picked(12, "recompute") == ("cheap", "saved", "adam8bit-bf16")


def test_the_paper_model_fits_small_cards():
    assert plan_step(replace(PAPER, recompute="block")).peak <= 20 * GIB
    assert plan_step(replace(PAPER, recompute="max", optimizer="adam8bit")).needed <= 13 * GIB


def test_flops_agree_with_the_reference_and_fall_with_absent_garments():
    three = replace(PAPER, recompute="none").count(1)
    assert three.flops == pytest.approx(REFERENCE.count(1).flops, rel=1e-3)
    assert three.flops == pytest.approx(36.8e12, rel=0.01)
    assert replace(PAPER, recompute="none", garments=2).count(1).flops == pytest.approx(31.2e12, rel=0.01)


def test_fusion_keeps_the_traffic_under_a_third_of_eagers():
    assert PAPER.count(1).traffic.total() < REFERENCE.count(1).traffic.total() / 3


@pytest.mark.parametrize(
    ("backend", "level"),
    [
        *(
            pytest.param("auto", level, marks=[pytest.mark.large] * (level in ("none", "block")))
            for level in RECOMPUTE_LEVELS
        ),
        ("reference", "none"),
    ],
)
def test_the_count_is_within_a_tenth_of_a_real_pass(backend, level):
    config, resolution, garments = PRESETS["small"], (256, 256), (2,)
    model, batch = mf.UDiT(config, backend, level), random_batch(garments, resolution)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    measured = measure_pass(lambda: mf.diffusion_loss(model, *batch), torch.device("cpu"))
    counted = count_pass(config, resolution, garments, backend, level, "fp32", "cpu")
    assert counted.saved == pytest.approx(measured.saved, rel=0.01)
    assert counted.peak == pytest.approx(measured.peak, rel=0.1)


@pytest.mark.parametrize("kind", ["adam", "adam8bit"])
def test_optimizer_state_is_what_the_library_allocates(kind):
    if kind == "adam8bit":
        pytest.importorskip("torchao")
    parameters = dict(mf.UDiT(PRESETS["tiny"]).named_parameters())
    with torch.compiler.set_stance("force_eager"):
        state = optimizer_tensors(make_optimizer(parameters.values(), kind, 1e-4), parameters)
    planned = plan_step(Setup(PRESETS["tiny"], (32, 16), optimizer=kind)).memory["optimizer"]
    assert planned == sum(tensor.nbytes for name, tensor in state.items() if not name.endswith("step"))


@pytest.mark.parametrize(
    ("gib", "ranks", "expected"),
    [
        (80, 1, ("none", "adam", "device", "ddp")),
        (26, 1, ("cheap", "adam", "host", "ddp")),
        (24, 1, ("block", "adam", "host", "ddp")),  # the graphs' pool does not fit beside `cheap`
        (24, 8, ("none", "adam", "device", "fsdp")),
        (21, 1, ("block", "adam", "host", "ddp")),
        (13, 1, ("max", "adam8bit", "host", "ddp")),
    ],
)
def test_fit_gives_up_the_least(gib, ranks, expected):
    setup = fit(replace(PAPER, batch_size=64, ranks=ranks, ema="device"), gib * GIB)
    assert (setup.recompute, setup.optimizer, setup.ema, setup.parallel) == expected


@given(gib=st.integers(13, 200), batch_size=st.integers(1, 64), level=st.sampled_from([None, "max"]))
def test_what_fit_picks_fits_and_keeps_what_is_fixed(gib, batch_size, level):
    setup = fit(
        replace(PAPER, batch_size=batch_size, recompute=level or "cheap"), gib * GIB, ["recompute"] if level else []
    )
    one = plan_step(replace(setup, micro_batch=1))
    assert one.peak + (setup.micro_batch - 1) * one.memory["activations"] <= gib * GIB
    assert 1 <= setup.micro_batch <= batch_size
    assert setup.ema == "off"
    assert level in (None, setup.recompute)


def test_a_budget_that_nothing_fits_says_what_the_least_is():
    with pytest.raises(ValueError, match=r"no settings fit in 6.0 GiB: the leanest need 8\.\d GiB"):
        fit(replace(PAPER, recompute="max", quantize="saved"), 6 * GIB, ["recompute", "quantize"])


def test_the_command_prints_a_table_or_json():
    command = ["plan", "--memory", "24GB", "--batch-size", "2", "--no-cuda-graphs"]
    assert "--micro-batch 1 --recompute cheap --optimizer adam --ema host" in CliRunner().invoke(app, command).output
    result = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)
    assert result["fused"]["needed"] <= 24 * GIB < result["reference"]["needed"]


def test_a_gpus_count_does_not_depend_on_what_this_processor_would_run():
    def count(device_type):
        return count_pass.__wrapped__(PRESETS["tiny"], (32, 16), (2,), device_type=device_type)

    usual = count("cuda")
    with overriding({"arch": "cpu", "backends": ["reference"]}):
        assert count("cuda") == usual
        assert count("cpu").saved > usual.saved


def test_the_triton_convs_are_counted_with_their_epilogues():
    library, triton = (count_pass(PRESETS["tiny"], (32, 16), (2,), backend) for backend in ("auto", "triton"))
    assert triton.flops == pytest.approx(library.flops, rel=0.01)
    assert triton.traffic["conv_forward"] > 0 == library.traffic["conv_forward"]
    assert triton.traffic.total() < library.traffic.total()


@pytest.mark.parametrize("option", ["--ranks", "--ranks-per-node", "--batch-size", "--micro-batch"])
def test_an_absurd_size_is_refused(option):
    with pytest.raises(ValueError, match="must be a whole number from 1 to 65,536"):
        CliRunner().invoke(app, ["plan", option, "9" * 30], catch_exceptions=False)


def test_memory_sizes():
    assert [parse_memory(text) for text in ("24GB", "24 gib", "0.5G", "512MiB")] == [24 * GIB] * 2 + [GIB // 2] * 2
    with pytest.raises(ValueError, match="memory must be a size such as 24GB"):
        parse_memory("24")


def test_train_takes_its_settings_from_the_memory_given(tmp_path):
    one = plan_step(
        Setup(PRESETS["tiny"], (96, 48), batch_size=4, recompute="block", precision="fp32", device_type="cpu")
    )
    budget = one.needed + 1.5 * one.memory["activations"]  # room for a second sample, and not for a third
    stages = ["--resolution", "16x8", "--steps", "1", "--resolution", "96x48", "--steps", "1"]
    command = ["train", "--out", tmp_path, "--preset", "tiny", "--batch-size", "4", "--precision", "fp32", *stages]
    command += ["--recompute", "block", "--ema", "device", "--memory", f"{budget / 2**20}MiB"]
    assert CliRunner().invoke(app, [*map(str, command)], catch_exceptions=False).exit_code == 0
    recipe = json.loads((tmp_path / "config.json").read_text())["recipe"]
    assert (recipe["recompute"], [stage["micro_batch"] for stage in recipe["stages"]]) == ("block", [4, 2])
