"""The runner behind `make gpu-check`, on stand-in parts."""

import json
import shlex

import pytest

from benchmarks import adopt
from benchmarks.gpu_check import PARTS, ROOT, ROWS_FILE, STAGES, TIME_LIMIT, Part, run_steps


def statuses(out):
    return list(map(json.loads, (out / ROWS_FILE).read_text().splitlines()))


def test_a_failure_or_a_hang_does_not_stop_the_rest(tmp_path):
    (out := tmp_path / "with space").mkdir()
    parts = [
        Part("fails", 10, "-c 'print(\"why\"); exit(1)'"),
        Part("hangs", 1, "-c 'import time; print(\"so far\"); time.sleep(600)'"),
        Part("counts rows", 30, "-c 'import sys; print(len(open(sys.argv[1]).readlines()))' {rows}"),
    ]
    assert not run_steps([(part,) for part in parts], out, time_limit=30)
    failed, hung, last = statuses(out)
    assert (failed["status"], failed["output"]) == ("failed", "why\n")
    assert hung["status"] == "timed out"
    assert hung["output"].startswith("so far\n")
    assert (last["status"], last["output"]) == ("passed", "2\n")


def test_a_steps_parts_run_side_by_side_and_their_logs_grow_as_they_do(tmp_path):
    script = (
        "-c 'import os, sys\nprint(1)\nwhile not os.path.exists(sys.argv[1]) or not os.path.getsize(sys.argv[1]): 0'"
    )
    assert run_steps([(Part("a", 1, f"{script} {{out}}/b.log"), Part("b", 1, f"{script} {{out}}/a.log"))], tmp_path, 60)


def test_a_part_runs_under_its_program_or_says_that_it_is_not_installed(tmp_path):
    script = '-c \'import os; print(os.environ["TOOL"], os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"])\''
    steps = [
        (Part("absent", 1, script, under="no-such-sanitizer --tool"),),
        (Part("present", 1, script, under="env TOOL=memcheck"),),
    ]
    assert run_steps(steps, tmp_path, time_limit=60)
    absent, present = statuses(tmp_path)
    assert absent["status"] == "not installed"
    assert absent["output"].startswith("no-such-sanitizer is neither on the PATH nor in ")
    assert (present["status"], present["output"]) == ("passed", "memcheck 1\n")
    assert not run_steps(steps[:1], tmp_path, time_limit=60)  # nothing was checked


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_is_planned_to_fit(stage):
    assert sum(max(part.seconds for part in step) for step in STAGES[stage]) <= TIME_LIMIT


def test_only_a_kernel_that_was_right_and_never_wrong_is_recorded():
    found = [
        ("triton", "ok"),
        ("triton", "refused"),
        ("sdpa (flash)", "ok"),
        ("sdpa (cudnn)", "wrong"),
        ("cpu", "refused"),
    ]
    rows = [{"family": "attention", "backend": name, "dtype": "float16", "status": status} for name, status in found]
    assert adopt.passed_kernels({"results": rows}) == ["attention on triton in float16"]


def test_a_tuned_table_replaces_the_last_one_for_its_gpu_and_dtype():
    old, other, general = ({"arch": arch, "dtype": "float16", "backends": ["a"]} for arch in ("sm_90", "sm_80", "*"))
    new = old | {"backends": ["b"]}
    assert adopt.with_tuned([old, other, general], [{"note": "x"}, new]) == [new | {"note": "x"}, other, general]


def test_the_parts_name_files_and_tests_that_exist():
    words = [word for part in PARTS.values() for word in shlex.split(part.arguments)]
    paths = [word.partition("::") for word in words if word.startswith(("tests/", "benchmarks/"))]
    assert paths
    assert [path for path, _, _ in paths if not (ROOT / path).exists()] == []
    assert [test for path, _, test in paths if test and f"def {test}(" not in (ROOT / path).read_text()] == []
