"""What a run says of its own speed."""

import json

import pytest
import torch

from mmvto_fast import UDiTConfig
from mmvto_fast.bench.counting import count_pass
from mmvto_fast.model.precision import exact_convs
from mmvto_fast.training import loop, profiling
from mmvto_fast.training.step import accumulate_gradients
from mmvto_fast.training.throughput import peak_tflops, training_flops
from tests.training.launching import rows, train_here


@pytest.mark.parametrize("counts", [(0,), (3, 1)], ids=str)
def test_the_formula_gives_the_flops_that_are_counted(counts):
    config = UDiTConfig((8, 12, 16), (1, 2, 1), dit_depth=2, dit_width=32, heads=2, embedding_width=10)
    counted = count_pass(config, (16, 8), counts, recompute="none").flops
    assert training_flops(config, (16, 8), len(counts), sum(counts)) == counted


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA H200", "fp32", None),
        ("NVIDIA RTX A1000", "bf16", None),
    ],
)
def test_a_peak_is_known_by_the_gpus_name(monkeypatch, name, precision, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert peak_tflops(torch.device("cuda"), precision) == peak


@pytest.mark.xdist_group("training")
@pytest.mark.usefixtures("on_cpu")
def test_a_run_reports_its_rate_and_its_profile_marks_each_part(out, recipe, monkeypatch, capsys):
    monkeypatch.setattr(loop, "peak_tflops", lambda *_: 2.0)
    train_here(out, *recipe, "--stop-at", 1, "--profile")
    [row], output = rows(out), capsys.readouterr().out
    assert row["mfu"] == pytest.approx(row["tflops_per_second"] / 2)
    assert 0 < row["data_wait_seconds"] < row["seconds"]
    assert all(word in output for word in ("TFLOP/s", "MFU", "data wait", "mmvto_fast::norm_forward"))
    names = [event["name"] for event in json.loads((out / "trace-1.json").read_text())["traceEvents"]]
    assert all(names.count(part) == names.count(f"{part} backward") == 4 for part in profiling.PARTS)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fp32_turns_tf32_off_for_both_passes_and_then_back_on(monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model, seen = torch.nn.Linear(2, 2), []
    model.weight.register_hook(lambda _: seen.append(torch.backends.cudnn.allow_tf32))
    accumulate_gradients(model, [(1.0, lambda: model(torch.ones(2)).sum())], precision)
    with exact_convs(precision):
        seen.append(torch.backends.cudnn.allow_tf32)
    assert seen == [precision == "bf16"] * 2
    assert torch.backends.cudnn.allow_tf32
