import json

import pytest
import torch
import typer
from typer.testing import CliRunner

from mmvto_fast.bench.cases import attention_peers, norm
from mmvto_fast.bench.rows import read_rows
from mmvto_fast.cli.bench import bench, parse_shape
from mmvto_fast.ops import BACKENDS
from mmvto_fast.publishing import claimed_file

app = typer.Typer()
app.command()(bench)
NORM = "film_group_norm --shape 2x64x6x5"
GARMENTS = "garment_cross_attention --shape 2x16x2x8"


def run(line, *more):
    return CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)


def rows_of(line, *more):
    return [json.loads(text) for text in run(line, "--json", *more).stdout.splitlines()]


def test_the_table_names_the_case_the_backend_and_the_peer():
    output = run(NORM).stdout
    assert "film_group_norm, 2×64×6×5 bfloat16 channels-last, forward+backward" in output
    assert output.count("  ours (") == output.count("  eager") == 2
    assert f"torch {torch.__version__}" in output


def test_rows_carry_the_users_case_and_are_appended(tmp_path):
    out = tmp_path / "new" / "rows.jsonl"
    options = "--dtype fp16 --layout contiguous --groups 4 --no-film --passes backward --no-peers"
    printed = [row for _ in range(2) for row in rows_of(f"{NORM} {options}", "--out", out)]
    assert read_rows(out) == printed
    assert len(printed) == 2
    row = printed[0]
    assert (row["case"], row["passes"]) == ("2×64×6×5 float16 contiguous, 4 groups, no FiLM", "backward")
    assert row["gb_per_s"] == pytest.approx(5 * 2 * 2 * 64 * 6 * 5 / row["seconds"] / 1e9, rel=2e-3)
    assert {"hardware", "torch", "triton", "date", "version", "spread", "backend", "error"} <= row.keys()


def test_all_times_each_backend_that_can_serve_and_names_the_others():
    result = run(f"{GARMENTS} --outfits 101,000 --backend all --passes forward+backward --json")
    timed = {json.loads(line)["contender"] for line in result.stdout.splitlines()}
    assert {"ours", "ours, reference", "ours, sdpa", "ours, packed", "eager", "sdpa flash"} <= timed
    for backend in BACKENDS["attention"]:
        assert (f"ours, {backend}" in timed) != (f"not timed: ours, {backend}:" in result.stderr)


def test_norm_conv_takes_its_own_options():
    ours, eager = rows_of("norm_conv --shape 1x16x6x5 --groups 4 --kernel 1 --out-channels 7 --passes forward")
    assert ours["case"] == eager["case"] == "1×16×6×5 bfloat16 channels-last, 4 groups, 1x1 to 7"
    assert ours["tflop_per_s"] == pytest.approx(2 * 16 * 7 * 6 * 5 / ours["seconds"] / 1e12, rel=2e-3)


def test_compile_adds_that_peer(monkeypatch):
    monkeypatch.setattr(attention_peers, "compiled", lambda function: function)
    line = "kv_concat_attention --shape 1x16x2x8 --passes forward --no-peers"
    assert [row["contender"] for row in rows_of(line)] == ["ours"]
    assert [row["contender"] for row in rows_of(line, "--compile")] == ["ours", "torch.compile"]


@pytest.mark.parametrize("wrong", [lambda y: y * 1.1, lambda y: y * torch.nan, lambda y: 2 * y - y.detach()])
def test_a_wrong_result_or_gradient_is_not_timed(monkeypatch, wrong):
    right = norm.film_group_norm
    monkeypatch.setattr(norm, "film_group_norm", lambda *args, **kwargs: wrong(right(*args, **kwargs)))
    result = run(f"{NORM} --passes forward+backward --json")
    assert result.exit_code == 1
    assert "not timed: ours: " in result.stderr
    assert [json.loads(line)["contender"] for line in result.stdout.splitlines()] == ["eager"]


def test_a_peer_that_is_wrong_or_refuses_is_named_once(monkeypatch):
    def refuse(*_):
        raise RuntimeError("No available kernel.\nMore words.")

    monkeypatch.setattr(attention_peers, "_eager", lambda q, k, v: q)
    monkeypatch.setattr(attention_peers, "_sdpa", refuse)
    result = run(GARMENTS)
    assert result.exit_code == 0
    assert result.stderr.count("not timed: eager: output 0") == 1
    assert result.stderr.count("not timed: sdpa flash: No available kernel.\n") == 1


@pytest.mark.parametrize("text", ["2x64x5", "2×64×5", " 2 X 64 X 5", "[2, 64, 5]", "torch.Size([2, 64, 5])"])
def test_shapes_as_people_write_them(text):
    assert parse_shape(text) == (2, 64, 5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv", "the op must be one of film_group_norm, norm_conv"),
        ("film_group_norm --shape 2x0x4", "positive sizes joined by x"),
        ("film_group_norm --shape 2x-64", "positive sizes joined by x"),
        (f"film_group_norm --shape {'9x' * 400}9", "at most 8 positive sizes"),
        (f"{GARMENTS} --keys {'9' * 400}", "--keys must be a whole number from"),
        ("garment_cross_attention --shape 1x900000x1x8 --keys 5000000 --outfits 111", "limit is 1e|GiB to be checked"),
        ("norm_conv --shape 1x32x8", "a shape N×C×H×W"),
        ("norm_conv --kernel 5", "a kernel of 3 or 1"),
        ("norm_conv --out-channels 99999999999", "GiB to be checked and timed"),
        ("film_group_norm --shape 64", "N×C and then"),
        ("film_group_norm --shape 2x48x4x4", "32 groups do not divide the 48 channels"),
        ("film_group_norm --shape 2x64", "at least 4 values"),
        ("film_group_norm --shape 100000x128x1024x512", "GiB to be checked and timed"),
        (f"{NORM} --layout heads-first", "layout must be one of channels-last, contiguous"),
        (f"{NORM} --dtype int8", "dtype must be one of"),
        (f"{NORM} --passes both", "passes must be one of"),
        (f"{NORM} --backend sdpa", "backend must be one of auto, all, reference"),
        (f"{NORM} --cond-tokens 3", "--cond-tokens does not apply to film_group_norm"),
        (f"{GARMENTS} --backend cuda", "cannot serve this call"),
        (f"{GARMENTS} --outfits 2", "rows of 0 and 1"),
        (f"{GARMENTS} --outfits 11,001", "of one length"),
        (f"{GARMENTS} --outfits 1,1,0", "too many for a batch of 2"),
        (f"{GARMENTS} --keys 1", "at least 2"),
        ("kv_concat_attention --shape 16x2x8", "batch × tokens × heads × head size"),
        ("garment_cross_attention --shape 99999999999x64x2x32", "GiB to be checked and timed"),
    ],
)
def test_bad_requests_are_named(line, message):
    with pytest.raises(ValueError, match=message):
        run(line)


@pytest.mark.parametrize("content", ["my notes", '{"person": "a.jpg"}\n'])
def test_a_file_of_something_else_is_left_alone(tmp_path, content):
    (notes := tmp_path / "notes.txt").write_text(content)
    with pytest.raises(ValueError, match="not this command's to replace"):
        run(NORM, "--out", notes)
    assert notes.read_text() == content


def test_two_jobs_do_not_share_a_file(tmp_path):
    with claimed_file(tmp_path / "rows.jsonl"), pytest.raises(OSError, match="another job"):
        run(NORM, "--out", tmp_path / "rows.jsonl")


def test_each_8_bit_mode_is_timed_beside_the_exact_op():
    rows = rows_of("norm_conv --shape 1x32x9x7 --groups 4 --quantize saved --quantize all --passes forward+backward")
    errors = {row["contender"]: row["error"] for row in rows}
    assert list(errors) == ["ours", "ours, saved", "ours, all", "eager"]
    assert errors["ours"] < errors["ours, all"] < 0.08
    with pytest.raises(ValueError, match="--quantize does not apply to film_group_norm"):
        run(NORM, "--quantize", "all")
