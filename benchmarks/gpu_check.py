"""Builds in place, tests on the card, then benchmarks, within a time limit: `make gpu-check OUT=folder`.

It needs no network. Each part is a process of its own, so a crash or a hang costs that part alone. Everything goes to
one JSON Lines file as it happens: the benchmarks' rows, and one row for each part with its status and output.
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
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TIME_LIMIT = 525.0
_OUTPUT_KEPT = 30_000  # characters, from the end


class Part(NamedTuple):
    name: str
    share: float  # of the time, against the other parts'; what a part leaves over goes to those after it
    arguments: str  # to Python, with {rows} for the results file and {out} for its folder
    under: str = ""  # a command that runs Python in turn


_TEST = "-m pytest -q --tb=short -rfE -p no:cacheprovider -n auto --maxprocesses 12 --dist loadgroup"
_BENCH = "-m pytest -q --tb=short -rfE -p no:cacheprovider --rows {rows}"
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name kns=mmvto --tool"
# Without PyTorch's cache each tensor is an allocation of its own, so that an overrun leaves it.
_SANITIZER_ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_SANITIZED = (
    "-m pytest -q --tb=short -rfE -p no:cacheprovider -k cuda tests/ops/test_norm.py::test_matches_the_oracle "
    "tests/ops/test_attention_on_gpu.py::test_a_few_ragged_tiles_of_every_kernel"
)

# Most valuable first.
PARTS = (
    Part("build", 45, "setup.py --quiet build_ext --inplace"),
    Part("norm-tests", 60, f"{_TEST} tests/ops -k '(norm or token) and not conv'"),
    Part("conv-tests", 60, f"{_TEST} tests/ops -k 'conv'"),
    Part("attention-tests", 90, f"{_TEST} tests/ops -k 'not norm and not token and not conv'"),
    Part("model-tests", 40, f"{_TEST} tests/model tests/data -k 'not compile'"),
    Part("tryon-tests", 25, f"{_TEST} tests/tryon"),
    Part("compare", 65, "-m mmvto_fast compare --json"),
    Part("doctor", 20, "-m mmvto_fast doctor --json"),
    Part("norm-benchmarks", 55, f"{_BENCH} benchmarks/test_norm.py"),
    Part("conv-benchmarks", 65, f"{_BENCH} benchmarks/test_conv.py"),
    Part("attention-benchmarks", 65, f"{_BENCH} benchmarks/test_attention.py"),
    Part("step-benchmarks", 45, f"{_BENCH} benchmarks/test_step.py -k 'not compile'"),
    Part("sampling-benchmarks", 35, f"{_BENCH} benchmarks/test_sampling.py -k 'not compile'"),
    Part("memcheck", 20, _SANITIZED, f"{_SANITIZER} memcheck"),
    Part("racecheck", 25, _SANITIZED, f"{_SANITIZER} racecheck"),
    Part("tune", 45, "-m mmvto_fast doctor --tune --no-tiles --json --out {out}/auto_table.json"),
)
# Too slow for the default run.
EXTRA_PARTS = (
    Part("tune-tiles", 3, "-m mmvto_fast doctor --tune --json --out {out}/auto_table.json"),
    Part("large-tests", 1, "-m pytest -q --tb=short -rfE --large -m large tests/ops"),
    Part("training-tests", 2, f"{_TEST} tests/training tests/model/test_compile.py"),
    Part("fusion-benchmarks", 1, f"{_BENCH} benchmarks/test_fusions.py"),
    Part("drop-in-tests", 1, f"{_TEST} tests/nn"),
    Part("block-benchmarks", 2, f"{_BENCH} benchmarks/test_blocks.py benchmarks/test_overhead.py"),
    Part("finetune-benchmarks", 1, f"{_BENCH} benchmarks/test_finetune.py"),
    Part("diffusers-benchmarks", 2, f"{_BENCH} benchmarks/test_diffusers.py"),
    Part("compiled-step-benchmarks", 4, f"{_BENCH} benchmarks/test_step.py -k 'compile or cheap'"),
)


def run_parts(parts: list[Part], rows: Path, time_limit: float) -> bool:
    """Whether every part passed, but for any whose program is not installed."""
    deadline = time.monotonic() + time_limit
    statuses = []
    for index, part in enumerate(parts):
        start = time.monotonic()
        # A part may overrun its share, as long as it leaves the later ones half of theirs.
        later = sum(other.share for other in parts[index + 1 :]) / 2
        seconds = (deadline - start) * part.share / (part.share + later)
        arguments = [word.format(rows=rows, out=rows.parent) for word in shlex.split(part.arguments)]
        status, output = _run(shlex.split(part.under), arguments, seconds)
        row = {"part": part.name, "status": status, "elapsed": round(time.monotonic() - start, 1), "output": output}
        with rows.open("a") as file:
            print(json.dumps(row), file=file)
        print(f"{part.name}: {status} in {row['elapsed']} s", "" if status == "passed" else output[-1500:], flush=True)
        statuses.append(status)
    return set(statuses) - {"not installed"} == {"passed"}


def _run(under: list[str], arguments: list[str], seconds: float) -> tuple[str, str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:{toolkit}"
    if under and not shutil.which(under[0], path=path):
        return "not installed", f"{under[0]} is neither on the PATH nor in {toolkit}"
    command = [*under, sys.executable, *arguments]
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PATH": path} | (_SANITIZER_ENVIRONMENT if under else {})
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            process.send_signal(signal.SIGINT)  # pytest then reports on what it has run
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()
        log.seek(0)
        return status, log.read()[-_OUTPUT_KEPT:]


def main() -> None:
    known = {part.name: part for part in (*PARTS, *EXTRA_PARTS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; the first {len(PARTS)} by default")
    parser.add_argument("--out", type=Path, required=True, help="the folder for gpu-check.jsonl, which is appended to")
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT, help="seconds for all the parts together")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in known]:
        parser.error(f"unknown part {unknown[0]!r}; the parts are {', '.join(known)}")

    import torch

    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU here; `make test` and `make bench` run without one")
    os.environ.setdefault("CUDAARCHS", "{}{}-real".format(*torch.cuda.get_device_capability()))
    options.out.mkdir(parents=True, exist_ok=True)
    parts = [known[name] for name in options.parts] or list(PARTS)
    sys.exit(not run_parts(parts, options.out.resolve() / "gpu-check.jsonl", options.time_limit))


if __name__ == "__main__":
    main()
