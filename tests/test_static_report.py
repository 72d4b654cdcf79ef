"""Every kernel compiles for real cards with no spill, no narrow loads and no fp64 arithmetic."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.static.built_cuda import missing
from benchmarks.static.machine_code import read_listing
from benchmarks.static.report import ARCHITECTURES, Row

ROOT = Path(__file__).parents[1]
FAMILIES = sorted(path.stem.removesuffix("_kernels") for path in ROOT.glob("benchmarks/static/*_kernels.py"))
CUDA_FAMILIES = [family for family in FAMILIES if family.startswith("cuda_")]
# Hopper, and a consumer card with little shared memory. Each further one costs over a minute of compiling.
ALWAYS_COMPILED = (90,)


def report(families, architectures, *flags):
    # A process of its own, because this one has Triton in interpreter mode.
    options = [*(f"--family={family}" for family in families), *(f"--arch={arch}" for arch in architectures)]
    command = [sys.executable, "-m", "benchmarks.static", "--json", *options, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert {row["arch"] for row in rows} == set(architectures), result.stderr
    return rows


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.large] * (arch not in ALWAYS_COMPILED)) for arch in ARCHITECTURES]
)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in CUDA_FAMILIES])
def test_triton_kernels_compile_without_faults(family, arch, request):
    rows = report([family], [arch], *([] if request.config.getoption("--large") else ["--quick"]))
    assert [row for row in rows if row["faults"]] == []
    if family == "conv":  # each layer is launched at several batch and map sizes, and none may compile anew
        counts = Counter((row["case"], row["code"]["kernel"]) for row in rows)
        assert all(count <= 1 + ("conv_round" in kernel) for (_, kernel), count in counts.items())  # x's and grad_y's


def test_a_first_pass_compiles_few_kernels_and_another_batch_or_outfit_none():
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.static.launches"], cwd=ROOT, text=True)
    first, *later = (json.loads(line)["compiled"] for line in output.splitlines())
    assert 0 < first <= 60
    assert set(later) == {0}


def test_the_built_cuda_kernels_have_no_faults():
    built = [arch for arch in ARCHITECTURES if not missing(arch)]
    if not built:
        pytest.skip(missing(ARCHITECTURES[0]))
    rows = report(CUDA_FAMILIES, built)
    assert [row for row in rows if row["faults"]] == []
    on_tensor_cores = {row["code"]["kernel"].partition("<")[0] for row in rows if row["code"]["matrix_instruction"]}
    convs = {"convolve_kernel", "weight_gradient_kernel"} if 90 in built else set()
    assert on_tensor_cores == {"forward_kernel", "key_gradient_kernel", "query_gradient_kernel", *convs}


LISTING = """
Function f:
 REG:255 STACK:{stack} SHARED:0
Function : f
 /*0000*/ {load} [R0], [R2.64] ;
 /*0010*/ LDG.E.U8 R4, [R6.64] ;
 /*0020*/ @P0 BRA 0x10 &req={{0}} ?trans5;
 /*0030*/ HMMA.16816.F32.BF16 R8, R12, R16, R8 ;
 /*0040*/ @P1 BRA 0x0 ;
"""


def test_a_product_loop_is_judged_and_the_table_loop_inside_it_is_not():
    def row(stack=0, load="LDGSTS.E.128"):
        [code] = read_listing(LISTING.format(stack=stack, load=load))
        return Row(90, "cuda", "", code, 2**17, needs_matrix_instructions=True, needs_warpgroups_on_hopper=False)

    assert row().faults() == []
    assert row(stack=8, load="LDGSTS.E.64").faults() == ["spills", "narrow loads"]
    strict = replace(row(), needs_warpgroups_on_hopper=True, most_shared_bytes=99 * 1024)
    assert strict.faults() == ["too much shared memory", "no tensor cores"]
