"""The choice of backend, and the table behind `auto`."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mmvto_fast.ops import BACKENDS, auto_table, dispatch
from mmvto_fast.ops.dispatch import Family, overriding, triton_refusal

SMALL = torch.empty(8)
LARGE = torch.empty(()).expand(2**22)


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(dispatch, "instruction_set_name", lambda: "avx2")


def family_of(name, refused=()):
    """With the real family's names, of which those in `refused` refuse."""
    willing, unwilling = (SimpleNamespace(refusal=refusal) for refusal in (lambda _: None, lambda _: "it is not built"))
    return Family(name, {backend: unwilling if backend in refused else willing for backend in BACKENDS[name]})


WILLING = {name: family_of(name) for name in BACKENDS}


def auto(family, like=SMALL, form=""):
    return WILLING[family].select("auto", like, form)


@pytest.mark.parametrize(
    ("arch", "picks"),
    [
        ("cpu", ["cpu", "cpu", "sdpa"]),
        *((arch, ["triton", "triton", "sdpa"]) for arch in ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")),
    ],
)
def test_the_committed_table(monkeypatch, arch, picks):
    monkeypatch.setattr(dispatch, "architecture_name", lambda device: arch)
    assert [auto(family) for family in ("norm", "tokens", "attention")] == picks


@pytest.mark.parametrize(("isa", "pick"), [("avx512_bf16", "cpu"), ("amx_bf16", "sdpa"), ("other", "sdpa")])
def test_our_cpu_attention_is_the_default_only_where_it_has_won(monkeypatch, isa, pick):
    monkeypatch.setattr(dispatch, "instruction_set_name", lambda: isa)
    assert auto("attention") == pick
    assert auto("attention", SMALL.to("meta")) == "sdpa"


def test_auto_takes_the_first_backend_that_does_not_refuse():
    with overriding({"family": "norm", "backends": ["cuda", "triton"]}):
        picks = [family_of("norm", refused).select("auto", SMALL) for refused in ([], ["cuda"], ["cuda", "triton"])]
    assert picks == ["cuda", "triton", "reference"]


def test_a_named_backend_runs_or_says_why_not():
    assert WILLING["norm"].select("triton", SMALL) == "triton"
    assert family_of("norm", ["reference"]).select("reference", SMALL) == "reference"
    with pytest.raises(ValueError, match="backend 'cuda' cannot serve this call: it is not built"):
        family_of("norm", ["cuda"]).select("cuda", SMALL)
    with pytest.raises(ValueError, match="backend must be one of auto, reference, cpu, triton, got 'sdpa'"):
        WILLING["tokens"].select("sdpa", SMALL)


def test_an_override_applies_only_where_all_its_conditions_hold():
    rule = {"family": "attention", "arch": "c?u", "dtype": "float32", "form": "joined", "size": "large"}
    with overriding(rule | {"backends": ["triton"]}):
        assert auto("attention", LARGE, "joined") == "triton"
        assert auto("attention", SMALL, "joined") == "sdpa"
        assert auto("attention", LARGE, "concat") == "sdpa"
        assert auto("attention", LARGE.half(), "joined") == "sdpa"
        assert auto("attention", LARGE.to("meta"), "joined") == "sdpa"
        assert auto("norm", LARGE, "joined") == "cpu"
    assert auto("attention", LARGE, "joined") == "sdpa"


def test_the_choice_is_traced_without_a_graph_break():
    def pick(x):
        return x + (auto("norm", x) == "triton") * (auto("attention", x) == "sdpa")

    with overriding({"family": "norm", "size": "large", "backends": ["triton"]}):
        compiled = torch.compile(pick, fullgraph=True, dynamic=True, backend="eager")
        assert [compiled(torch.zeros(size))[0].item() for size in (8, 2**22, 9)] == [0, 1, 0]


def test_a_misspelt_backend_in_the_table_is_named():
    with overriding({"backends": ["tritn"]}), pytest.raises(ValueError, match=r"auto table must be one of .* 'tritn'"):
        auto("norm")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the auto table"),
        ("[{", "cannot read the auto table"),
        ('{"backends": []}', "must be a list of rules"),
        ('[{"backend": ["sdpa"]}]', "has the key 'backend'; expected any of family, arch"),
        ('[{"backends": "sdpa"}]', "'backends' must be a list, got 'sdpa'"),
        ('[{"arch": 90}]', "'arch' must be a str, got 90"),
    ],
)
def test_a_malformed_table_is_named(tmp_path, text, message):
    path = tmp_path / "table.json"
    if text is not None:
        path.write_text(text)
    with pytest.raises(ValueError, match=message):
        auto_table.read_rules(path)


def test_the_environment_variable_names_a_table(tmp_path):
    path = tmp_path / "table.json"
    path.write_text(json.dumps([{"family": "attention", "backends": ["reference"]}]))
    script = """
import torch
from mmvto_fast.ops.attention import attention_backend
assert attention_backend(torch.empty(1, 1, 1, 8)) == "reference"
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {auto_table.OVERRIDE_VARIABLE: str(path)}
    )


def test_triton_takes_cpu_tensors_only_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert triton_refusal(SMALL) is None
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "TRITON_INTERPRET=1" in triton_refusal(SMALL)
    assert triton_refusal(SimpleNamespace(is_cuda=True)) is None
