import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
# Each may import those after it.
LAYERS = (
    *("cli", "labelling", "evaluation", "training", "tryon", "annotation", "bench"),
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


def private_torch_names(source):
    """Dotted names under `torch`, and attributes of other objects that PyTorch's own classes keep private."""
    kinds = (
        torch.nn.Conv2d(1, 1, 1),
        torch.empty(0),
        torch.library.Library,
        torch.optim.Optimizer,
        torch.autograd.forward_ad,
    )
    attributes = {name for kind in kinds for name in dir(kind) if re.match(r"_[^_]", name)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            names = [ast.unparse(node)]
            yield from names * (node.attr in attributes and ast.unparse(node.value) != "self")
        else:
            continue
        yield from (name for name in names if re.match(r"(torch|nn|F|dist)(\.\w+)*\._[^_]", name))


@pytest.mark.parametrize(
    "line",
    ["import torch._dynamo", "from torch.utils import _pytree", "torch._C.f()", "layer._forward_hooks", "x._version"],
)
def test_a_private_torch_name_is_recognised(line):
    assert list(private_torch_names(line))


def test_private_torch_names_are_in_one_file():
    files = [file for folder in ("mmvto_fast", "kernels") for file in (ROOT / folder).rglob("*.py")]
    sources = {file: file.read_text() for file in files if file.name != "torch_internals.py"}
    found = [(file.name, name) for file, source in sources.items() for name in private_torch_names(source)]
    assert found == []
