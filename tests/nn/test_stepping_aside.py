"""The fused path computes the user's model, or steps aside: patches, unusual weights, and hooks that come and go."""

import copy
import functools
import subprocess
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmvto_fast as mf
from tests.model.common import assert_same, mixed_batch, random_model, results
from tests.nn import twins as t

resnet = pytest.importorskip("diffusers.models.resnet")


def sequence():
    layers = nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(8, 8, 3, padding=1)
    return nn.Sequential(*layers), [t.randn(2, 8, 6, 6)]


def block():
    return resnet.ResnetBlock2D(in_channels=8, out_channels=16, groups=2, temb_channels=4), [
        t.randn(2, 8, 6, 6),
        t.randn(2, 4),
    ]


every_model = pytest.mark.parametrize("build", [sequence, block])
PATCHES = [
    *((kind, "forward") for kind in (nn.Conv2d, nn.GroupNorm, nn.SiLU, nn.Dropout)),
    (nn.Conv2d, "_conv_forward"),
    *((F, name) for name in ("conv2d", "group_norm", "silu")),
]


def bend(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs).sin()))


def wrap_sideways(conv, x, weight, bias):
    return F.conv2d(torch.cat([x[..., -1:], x, x[..., :1]], -1), weight, bias, padding=(1, 0))


def is_fused(model, inputs):
    return (
        t.ops_run(model, *inputs)["native_group_norm"] == 0 and t.saved_bytes(model, *inputs) < 3.5 * inputs[0].nbytes
    )


@every_model
@pytest.mark.parametrize(("owner", "name"), [*PATCHES, (nn.Sequential, "forward")])
@pytest.mark.parametrize("patched_first", [True, False])
def test_a_patched_class_or_function_runs(monkeypatch, build, owner, name, patched_first):
    model, inputs = build()
    plain, fused = t.twins(model)
    with monkeypatch.context() as patch:
        bend(patch, owner, name)
        fused = mf.accelerate(copy.deepcopy(plain)) if patched_first else fused
        t.assert_twins_agree(plain, fused, *inputs)
    assert is_fused(fused, inputs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *PATCHES[:2],
        *PATCHES[4:6],
        *((kind, "forward") for kind in (nn.Linear, nn.ConvTranspose2d, mf.nn.ResBlock, mf.nn.DiTBlock)),
    ],
)
def test_the_udit_runs_them_too(monkeypatch, owner, name):
    bend(monkeypatch, owner, name)
    assert_same(
        results(random_model(), *mixed_batch((2,))),
        results(random_model("reference").double(), *mixed_batch((2,))),
        1e-4,
    )


def test_a_patch_from_before_the_import_runs():
    script = """
import functools, torch
from torch import nn
forward = nn.Conv2d.forward
nn.Conv2d.forward = functools.wraps(forward)(lambda self, x: forward(self, x).sin())
import mmvto_fast as mf
model, x = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 1)), 9 * torch.randn(1, 8, 4, 4)
torch.testing.assert_close(model(x), mf.accelerate(model)(x))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("build", [sequence, block, lambda: (mf.nn.NormConv(2, 8, 8), sequence()[1])])
@pytest.mark.parametrize("patched_first", [True, False])
def test_seamless_tiling_on_an_instance_runs(build, patched_first):
    model, inputs = build()
    plain, fused = t.twins(model)
    if isinstance(plain, mf.nn.NormConv):
        plain.configure(backend="reference")
    fused = copy.deepcopy(plain) if patched_first else fused
    for conv in (*plain.modules(), *fused.modules()):
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
            conv._conv_forward = types.MethodType(wrap_sideways, conv)
    t.assert_twins_agree(plain, mf.accelerate(fused), *inputs)


@every_model
@pytest.mark.parametrize("removed_first", [True, False])
def test_a_module_fuses_again_once_a_hook_that_replaced_its_forward_is_removed(build, removed_first):
    """Hugging Face's hooks put the bound method back on the instance."""
    model, inputs = build()
    plain, fused = t.twins(model)
    fused = copy.deepcopy(plain) if removed_first else fused
    for module in fused.modules():
        module.forward = module.forward
    assert is_fused(mf.accelerate(fused) if removed_first else fused, inputs)
    t.assert_twins_agree(plain, fused, *inputs)


@every_model
def test_frozen_fp8_weights_under_autocast(build):
    model, inputs = build()
    plain, fused = t.twins(model)
    for layer in (*plain.modules(), *fused.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.requires_grad_(False).to(torch.float8_e4m3fn)
    got, want = (t.results(one, *inputs, autocast=torch.bfloat16) for one in (fused, plain))
    t.assert_agree(got, want, limit=2e-2)


def test_a_weight_that_is_computed_on_each_call():
    model, inputs = block()
    plain, fused = t.twins(model)
    for one in (plain, fused):
        nn.utils.parametrizations.weight_norm(one.conv2)
    t.assert_twins_agree(plain, fused, *inputs)


def test_compiling_needs_no_more_graphs_than_without_it():
    def graphs(model):
        torch.compiler.reset()
        seen = []
        model.compile(backend=lambda graph, _: seen.append(graph) or graph.forward, dynamic=True, fullgraph=True)
        with torch.no_grad():
            for height in (10, 200):
                model(t.randn(2, 8, height, 36).bfloat16(), t.randn(2, 4).bfloat16())
        return len(seen)

    plain, fused = (one.bfloat16() for one in t.twins(block()[0]))
    assert graphs(mf.accelerate(fused, backend="library")) == graphs(plain) == 1
