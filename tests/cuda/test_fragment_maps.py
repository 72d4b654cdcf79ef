"""The emulator's tensor-core twins, and the wrappers that they stand for, against CUTLASS.

The kernels and the twins were both written from the PTX manual, and so could share a misreading of it.
"""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import triton

from tests.cuda.emulator.build import COMPILER, CSRC, server
from tests.cuda.emulator.client import Address

HERE = Path(__file__).parent
CUTLASS = importlib.util.find_spec("cutlass_library")
NVCC = shutil.which("nvcc")
FUNCTIONS = ("bfloat16", "float16", "plain", "transposed")  # of instruction_server.cpp

pytestmark = [
    pytest.mark.xdist_group("cuda_emulator"),
    pytest.mark.skipif(not CUTLASS, reason="needs CUTLASS's headers: pip install --no-deps nvidia-cutlass"),
    pytest.mark.skipif(not NVCC, reason="needs nvcc"),
]


def nvcc(*arguments):
    headers = Path(CUTLASS.origin).parent / "source/include"
    subprocess.run([NVCC, "-std=c++17", "-ccbin", COMPILER, "-I", headers, "-I", CSRC, *arguments], check=True)


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """By name, [lane, value]: the index in a column-major matrix, which for b is the transpose."""
    program = tmp_path_factory.mktemp("cutlass") / "layouts"
    nvcc(HERE / "cutlass_layouts.cpp", "-o", program)
    lines = map(str.split, subprocess.check_output([program], text=True).splitlines())
    return {name: torch.tensor([*map(int, numbers)]).view(32, -1) for name, *numbers in lines}


def run_twin(name, *registers):
    client = server((HERE / "instruction_server.cpp",), "address")
    reply = client.call(FUNCTIONS.index(name), tuple(map(Address, registers)), "ascending", -1)
    assert (reply.result, reply.error) == (0, "")
    reply.write_back()


@pytest.mark.parametrize("dtype", FUNCTIONS[:2])
def test_the_twin_of_mma_multiplies_what_cute_lays_out(places, dtype):
    def spread(matrix, operand):
        return matrix.T.flatten()[places[f"{dtype}.{operand}"]]

    a, b, c = (torch.randint(-99, 100, shape).float() for shape in ((16, 16), (16, 8), (16, 8)))  # all exact
    sums = spread(c, "c")
    run_twin(dtype, spread(a, "a").to(getattr(torch, dtype)), spread(b.T, "b").to(getattr(torch, dtype)), sums)
    assert torch.equal(sums, spread(a @ b + c, "c"))


@pytest.mark.parametrize("name", FUNCTIONS[2:])
def test_the_twin_of_ldmatrix_delivers_what_cute_expects(places, name):
    parts = torch.full((32, 8), -1, dtype=torch.int16)
    run_twin(name, places[f"{name}.source"].short(), parts)
    assert torch.equal(parts, places[f"{name}.result"].short())


def test_the_wrappers_compile_to_the_same_machine_code_as_cutes(tmp_path):
    nvcc("-arch=sm_80", "-cubin", HERE / "cutlass_instructions.cu", "-o", tmp_path / "pairs.cubin")
    listing = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "pairs.cubin"], text=True
    )
    code = {name: body.strip() for name, body in re.findall(r"Function : (\w+)(.*?)\.{10}", listing, re.DOTALL)}
    for name in (*FUNCTIONS, "copy"):
        assert re.search("HMMA|LDSM|LDGSTS", code[f"ours_{name}"])
        assert code[f"ours_{name}"] == code[f"theirs_{name}"]
