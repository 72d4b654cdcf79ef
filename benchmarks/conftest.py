"""A test checks one contender. After the last test of a case, all of its contenders are timed in interleaved rounds."""

import os

# Without huge pages a CPU benchmark times page faults. Torch reads this once, so every contender gets it.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import contextlib
import gc
from pathlib import Path

import pytest
import torch

from benchmarks.report import reporting
from benchmarks.suite import DEVICE, work_of
from mmvto_fast.bench.case import UnavailableError
from mmvto_fast.bench.rows import appending_rows, work_done
from mmvto_fast.bench.tables import terminal_table
from mmvto_fast.bench.timing import timed_rows
from mmvto_fast.ops.torch_internals import configure_dynamo

_rows, _outputs, _waiting = [], [], []


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the cases marked `full`")
    parser.addoption("--rows", type=Path, help="append one JSON line for each result to this file")
    parser.addoption("--report", type=Path, help="write the rows, tables and plots to a new folder in this one")
    parser.addoption("--commit", help="name this commit in every row")
    parser.addoption("--warm", action="store_true", help="check without timing: with -n, that compiles in parallel")
    parser.addoption("--rehearse", action="store_true", help="run the first quick contender of each file alone")
    parser.addoption("--rounds", type=int, choices=range(2, 101), metavar="N", help="time each case in N rounds")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    torch.backends.cudnn.benchmark = True
    configure_dynamo(recompile_limit=256)  # or a compiled peer would quietly run eagerly
    config.add_cleanup((stack := contextlib.ExitStack()).close)
    try:
        _outputs.append(stack.enter_context(appending_rows(config.getoption("--rows"))))
        if parent := config.getoption("--report"):
            _outputs.append(stack.enter_context(reporting(parent)))
    except (ValueError, OSError) as error:
        raise pytest.UsageError(str(error)) from error


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full") or config.getoption("--rehearse"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    if config.getoption("--rehearse"):
        items[:] = reversed({item.path: item for item in reversed(items)}.values())


def pytest_terminal_summary(terminalreporter):
    if _rows:
        terminalreporter.write_line(f"\n{terminal_table(_rows)}\n")


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def measure(request, device):
    """`measure(trials, rounds)` times them together, and records their rows."""
    commit = request.config.getoption("--commit")

    def run(trials, rounds=None):
        if request.config.getoption("--warm"):
            return
        for row in timed_rows(trials, device, request.config.getoption("--rounds") or rounds):
            _rows.append(row | {"commit": commit} if commit else row)
            for write in _outputs:
                write(_rows[-1])

    return run


@pytest.fixture
def enter(request, measure, device, case, passes):
    """Checks a contender, unless it has done the same work for another case, and keeps its trials for the rounds."""

    def run(case, contender, passes):
        same = [trial for trial in _waiting if work_done(trial.facts) == work_of(case, contender, passes)]
        same = [trial._replace(facts=trial.facts | {"case": str(case)} | case.work(passes)) for trial in same]
        try:
            _waiting.extend(same or case.trials(contender, passes, device))
        except UnavailableError as reason:
            pytest.skip(str(reason))

    yield run
    items = request.session.items
    after = [
        item.callspec.params for item in items[items.index(request.node) + 1 :][:1] if "enter" in item.fixturenames
    ]
    if request.config.getoption("--warm") or not (
        after and work_of(after[0]["case"], "eager", after[0]["passes"]) == work_of(case, "eager", passes)
    ):
        try:
            measure(_waiting, getattr(case, "rounds", None))
        finally:
            _waiting.clear()
            torch.compiler.reset()
            gc.collect()
