import json

import pytest
import torch
from typer.testing import CliRunner

from mmvto_fast.bench.rows import read_rows
from mmvto_fast.cli import app
from mmvto_fast.ops.attention import attention_backend
from tests.support.devices import DEVICE

SMALL_RUN = ["compare", "--preset", "tiny", "--resolution", "64x32", "--steps", "2", "--precision", "fp32"]


def test_rows_show_the_same_training_in_less_memory(tmp_path):
    result = CliRunner().invoke(
        app, [*SMALL_RUN, "--json", "--out", str(tmp_path / "rows.jsonl")], catch_exceptions=False
    )
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(row["garments"], row["model"]) for row in rows] == [
        (2, "reference"),
        (2, "fused"),
        (3, "reference"),
        (3, "fused"),
    ]
    assert read_rows(tmp_path / "rows.jsonl") == rows
    assert rows[0]["seconds"] == rows[2]["seconds"]  # the reference does the same work in both
    for reference, fused in (rows[:2], rows[2:]):
        assert fused["backends"]["norm"] in ("cpu", "triton", "cuda")
        assert fused["loss_gap"] < 1e-4
        assert 0 < fused["gradient_gap"] < 1e-4
        assert 0 < fused["saved_bytes"] <= reference["saved_bytes"] / 2
        assert fused["saved_bytes"] < fused["peak_bytes"]
    assert rows[1]["saved_bytes"] < rows[3]["saved_bytes"]


def test_the_table_names_the_size_and_the_backends():
    output = CliRunner().invoke(app, SMALL_RUN, catch_exceptions=False).stdout
    assert "tiny, height 64, width 32" in output
    assert f"attention={attention_backend(torch.empty(1, 1, 1, 32, device=DEVICE))}" in output
    assert output.count("fused") == 3


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--resolution", "66x32", "multiples of 4, got height 66"),
        ("--resolution", "big", "resolution must be HEIGHTxWIDTH"),
        ("--preset", "huge", "preset must be one of paper, base, small, tiny"),
        ("--backend", "fast", "backend must be one of"),
        ("--steps", "9" * 30, "steps must be a whole number from 1 to 1,000"),
        ("--seed", "9" * 30, "seed must be a whole number"),
        ("--batch-size", "9" * 30, "batch_size must be"),
        ("--batch-size", "65536", "does not fit in"),
        ("--resolution", "99999x32", "at most 8192"),
    ],
)
def test_bad_options_are_named(option, value, message):
    with pytest.raises(ValueError, match=message):
        CliRunner().invoke(app, [*SMALL_RUN, option, value], catch_exceptions=False)
