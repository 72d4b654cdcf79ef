"""`make gpu-check`: builds, checks and times on a GPU, with no network, in stages of at most nine minutes.

A stage is a series of steps, and a step's parts run side by side. Compiling is most of the time, so what is to be timed
is first run untimed on every core, which fills Triton's and Inductor's caches. Each part is a process of its own, so a
crash or a hang costs that part alone. Rows, logs and statuses are written as they come.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TIME_LIMIT = 525.0
ROWS_FILE, TABLE_FILE = "gpu-check.jsonl", "auto_table.json"
_STATUSES = {0: "passed", 5: "not installed"}  # pytest has nothing to run if a suite's package is missing
_OUTPUT_KEPT = 30_000  # characters, from the end


class Part(NamedTuple):
    name: str
    seconds: float  # that it takes from a cold cache; a stage's time is shared out in proportion
    arguments: str  # to Python, with {rows} for the results file and {out} for its folder
    rehearsal: str = ""  # more of them, which make it small enough for a CPU
    under: str = ""  # a command that runs Python in turn


Step = tuple[Part, ...]

_PYTEST = "-m pytest -q --tb=short -rfE -p no:cacheprovider"
_WORKERS = "-n auto --maxprocesses 12"
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name kns=mmvto --tool"
# Without PyTorch's cache each tensor is an allocation of its own, so that an overrun leaves it.
_SANITIZER_ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_SANITIZED = (
    f"{_PYTEST} -k 'cuda or conv_kernels' tests/ops/test_norm.py::test_matches_the_oracle "
    "tests/ops/test_attention_on_gpu.py::test_a_few_ragged_tiles_of_every_kernel "
    "tests/cuda/test_conv_kernels.py::test_a_conv_alone "
    "tests/cuda/test_conv_kernels.py::test_the_moments_are_those_of_the_result_as_stored "
    "tests/cuda/test_conv_kernels.py::test_a_map_at_an_odd_address"
)
_TINY = "--preset tiny --resolution 32x16"
_BUILD = (Part("build", 45, "setup.py --quiet build_ext --inplace"),)


def _tests(name: str, seconds: float, selection: str, rehearsed: str) -> Step:
    return (Part(f"{name}-tests", seconds, f"{_PYTEST} {_WORKERS} --dist loadgroup {selection}", f"-k '{rehearsed}'"),)


def _benchmarks(name: str, seconds: tuple[float, float], selection: str, workers: int = 12) -> list[Step]:
    """Run untimed in parallel, then timed alone."""
    command = f"{_PYTEST} {selection}"
    warm = f"{command} --warm -n auto --maxprocesses {workers} --maxschedchunk 1"
    return [
        (Part(f"{name}-warm-up", seconds[0], warm, "--rehearse"),),
        (Part(f"{name}-benchmarks", seconds[1], f"{command} --rows {{rows}}", "--rehearse"),),
    ]


_STEP = "benchmarks/test_step.py --full -k 'batch-1 and 2-garments and not checkpointed and ({})'"
STAGES: dict[str, list[Step]] = {
    "first": [
        _BUILD,
        (
            Part("doctor", 90, "-m mmvto_fast doctor --json", "--preset tiny"),
            Part("compare-warm-up", 90, "-m mmvto_fast compare --steps 1", _TINY),
        ),
        (Part("compare", 60, "-m mmvto_fast compare --steps 7 --out {rows}", _TINY),),
    ],
    "kernel-tests": [
        _BUILD,
        _tests("norm", 100, "tests/ops -k '(norm or token or quantize) and not conv and not cpu'", "test_norm_add"),
        _tests(
            "conv",
            100,
            "tests/ops tests/cuda/test_conv_kernels.py -k 'conv and not cpu and not int8'",
            "test_the_stems",
        ),
        _tests(
            "attention",
            200,
            "tests/ops -k 'not norm and not token and not quantize and not conv and not cpu'",
            "test_which",
        ),
    ],
    "model-tests": [
        _BUILD,
        _tests("model", 150, "tests/model tests/nn", "test_storage"),
        _tests("tryon", 100, "tests/tryon", "test_samplers"),
        _tests("training", 150, "tests/training -k 'graphs or gpu'", "test_draws"),
    ],
    "compiled": [_BUILD, *_benchmarks("step", (300, 150), _STEP.format("cheap or eager or compile"), workers=2)],
    "kernels": [
        _BUILD,
        *_benchmarks("conv", (60, 70), "benchmarks/test_conv.py"),
        *_benchmarks("norm", (40, 40), "benchmarks/test_norm.py"),
        *_benchmarks("attention", (60, 70), "benchmarks/test_attention.py"),
    ],
    "models": [
        _BUILD,
        *_benchmarks("recompute", (90, 90), _STEP.format("ours or eager"), workers=1),
        *_benchmarks("sampling", (60, 60), "benchmarks/test_sampling.py -k 'not compile'", workers=2),
    ],
    "8-bit": [
        _BUILD,
        _tests("8-bit", 100, "tests/ops tests/model -k '(int8 or 8_bits) and not cpu'", "test_which_layers"),
        *_benchmarks("int8-conv", (50, 40), "benchmarks/test_conv.py -k 'norm_conv and (ours-all or eager)'"),
        *_benchmarks("int8-step", (120, 80), _STEP.format("cheap or saved or ours-all or eager"), workers=1),
    ],
    "tune": [_BUILD, (Part("tune", 400, f"-m mmvto_fast doctor --tune --json --out {{out}}/{TABLE_FILE}", _TINY),)],
    "sanitizers": [
        _BUILD,
        tuple(Part(tool, 200, _SANITIZED, "--co", f"{_SANITIZER} {tool}") for tool in ("memcheck", "racecheck")),
        (Part("large-tests", 100, f"{_PYTEST} --large -m large tests/ops tests/cuda/test_conv_kernels.py", "--co"),),
    ],
    "drop-in": [
        _BUILD,
        *_benchmarks(
            "block", (80, 80), "benchmarks/test_fusions.py benchmarks/test_blocks.py benchmarks/test_overhead.py"
        ),
        *_benchmarks("finetune", (60, 40), "benchmarks/test_finetune.py", workers=2),
        *_benchmarks("diffusers", (80, 60), "benchmarks/test_diffusers.py", workers=2),
    ],
}
PARTS = {part.name: part for steps in STAGES.values() for step in steps for part in step}


def run_steps(steps: list[Step], out: Path, time_limit: float, rehearses: bool = False) -> bool:
    """Whether every part passed, but for any whose program is not installed."""
    deadline, statuses = time.monotonic() + time_limit, set()
    lengths = [max(part.seconds for part in step) for step in steps]
    for index, step in enumerate(steps):
        # A step may overrun its share, as long as it leaves the later ones half of theirs.
        seconds = (deadline - time.monotonic()) * lengths[index] / (lengths[index] + sum(lengths[index + 1 :]) / 2)
        with ThreadPoolExecutor(len(step)) as pool:
            runs = [pool.submit(_run_part, part, out, seconds, rehearses) for part in step]
        statuses |= {run.result() for run in runs}
    return statuses - {"not installed"} == {"passed"}


def _run_part(part: Part, out: Path, seconds: float, rehearses: bool) -> str:
    start, log, rows = time.monotonic(), out / f"{part.name}.log", out / ROWS_FILE
    words = shlex.split(f"{part.arguments} {part.rehearsal * rehearses}")
    under = [] if rehearses else shlex.split(part.under)
    status = _run(under, [word.format(rows=rows, out=out) for word in words], seconds, log)
    output, elapsed = log.read_text(errors="replace"), round(time.monotonic() - start, 1)
    with rows.open("a") as file:
        file.write(
            json.dumps({"part": part.name, "status": status, "elapsed": elapsed, "output": output[-_OUTPUT_KEPT:]})
            + "\n"
        )
    print(
        f"{part.name}: {status} in {elapsed} s",
        output[-1500:] * (status != "passed" or part.name == "compare"),
        sep="\n",
        flush=True,
    )
    return status


def _run(under: list[str], arguments: list[str], seconds: float, log_path: Path) -> str:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:{toolkit}"
    if under and not shutil.which(under[0], path=path):
        log_path.write_text(f"{under[0]} is neither on the PATH nor in {toolkit}")
        return "not installed"
    command = [*under, sys.executable, *arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PATH": path} | (_SANITIZER_ENVIRONMENT if under else {})
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        return _STATUSES.get(process.wait(seconds), "failed")
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then reports on what it has run
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"in place of a stage, any of {', '.join(PARTS)}")
    parser.add_argument("--stage", choices=STAGES, default="first")
    parser.add_argument("--out", type=Path, required=True, help=f"the folder for the logs and {ROWS_FILE}, which grows")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT, help="seconds for all the parts together")
    parser.add_argument("--rehearse", action="store_true", help="run each part at a small size, with no GPU")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; the parts are {', '.join(PARTS)}")

    import torch

    if torch.cuda.is_available():
        os.environ.setdefault("CUDAARCHS", "{}{}-real".format(*torch.cuda.get_device_capability()))
    elif not options.rehearse:
        parser.error("PyTorch finds no GPU here; `make test`, `make bench` and --rehearse run without one")
    options.out.mkdir(parents=True, exist_ok=True)
    steps = [(PARTS[name],) for name in options.parts] or STAGES[options.stage]
    sys.exit(not run_steps(steps, options.out.resolve(), options.time_limit, options.rehearse))


if __name__ == "__main__":
    main()
