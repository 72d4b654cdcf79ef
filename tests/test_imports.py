import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import those after it.
LAYERS = (
    *("cli", "labelling", "evaluation", "training", "tryon", "doctor", "bench"),
    *("data", "diffusion", "patching", "model", "nn", "ops", "kernels"),
)


def test_importing_the_package_pulls_in_nothing_heavy():
    script = (
        "import sys, torch; before = set(sys.modules); import mmvto_fast;"
        "print(torch.cuda.is_initialized(), *set(sys.modules) - before)"
    )
    initialized, *modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert initialized == "False"
    assert "mmvto_fast.ops.norm.api" in modules
    heavy = ("triton", "flash_attn", "PIL", "typer", "torch._dynamo", "mmvto_fast.training", "mmvto_fast.data")
    assert [module for module in modules if module.startswith(heavy)] == []


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_one_way(layer):
    above = [f"mmvto_fast.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    files = list((ROOT / "mmvto_fast" / layer).rglob("*.py"))
    assert files
    imports = [
        line.split()[1]
        for file in files
        for line in file.read_text().splitlines()
        if line.lstrip().startswith("from mmvto")
    ]
    assert [module for module in imports if module.startswith(tuple(above))] == []
