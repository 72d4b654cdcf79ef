"""Installs the last commit in each supported way, and runs `mmvto-fast compare` from each: `make install-check`.

Everything happens in a folder outside the checkout. Its two environments, one for each end of the supported torch
range, hold only what the package depends on, and are kept for the next run because torch is several gigabytes.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]
OLDEST_TORCH, NEWEST_TORCH = "2.15", "2.16"  # of those built for this Python
SOURCES = ("wheel", "sdist", "git")
CASES = [f"{source}-{build}" for source in SOURCES for build in ("without-nvcc", "with-nvcc")]
_COMPARE = "compare --preset tiny --resolution 64x32 --steps 1 --json"
_PROBE = "import json, mmvto_fast._C as native; print(json.dumps([native.__file__, native.CUDA_ARCHITECTURES]))"
_BUILD_SDIST = "import os, sys, setuptools.build_meta as hooks; os.chdir(sys.argv[1]); hooks.build_sdist(sys.argv[2])"
_LARGEST_LOSS_GAP = 1e-2  # the limit for bf16, which `compare` uses where the hardware has it

Run = Callable[..., str]


def runner(folder: Path, with_nvcc: bool) -> Run:
    """Runs commands in `folder`. Without nvcc, CMake is left to search for it, and finds none."""
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", *(() if with_nvcc else ("CUDACXX", "CUDA_HOME", "CUDA_PATH")))
    searched = [*os.get_exec_path(), "/usr/local/cuda/bin", "/usr/local/bin", "/usr/bin", "/bin"]
    hidden = [] if with_nvcc else [path for path in searched if Path(path, "nvcc").exists()]
    options = f"-DCMAKE_IGNORE_PATH={';'.join(hidden)}", f"-DCMAKE_CXX_COMPILER={shutil.which('c++')}"
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    variables["CMAKE_ARGS"] = shlex.join(options)
    return lambda *command: subprocess.check_output(command, cwd=folder, env=variables, text=True)


def python_with(torch: str, work: Path, run: Run) -> Path:
    python = work / f"torch-{torch}" / "bin" / "python"
    if not python.exists():
        run(sys.executable, "-m", "venv", python.parents[1])
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", f"torch=={torch}.*")
    return python


def installable(source: str, clone: Path, folder: Path, python: Path, run: Run) -> str:
    """What to give `pip install`. Both wheels are built in one clone, as a user's second build would be."""
    if source == "git":
        return f"git+{clone.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, clone)
    else:
        run(sys.executable, "-c", _BUILD_SDIST, clone, folder)
    [built] = folder.iterdir()
    return str(built)


def check(python: Path, target: str, clone: Path, with_nvcc: bool, run: Run) -> str:
    """Install `target`, and describe what ran. Raises unless it is whole and its fused model is right."""
    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "mmvto_fast")
    # pip would otherwise reuse the wheel that it built from an sdist, with or without nvcc as that one was.
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", "--no-cache-dir", target)
    native, architectures = json.loads(run(python, "-c", _PROBE))
    package = Path(native).parent
    assert package.is_relative_to(python.parents[1]), f"mmvto_fast came from {package}"
    assert bool(architectures) == with_nvcc, f"the CUDA kernels were built for {architectures}"
    tracked = run("git", "-C", clone, "ls-files", "mmvto_fast", "kernels").splitlines()
    missing = [name for name in tracked if not (package / name.removeprefix("mmvto_fast/")).exists()]
    assert not missing, f"not installed: {missing}"
    fused = json.loads(run(python.with_name("mmvto-fast"), *_COMPARE.split()).splitlines()[-1])
    assert fused["backends"]["norm"] != "reference"
    assert fused["loss_gap"] <= _LARGEST_LOSS_GAP, fused
    return f"torch {fused['torch']}, triton {fused['triton']}, CUDA kernels for {architectures}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--work", type=Path, required=True, help="the folder for the environments and the builds")
    options = parser.parse_args()
    cases, work = options.cases or CASES, options.work.resolve()
    if unknown := [case for case in cases if case not in CASES]:
        parser.error(f"unknown case {unknown[0]!r}; the cases are {', '.join(CASES)}")
    if work.is_relative_to(ROOT.resolve()):
        parser.error(f"{work} is inside the checkout, which would prove less")

    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        clone = Path(scratch, "clone")
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        for case in cases:
            source, with_nvcc, folder = case.partition("-")[0], case.endswith("-with-nvcc"), Path(scratch, case)
            folder.mkdir()
            run = runner(folder, with_nvcc)
            versions = (NEWEST_TORCH, OLDEST_TORCH) if source == "wheel" else (NEWEST_TORCH,)
            pythons = [python_with(torch, work, run) for torch in versions]
            target = installable(source, clone, folder, pythons[0], run)
            for python in pythons:
                print(f"{case}: passed on {check(python, target, clone, with_nvcc, run)}", flush=True)


if __name__ == "__main__":
    main()
