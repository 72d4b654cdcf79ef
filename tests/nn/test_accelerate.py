"""`accelerate` on models of plain PyTorch modules, and on our own."""

import copy
import io
import logging
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

from mmvto_fast import accelerate
from mmvto_fast.nn import FiLMGroupNorm, ResBlock
from tests.model.common import assert_same, mixed_batch, random_model
from tests.model.common import results as udit_results
from tests.nn.twins import FORMATS, assert_same_kind, assert_twins_agree, ops_run, randn, saved_bytes, twins

LAYERS = {
    "norm": lambda: nn.GroupNorm(2, 8),
    "bare norm": lambda: nn.GroupNorm(1, 8, eps=0.1, affine=False),
    "silu": nn.SiLU,
    "silu in place": lambda: nn.SiLU(inplace=True),
    "tanh": nn.Tanh,
    "dropout": lambda: nn.Dropout(0.2),
    "idle dropout": lambda: nn.Dropout(0.0),
    "conv": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "same conv": lambda: nn.Conv2d(8, 8, 3, padding="same", bias=False),
    "1×1 conv": lambda: nn.Conv2d(8, 8, 1),
    "grouped conv": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=2),
    "reflecting conv": lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    "halving conv": lambda: nn.Conv2d(8, 8, 2, stride=2),
}


def sequence(*names):
    return nn.Sequential(*(LAYERS[name]() for name in names or ("conv", "norm", "silu", "conv", "norm", "silu")))


@given(
    patterns=st.lists(
        st.tuples(
            st.sampled_from(["norm", "bare norm"]),
            st.sampled_from(["silu", "silu in place", "tanh"]),
            st.sampled_from([(), ("dropout",), ("idle dropout",)]),
            st.sampled_from([name for name in LAYERS if "conv" in name]),
        ),
        min_size=1,
        max_size=2,
    ),
    formats=st.tuples(*[st.sampled_from(list(FORMATS))] * 2),
)
def test_any_sequence_keeps_its_results_and_their_format(patterns, formats):
    torch.manual_seed(0)
    model = sequence(*(name for norm, act, dropout, conv in patterns for name in (norm, act, *dropout, conv)))
    assert_twins_agree(
        *twins(model.to(memory_format=FORMATS[formats[0]])), randn(2, 8, 13, 11, memory_format=formats[1])
    )


@pytest.mark.parametrize("shape", [(5, 8), (2, 8, 9), (2, 8, 4, 5), (2, 8, 3, 4, 5)])
@pytest.mark.parametrize("names", [("norm",), ("norm", "silu")])
def test_a_norm_keeps_pytorchs_format_for_any_rank(shape, names):
    x = randn(*shape)
    for laid_out in (x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.transpose(0, 1).contiguous().transpose(0, 1)):
        assert_twins_agree(*twins(sequence(*names)), laid_out)


def test_the_patterns_are_really_fused():
    plain, fused = twins(sequence("norm", "silu", "idle dropout", "conv", "norm", "silu"))
    x = randn(2, 8, 16, 16).requires_grad_()
    ops = ops_run(fused, x)
    assert (ops["norm_forward"], ops["native_group_norm"], ops["silu"]) == (2, 0, 0)
    assert [saved_bytes(model, x) // x.nbytes for model in (plain, fused)] == [5, 2]


def test_the_model_is_the_same_in_all_but_its_classes():
    shared = nn.GroupNorm(2, 8)
    model = nn.Sequential(OrderedDict(a=shared, b=nn.SiLU(), c=nn.Sequential(shared, nn.Tanh()).eval()))
    shared.bias.requires_grad_(False)

    def facts():
        modules = [(name, id(m), m.training) for name, m in model.named_modules(remove_duplicate=False)]
        return modules, [(key, id(p), p.requires_grad) for key, p in model.state_dict(keep_vars=True).items()]

    before, plain = facts(), copy.deepcopy(model)
    assert accelerate(model) is model
    classes = [type(module) for module in model.modules()]
    assert [type(module) for module in accelerate(model).modules()] == classes
    assert facts() == before
    assert isinstance(model, nn.Sequential)
    assert isinstance(shared, nn.GroupNorm)
    assert isinstance(shared, FiLMGroupNorm)
    x = torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(model(x), plain(x))  # the shared norm gains no SiLU where none follows it
    torch.testing.assert_close(shared(input=x), plain.a(input=x))


def test_indices_slices_and_later_edits():
    (plain, fused), x = twins(sequence()), randn(2, 8, 6, 6)
    for index in (1, 2, slice(2), slice(1, 3), slice(2, None), slice(None, None, -1)):
        torch.testing.assert_close(fused[index](x), plain[index](x))
    for model in (plain, fused):
        model.insert(2, nn.Tanh())
        model[-1] = nn.ReLU()
    assert_twins_agree(plain, fused, x)


@pytest.mark.parametrize("index", range(1, 6))
@pytest.mark.parametrize("hooked_first", [True, False])
def test_hooks_see_and_change_what_they_did(index, hooked_first):
    plain = twins(sequence())[0]
    fused, seen = copy.deepcopy(plain), {}
    if not hooked_first:
        accelerate(fused)
    for model in (plain, fused):
        notes = seen[model] = []
        model[index].register_forward_hook(lambda _, args, y, notes=notes: notes.extend((args[0], y)) or y.sin())
    assert_twins_agree(
        plain, accelerate(fused) if hooked_first else fused, randn(2, 8, 6, 6, memory_format="channels_last")
    )
    torch.testing.assert_close(seen[fused], seen[plain], check_stride=True)


def test_copies_and_pickles_stay_fused():
    (plain, fused), x, file = twins(sequence()), randn(2, 8, 6, 6), io.BytesIO()
    torch.save(fused, file)
    for clone in (copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert ops_run(clone, x)["norm_forward"] == 2
        assert_twins_agree(plain, clone, x)


class Tagged(torch.Tensor):
    pass


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(lambda model, x: model.double()(x.double()), id="fp64"),
        pytest.param(lambda model, x: model(x.as_subclass(Tagged)), id="subclass"),
        pytest.param(lambda model, x: torch.func.vmap(model)(x[:, None]), id="vmap"),
        pytest.param(lambda model, x: torch.func.grad(lambda x: model(x).sum())(x), id="func.grad"),
        pytest.param(tangent, id="forward mode"),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x)(x.sin()),
            id="jit.trace",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has none"),
        ),
        pytest.param(lambda model, x: torch.fx.symbolic_trace(model)(x), id="fx"),
        pytest.param(lambda model, x: torch.export.export(model, (x,)).module()(x), id="export"),
    ],
)
def test_what_the_kernels_cannot_serve_runs_as_it_did(run):
    x = randn(2, 8, 6, 6)
    want, got = (run(model, x) for model in twins(sequence()))
    assert type(got) is type(want)
    assert torch.equal(got, want)


def test_it_compiles_whole():
    torch.compiler.reset()
    plain, fused = twins(sequence())
    fused.compile(fullgraph=True, backend="aot_eager")
    assert_twins_agree(plain, fused, randn(2, 8, 6, 6))


def test_meta_tensors_and_empty_batches():
    for device, batch in (("meta", 2), ("cpu", 0)):
        want, got = (model.to(device)(torch.zeros(batch, 8, 6, 6, device=device)) for model in twins(sequence()))
        assert_same_kind(got, want)


def test_a_second_derivative_raises_until_the_reference_is_asked_for():
    def penalty(model):
        (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    (plain, fused), x = twins(sequence()), randn(2, 8, 6, 6).requires_grad_()
    with pytest.raises(RuntimeError, match='needs backend="reference"'):
        penalty(fused)
    torch.testing.assert_close(penalty(accelerate(fused, backend="reference")), penalty(plain), rtol=0, atol=0)
    assert ops_run(accelerate(fused), x)["norm_forward"] == 2


def test_the_log_names_what_was_fused_swapped_and_skipped(caplog):
    class Norm32(nn.GroupNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    class Timed(nn.Sequential):
        pass

    parts = {"pair": sequence("norm", "silu"), "own": Norm32(2, 8), "timed": Timed(*sequence("norm", "silu"))}
    model = nn.ModuleDict(parts | {"patched": nn.GroupNorm(2, 8), "block": ResBlock(8)})
    model.patched.forward = lambda x: x
    model.block.configure(backend="reference")
    with caplog.at_level(logging.INFO, "mmvto_fast"):
        accelerate(model)
        accelerate(model.pair)
    assert caplog.messages == [
        "swapped GroupNorm (2): pair.0, timed.0",
        "skipped Norm32, which may be more than a norm between casts (1): own",
        "skipped, as `forward` is replaced on the instance (1): patched",
        "fused GroupNorm and SiLU in Sequential (1): pair",
        "skipped Timed, an unknown subclass of Sequential (1): timed",
        "switched ResBlock from reference to auto (1): block",
        "found nothing to change in this FusedSequential",
    ]
    assert [type(model[name]) for name in ("own", "timed", "patched")] == [Norm32, Timed, nn.GroupNorm]


def test_a_reference_udit_becomes_the_fused_one():
    model = random_model("reference", "block")
    accelerate(nn.ModuleList([model]))
    assert {type(module) for module in model.modules() if isinstance(module, nn.GroupNorm)} == {nn.GroupNorm}
    assert_same(udit_results(model, *mixed_batch()), udit_results(random_model("auto", "block"), *mixed_batch()), 1e-6)
    assert {m.execution for m in model.modules() if hasattr(m, "execution")} == {
        random_model("auto", "block").execution
    }


def test_a_chosen_backend_is_kept():
    model = random_model("sdpa")
    model.decoder.configure(backend="reference")
    accelerate(model)
    assert [part.execution.backend for part in (model, model.dit, model.decoder)] == ["sdpa", "sdpa", "reference"]


def test_bad_arguments_are_named_and_change_nothing():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module.* got dict"):
        accelerate({})
    norm = nn.GroupNorm(2, 8)
    with pytest.raises(ValueError, match="backend must be one of"):
        accelerate(norm, backend="fast")
    assert type(norm) is nn.GroupNorm


def test_neither_it_nor_the_ops_import_anything_heavy_or_touch_cuda():
    script = """
import sys, torch, mmvto_fast as mf
from mmvto_fast import accelerate
accelerate(torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU()))(torch.randn(1, 8, 4))
mf.joined_attention(*torch.randn(3, 1, 4, 2, 8))
assert not {"diffusers", "triton", "flash_attn", "flash_attn_interface", "torch._dynamo"} & set(sys.modules)
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
