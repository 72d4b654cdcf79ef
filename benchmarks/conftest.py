"""The `measure` fixture, which turns timings into result rows and writes them as they are measured."""

import os

# Without huge pages a CPU benchmark times page faults. Torch reads this once, so every contender gets it.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import contextlib
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.report import Report
from mmvto_fast.bench.recording import timed_row
from mmvto_fast.bench.rows import append_row, open_for_rows
from mmvto_fast.bench.tables import terminal_table
from mmvto_fast.bench.trials import UnavailableError
from mmvto_fast.environment import default_device
from mmvto_fast.model.precision import resolve_precision

_ROWS = pytest.StashKey[list]()
_REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the cases marked `full`")
    parser.addoption("--rows", type=Path, help="append one JSON line for each result to this file")
    parser.addoption("--report", type=Path, help="write the rows, tables and plots to a new folder in this one")
    parser.addoption("--commit", help="name this commit in every row")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.option.benchmark_quiet = True
    torch.backends.cudnn.benchmark = True
    config.stash[_ROWS] = []
    if parent := config.getoption("--report"):
        config.stash[_REPORT] = Report(parent)
    if path := config.getoption("--rows"):
        try:
            open_for_rows(path)
        except (ValueError, OSError) as error:
            raise pytest.UsageError(str(error)) from error


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[_ROWS]:
        terminalreporter.write_line(f"\n{terminal_table(rows)}\n")
        if report := config.stash.get(_REPORT, None):
            terminalreporter.write_line(f"rows, tables and plots: {report.finish(rows)}")


@pytest.fixture(scope="session")
def device():
    return default_device()


@pytest.fixture
def use_bf16_scores(device):
    """Call it to send SDPA to its math backend with bf16 scores. That is less exact and holds every score, but on a CPU
    with bf16 instructions it can be faster than the flash kernel."""

    def use():
        if device.type != "cpu" or resolve_precision("auto", device) != "bf16":
            pytest.skip("only a CPU with bf16 instructions gains from it")
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
        stack.callback(torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp, False)
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))

    with contextlib.ExitStack() as stack:
        yield use


@pytest.fixture
def measure(benchmark, device, request):
    """`measure(call, op=, case=, passes=, contender=, ...)` times `call` and records one row.

    Rows with the same `op`, `case` and `passes` are compared with each other. Our own contenders' names start with
    "ours". `timed_row` has the other keywords. Check a result before timing it.
    """
    config = request.config

    def repeat(one_round, rounds):
        benchmark.pedantic(one_round, rounds=rounds)

    def run(call, *, op, case, passes, contender, **facts):
        benchmark.group = f"{op}, {case}, {passes}"
        row = timed_row(call, device, repeat=repeat, op=op, case=case, passes=passes, contender=contender, **facts)
        if commit := config.getoption("--commit"):
            row["commit"] = commit
        benchmark.extra_info.update(row)
        config.stash[_ROWS].append(row)
        if path := config.getoption("--rows"):
            append_row(path, row)
        if report := config.stash.get(_REPORT, None):
            report.add(row)

    return run


@pytest.fixture
def measure_case(measure, device):
    """Checks and times one contender on a case from `mmvto_fast.bench`, as `mmvto-fast bench` does."""

    def run(case, contender, passes):
        try:
            call, facts = case.trial(contender, passes, device)
        except UnavailableError as reason:
            pytest.skip(str(reason))
        measure(call, **facts)

    return run
