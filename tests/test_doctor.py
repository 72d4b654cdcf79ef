"""`mmvto-fast doctor`: real trials in real subprocesses, and the rules that a card's timings would give."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

from mmvto_fast.bench import tuning
from mmvto_fast.bench.cases import ConcatCase, GarmentCase, model_cases
from mmvto_fast.bench.doctor import Candidate, Result, _result, checked_cases, examine
from mmvto_fast.bench.isolation import ChildFailedError, call_isolated
from mmvto_fast.cli.doctor import doctor
from mmvto_fast.kernels.attention.tiles import tiles_for
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops import BACKENDS, auto_table
from tests.ops.attention_cases import CUDA, running_on
from tests.support.devices import DEVICE

CPU = torch.device("cpu")
JOINED = ConcatCase((1, 16, 2, 8), torch.float32, joined=True)


@pytest.fixture
def run():
    app = typer.Typer()
    app.command()(doctor)
    return lambda *arguments: CliRunner().invoke(app, ["--preset", "tiny", *arguments], env={"COLUMNS": "160"})


def test_every_backend_is_checked_or_says_why_not(run):
    outcome = run("--json")
    assert outcome.exit_code == 0, outcome.output
    found = json.loads(outcome.stdout)
    assert found["environment"]["torch"] == torch.__version__
    ran = [row for row in found["results"] if row["status"] == "ok"]
    assert all(row["error"] <= row["limit"] and row["seconds"] is None for row in ran)
    assert all((row["error"] == 0) == (row["family"] == "quantize") for row in ran if "INT8" not in row["call"])
    assert all(row["status"] == "refused" and row["detail"] for row in found["results"] if row not in ran)
    assert len({(row["family"], row["dtype"]) for row in ran if row["backend"] != "reference"}) == 5 * 3
    assert {row["backend"] for row in found["results"] if row["family"] == "conv"} == {*BACKENDS["conv"]} - {
        "reference"
    }
    forms = {case.form or case.op for case in checked_cases(UDiTConfig.preset("tiny"))}
    assert forms >= {"3x3", "1x1", "down", "up", "linear", "gated residual and adaLN", "GELU", "q/k norm"}
    assert "reference" not in found["auto"].values()


def test_tuning_writes_a_table_that_puts_the_fastest_first(run, tmp_path):
    table = tmp_path / "new folder" / "table.json"
    outcome = run("--tune", "--no-tiles", "--resolution", "32x16", "--dtype", "float16", "--out", str(table))
    assert outcome.exit_code == 0, outcome.output
    assert f"export MMVTO_FAST_AUTO_TABLE='{table}'" in outcome.stderr
    assert "attention joined 1×32×3×32 float16" in outcome.stdout
    rules = [rule for rule in auto_table.read_rules(table) if "backends" in rule]
    assert {(rule["family"], rule.get("form")) for rule in rules} == {
        *(("norm", None), ("tokens", None), ("quantize", None)),
        *(("conv", form) for form in ("3x3", "1x1", "down", "up", "linear")),
        *(("attention", form) for form in ("garments", "joined", "concat")),
    }
    assert all(rule["dtype"] == "float16" and len(rule["backends"]) >= 2 - (rule["family"] == "conv") for rule in rules)
    assert doctor.__globals__["_is_tuned_table"](table)  # so the next tuning may replace it


@pytest.mark.parametrize("content", ['{"precious": 1}', "[]", '[{"family": "norm", "backends": ["cpu"]}]'])
def test_tuning_replaces_no_file_but_its_own(run, tmp_path, content):
    (mine := tmp_path / "mine.json").write_text(content)
    assert "give a new file" in str(run("--tune", "--out", str(mine)).exception)
    assert mine.read_text() == content


def test_a_size_that_cannot_fit_is_refused_before_tuning(run, tmp_path):
    outcome = run("--tune", "--preset", "paper", "--resolution", "8192x8192", "--out", str(tmp_path / "table.json"))
    assert "GiB to be checked and timed" in str(outcome.exception)


def test_a_resolution_that_the_model_cannot_take_is_named(run):
    assert "multiples of 4" in str(run("--resolution", "30x16").exception)


def test_a_wrong_backend_fails_the_command(run, monkeypatch):
    wrong = Result(Candidate("attention", "sdpa"), JOINED, "wrong", "grad of k is over its limit", float("nan"), 1e-5)
    monkeypatch.setitem(doctor.__globals__, "examine", lambda *_, **__: [wrong])
    outcome = run("--json")
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout, parse_constant=pytest.fail)["results"][0]["error"] is None
    assert "grad of k is over its limit" in run().stdout


def test_a_wrong_result_is_caught_and_never_timed(monkeypatch):
    right = ConcatCase.fused
    monkeypatch.setattr(ConcatCase, "fused", lambda *arguments, **inputs: right(*arguments, **inputs) * 1.001)
    result = _result(Candidate("attention", "sdpa"), JOINED, CPU, timed=True)
    assert (result.status, result.seconds) == ("wrong", None)


@pytest.mark.parametrize("backend", [CUDA])
def test_both_backward_passes_of_the_cuda_attention_are_checked(backend, monkeypatch):
    call, candidate = GarmentCase((1, 16, 1, 64), torch.float16, packed=True), Candidate("attention", backend)
    right = GarmentCase.fused

    def wrong_when_deterministic(*arguments, **inputs):
        return right(*arguments, **inputs) * (1.1 if torch.are_deterministic_algorithms_enabled() else 1)

    with running_on(backend, call.like(DEVICE)):
        assert _result(candidate, call, DEVICE, timed=False).status == "ok"
        monkeypatch.setattr(GarmentCase, "fused", wrong_when_deterministic)
        result = _result(candidate, call, DEVICE, timed=False)
    assert (result.status, result.detail.split()[:2]) == ("wrong", ["the", "deterministic"])
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_trial_that_dies_is_one_failed_result():
    [result] = examine(Candidate("attention", "auto", "", {"backends": 3}), [JOINED], CPU, timed=False)
    assert (result.status, result.detail) == ("failed", "TypeError: 'int' object is not iterable")


@pytest.mark.parametrize(
    ("function", "argument", "timeout", "message"),
    [
        (os._exit, 3, 60, "exited with status 3"),
        (signal.raise_signal, signal.SIGKILL, 60, "was killed by SIGKILL"),
        (time.sleep, 60, 0.5, "no result within 0.5 s"),
    ],
    ids=["exit", "signal", "hang"],
)
def test_a_child_that_dies_or_hangs_is_reported(function, argument, timeout, message):
    with pytest.raises(ChildFailedError, match=message):
        call_isolated(function, argument, timeout=timeout)
    assert call_isolated(os.getpid, timeout=60) != os.getpid()


def tuned_rules(monkeypatch, seconds):
    """Tune an imaginary H100. `seconds(candidate, case)` gives a time, or the status of a trial that has none."""

    def trial(candidate, cases):
        outcomes = {call: seconds(candidate, call) for call in cases if call.family.name == candidate.family}
        return [
            Result(candidate, call, outcome)
            if isinstance(outcome, str)
            else Result(candidate, call, "ok", seconds=outcome)
            for call, outcome in outcomes.items()
        ]

    monkeypatch.setattr(tuning, "architecture_name", lambda device: "sm_90")
    paper = UDiTConfig.preset("paper")
    cases = [call for size in ((512, 256), (1024, 512)) for call in model_cases(paper, size, torch.bfloat16)]
    return tuning.tune(cases, torch.device("cuda"), trial, with_tiles=True)


def setting_of(rules, name, **conditions):
    [rule] = [rule for rule in rules if name in rule and conditions.items() <= rule.items()]
    assert (rule["arch"], rule["dtype"]) == ("sm_90", "bfloat16")
    return rule[name]


def test_backends_are_ranked_for_each_form_and_size(monkeypatch):
    def seconds(candidate, call):
        if candidate.label == "triton" and call.form == "concat":
            return 0.5
        if candidate.label == "sdpa (cudnn)":
            return 1.0 if call.shape[1] == 2048 else 2.5
        times = {"sdpa (flash)": 2.0, "sdpa (efficient)": 4.0, "triton": 3.0, "reference": 9.0}
        return times.get(candidate.label, "refused")

    rules = tuned_rules(monkeypatch, seconds)
    assert setting_of(rules, "sdpa_kernels", size="large") == ["cudnn", "flash", "efficient"]
    assert setting_of(rules, "sdpa_kernels", size="small") == ["flash", "cudnn", "efficient"]
    assert setting_of(rules, "backends", form="joined", size="large") == ["sdpa", "triton", "reference"]
    assert setting_of(rules, "backends", form="concat", size="large") == ["triton", "sdpa", "reference"]
    assert setting_of(rules, "backends", family="norm", size="small") == ["triton", "reference"]


def test_convs_are_ranked_for_each_form_and_size(monkeypatch):
    rules = tuned_rules(
        monkeypatch, lambda candidate, call: 1.0 if candidate.label != "library" or call.form == "up" else "refused"
    )
    for size in ("small", "large"):
        assert "library" in setting_of(rules, "backends", form="up", size=size)
        assert "library" not in setting_of(rules, "backends", form="3x3 wide", size=size)


def test_a_setting_that_was_wrong_once_is_never_chosen(monkeypatch):
    def seconds(candidate, call):
        if candidate.label in ("sdpa (cudnn)", "cuda"):
            return "wrong" if call.shape[1] in (512, 768) else 0.1
        return 1.0

    rules = tuned_rules(monkeypatch, seconds)
    assert "cudnn" not in setting_of(rules, "sdpa_kernels", size="large")
    assert "cuda" not in setting_of(rules, "backends", family="norm", size="large")


@pytest.mark.parametrize(("outcome", "first"), [(0.5, "cuda"), (2.0, "triton"), ("wrong", "triton")])
def test_auto_gets_the_cuda_attention_only_where_it_is_right_and_fastest(monkeypatch, outcome, first):
    committed = auto_table.read_rules(Path(auto_table.__file__).with_suffix(".json"))
    assert not any("cuda" in rule.get("backends", ()) for rule in committed)
    rules = tuned_rules(monkeypatch, lambda candidate, call: {"cuda": outcome, "triton": 1.0}.get(candidate.label, 9.0))
    assert setting_of(rules, "backends", form="garments", size="large")[0] == first


def test_tiles_change_only_for_a_clear_gain_and_then_compete(monkeypatch):
    entered = []

    def seconds(candidate, call):
        tiles = candidate.settings.get("tiles", {}).get("128")
        if tiles is None:
            return 1.0
        entered.append(tiles)
        if tiles["key_gradient"][2] == 4:
            return "refused"
        return 1.0 - 0.2 * (tiles["forward"][1] == 64) - 0.001 * (tiles["query_gradient"][3] == 2)

    tiles = setting_of(tuned_rules(monkeypatch, seconds), "tiles")["128"]
    defaults = {kernel: list(tiles_for(kernel, 90, 128, element_size=2)) for kernel in tiles}
    assert tiles == defaults | {"forward": [128, 64, 8, 3, True]} == entered[-1]
