"""Reading, showing, merging and comparing result files."""

import json

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import diff, merge
from benchmarks.pages import committed_rows
from benchmarks.report import reporting
from mmvto_fast.bench.rows import appending_rows, contests, newest, read_rows
from mmvto_fast.bench.tables import formatted, markdown_tables, speed, terminal_table
from tests.bench.result_rows import row, write


def test_a_file_as_an_editor_saves_it_reads_and_grows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(f"\ufeff{json.dumps(row())}\r\n\r\n{json.dumps(row('eager'))}".encode())
    with appending_rows(path) as append:
        append(row("flex"))
    assert read_rows(path) == [row(), row("eager"), row("flex")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"op": "no', "line 2, as a result row"),
        ("[1]", "must be an object"),
        (json.dumps(row(version=2)), "has version 2"),
        (json.dumps(row(hardware=None)), "names no hardware"),
        (json.dumps(row(seconds=float("nan"))), "seconds must be a positive number"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row())}\n{line}\n")
    with pytest.raises(ValueError, match=message):
        read_rows(tmp_path / "rows.jsonl")


@given(st.permutations([row(name, day, date=f"2026-01-0{day}") for name in ("ours", "eager") for day in (1, 2, 3)]))
def test_the_newest_row_wins_in_any_order(rows):
    assert [each["seconds"] for each in newest(rows)] == [3, 3]


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [("seconds", 0.9996, "1,000 ms"), ("seconds", 2e-7, "0.2 µs"), ("saved_bytes", 3 * 2**29, "1.5 GiB")],
)
def test_units(field, value, text):
    assert formatted(field, value) == text


def test_tables_compare_our_default_with_the_best_peer():
    rows = [row("ours, cuda", 0.1), row("ours", 0.5, peak_bytes=2**30, saved_bytes=2**20), row("eager", 3), row("flex")]
    [table] = markdown_tables([{"part": "build"}, *rows]).values()
    assert table.splitlines()[2] == "| small | 100 ms | 500 ms, 1 GiB peak, 1 MiB saved | 3 s | 1 s | 2.00× |"
    lines = [" ".join(line.split()) for line in terminal_table(rows).splitlines()]
    assert lines[:3] == ["Chip A; torch 2.14", "time spread speed peak saved", "norm, small, forward"]
    assert lines[4] == "ours 500 ms 10% 2.00× 1 GiB 1 MiB"


def test_our_bare_kernel_and_our_library_backend_are_no_peers():
    [table] = markdown_tables([row(), row("bare kernel", 0.1), row("ours, library", 0.2), row("eager", 3)]).values()
    assert table.endswith("| 3.00× |")


def test_a_dense_peer_gets_its_best_time_for_every_count_of_garments():
    rows = [row(name, n, case=f"a, {n} of 3 garments") for n in (1, 2) for name in ("ours", "eager", "flex")]
    _, two, other = contests([*rows, row("eager", 5, case="b, 2 of 3 garments")]).values()
    assert {name: each["seconds"] for name, each in two.items()} == {"ours": 2, "eager": 1, "flex": 2}
    assert other["eager"]["seconds"] == 5


@pytest.mark.parametrize(
    ("seconds", "spread", "text"),
    [
        (1.05, 0.1, "1.05× (within noise)"),
        (0.95, 0.1, "0.95× (within noise)"),
        (1.2, 0.1, "1.20×"),
        (1.2, 0.4, "1.20× (within noise)"),
    ],
)
def test_a_ratio_that_the_spreads_swamp_is_marked(seconds, spread, text):
    assert speed(row(), row("eager", seconds, spread=spread)) == text


def test_every_committed_row_has_a_date_and_a_version():
    assert [each["file"] for each in committed_rows() if not {"date", "version"} <= each.keys()] == []


def test_merging_replaces_older_rows_and_keeps_the_rest(tmp_path, monkeypatch):
    (results := tmp_path / "results").mkdir()
    monkeypatch.setattr(merge, "RESULTS", results)
    fresh, note = row("flex", 3, date="2026-03"), {"op": "peak memory", "hardware": "Chip A"}
    held = write(results / "mine.jsonl", row(), row("eager"), fresh, note)
    run = [row("new", date="2026-02"), row(seconds=2, date="2026-02"), row("flex", date="2026-02")]
    merge.main([write(tmp_path / "run.jsonl", {"part": "build"}, *run)])
    assert read_rows(held) == [run[1], row("eager"), fresh, run[0], note]

    on_a_card = [row(), row(hardware="Card B", cuda="13.0")]
    merge.main([write(tmp_path / "run.jsonl", *on_a_card)])
    assert read_rows(results / "card-b.jsonl") == on_a_card


@pytest.mark.parametrize(
    ("old", "new", "sections"),
    [
        (row(), row(seconds=1.09), []),
        (row(), row(seconds=1.11), [diff.REGRESSED]),
        (row(), row(seconds=1.3, spread=0.4), []),
        (row(spread=0), row(seconds=1.04, spread=0), []),
        (row(), row(seconds=0.8), [diff.IMPROVED]),
        (row(saved_bytes=100), row(saved_bytes=110), [diff.REGRESSED]),
        (row("eager"), row("eager", 2), [diff.PEERS]),
        (row(backend="cpu"), row(backend="reference"), [diff.SWITCHED]),
        (row(), row(hardware="Card B"), [diff.DIFFERENT]),
        (row(), row(torch="2.11"), [diff.DIFFERENT]),
        (row(), row(case="large"), [diff.ONLY_OLD, diff.ONLY_NEW]),
    ],
)
def test_what_counts_as_a_difference(old, new, sections):
    assert list(diff.differences([old], [new])) == sections


def test_rows_meet_their_own_hardware_first():
    old = [row(), row(seconds=0.01, hardware="Card B")]
    assert diff.differences(old, old[:1]) == {diff.ONLY_OLD: ["norm, small, forward: ours, on Card B"]}


def test_the_exit_status_tells_of_a_regression(tmp_path, capsys):
    old, new = write(tmp_path / "old", row()), write(tmp_path / "new", row(seconds=2))
    for files, status in (((new, old), 0), ((old, new), 1)):
        with pytest.raises(typer.Exit) as stop:
            diff.main(*files)
        assert stop.value.exit_code == status
    assert "Regressions:\n  norm, small, forward: ours: time 1 s → 2 s, beyond 10%" in capsys.readouterr().out
    with pytest.raises(ValueError, match="no row in common"):
        diff.main(old, write(new, row(op="other")))


def test_a_report_holds_the_rows_the_tables_and_the_plots_that_apply(tmp_path):
    with reporting(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []
    rows = [row(peak_bytes=1), row("eager", peak_bytes=2), row(op="data")]
    with reporting(tmp_path) as add:
        for each in rows:
            add(each)
    latest = tmp_path / "latest"
    assert {path.name for path in latest.iterdir()} == {"rows.jsonl", "tables.md", "norm-speed.png", "norm-memory.png"}
    assert read_rows(latest / "rows.jsonl") == rows
