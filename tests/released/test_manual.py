"""What the manual of release 0.2.0 (1b32a50) shows and names still works. `record.py` copied both."""

import inspect
import json
import logging
import pkgutil
import re
import time
import tomllib
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from typer.main import get_command

from mmvto_fast.cli import app
from mmvto_fast.data import Procedural

ROOT, RELEASE = Path(__file__).parents[2], Path(__file__).with_name("0.2.0")
NAMES = json.loads((RELEASE / "names.json").read_text())
EXAMPLES = dict(
    re.findall(r"^# (\S+\.md)\n(.*?)(?=^# \S+\.md$|\Z)", (RELEASE / "examples.txt").read_text(), re.S | re.M)
)


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_give_finite_results(page, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.NOTSET, "mmvto_fast.accelerate")  # restores the level that an example sets
    names = {"Procedural": Procedural, "time": time}  # the fragments of data.md leave these imports to the reader
    for code in re.findall(r"```python\n(.*?)```", EXAMPLES[page], re.DOTALL):
        exec(code, names)
        tensors = [value for value in names.values() if isinstance(value, torch.Tensor)]
        assert tensors
        assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize(("name", "parameters"), NAMES["python"].items(), ids=NAMES["python"])
def test_a_python_name_takes_the_same_arguments(name, parameters):
    by_place, by_name = map(str.split, parameters.split("*"))
    signature = inspect.signature(pkgutil.resolve_name(name))
    assert list(signature.parameters)[: len(by_place)] == by_place
    signature.bind(*by_place, **dict.fromkeys(by_name))  # raises on a name that is gone, or a new one with no default


@pytest.mark.parametrize(("name", "flags"), NAMES["commands"].items(), ids=NAMES["commands"])
def test_a_command_has_the_same_options(name, flags):
    command = reduce(lambda group, word: group.commands[word], name.split()[1:], get_command(app))
    assert set(flags.split()) <= {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def test_modules_scripts_make_targets_extras_and_recipes_are_there():
    found = {
        "modules": filter(find_spec, NAMES["modules"]),
        "scripts": (f"examples/{path.name}" for path in ROOT.glob("examples/*")),
        "make": re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE),
        "extras": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"],
        "recipes": (path.stem for path in ROOT.glob("mmvto_fast/training/recipes/*.toml")),
    }
    assert {kind: set(NAMES[kind]) - set(names) for kind, names in found.items()} == {kind: set() for kind in found}
