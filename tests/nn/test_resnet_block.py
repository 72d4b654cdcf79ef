"""`accelerate` on one of diffusers' `ResnetBlock2D`, in each of its settings."""

import copy
import inspect
import logging
import pickle
import textwrap

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode

from mmvto_fast import accelerate
from mmvto_fast.ops import dispatch
from tests.nn import twins as t
from tests.support.devices import backends

resnet = pytest.importorskip("diffusers.models.resnet")
MODES = {
    "default": {"temb_channels": 12},
    "scale_shift": {"temb_channels": 12, "time_embedding_norm": "scale_shift"},
    "no embedding": {"temb_channels": None},
}
every_mode = pytest.mark.parametrize("mode", MODES)


def block(mode="scale_shift", **options):
    return resnet.ResnetBlock2D(**{"in_channels": 8, "out_channels": 16, "groups": 2} | MODES[mode] | options)


def inputs(mode="scale_shift", memory_format="contiguous", batch=2, size=(8, 6)):
    return t.randn(batch, 8, *size, memory_format=memory_format), None if mode == "no embedding" else t.randn(batch, 12)


@settings(max_examples=100)
@given(
    mode=st.sampled_from(list(MODES)),
    options=st.fixed_dictionaries(
        {},
        optional={
            "out_channels": st.just(8),
            "groups_out": st.just(1),
            "dropout": st.just(0.3),
            "skip_time_act": st.just(True),
            "output_scale_factor": st.just(1.5),
            "conv_shortcut_bias": st.just(False),
            "kernel": st.sampled_from(["fir", "sde_vp"]),
        },
    ),
    resampling=st.sampled_from([{}, {}, {"up": True}, {"down": True}]),
    formats=st.tuples(*[st.sampled_from(list(t.FORMATS))] * 2),
    training=st.booleans(),
)
@pytest.mark.usefixtures("poisoned_outputs")
def test_any_block_keeps_its_results_and_their_format(mode, options, resampling, formats, training):
    torch.manual_seed(0)
    plain, fused = t.twins(block(mode, **options, **resampling).train(training).to(memory_format=t.FORMATS[formats[0]]))
    t.assert_twins_agree(plain, fused, *inputs(mode, formats[1]))
    assert [name for name, p in fused.named_parameters() if p.grad.stride() != p.stride()] == []
    assert t.ops_run(fused, *inputs(mode))["native_group_norm"] == 0


@every_mode
@pytest.mark.usefixtures("library_convs")
def test_the_map_meets_two_norms_three_convs_and_one_sum_and_two_maps_are_kept(mode):
    fused, (x, temb) = t.twins(block(mode).to(memory_format=torch.channels_last))[1], inputs(mode, "channels_last")
    ops = t.ops_run(fused, x, temb)
    assert [ops[name] for name in ("norm_forward", "library_conv", "add_forward")] == [2, 3, 1]
    assert ops["silu"] == (temb is not None)
    assert not any(ops[name] for name in ("clone", "copy_", "_to_copy", "mul", "div"))
    assert 3 * x.nbytes <= t.saved_bytes(fused, x, temb) < 3.5 * x.nbytes  # x, and `hidden` of twice its width


@pytest.mark.parametrize("backend", backends("triton", "cuda"))
def test_named_backends(backend):
    plain, fused = t.twins(block())
    t.assert_twins_agree(plain, accelerate(fused, backend=backend), *inputs())


@pytest.mark.parametrize("mode", ["default", "scale_shift"])
@pytest.mark.parametrize("memory_format", t.FORMATS)
@pytest.mark.parametrize("out_channels", [8, 16])
@pytest.mark.parametrize("autocast", [torch.bfloat16, None], ids=["autocast", "bf16 weights"])
@pytest.mark.parametrize("size", [(8, 6), (48, 32)], ids=["in its own format", "large enough to go channels-last"])
def test_in_bf16_it_is_as_exact_as_pytorch(mode, memory_format, out_channels, autocast, size):
    models = [
        m.to(torch.float32 if autocast else torch.bfloat16) for m in t.twins(block(mode, out_channels=out_channels))
    ]
    operands = [x.bfloat16() for x in inputs(mode, memory_format, size=size)]
    t.assert_as_exact_as_pytorch(*models, operands, torch.bfloat16, autocast)


@pytest.mark.parametrize(("size", "goes_channels_last"), [((8, 6), False), ((48, 32), True)])
def test_on_a_cpu_only_a_large_map_has_the_weights_transposed_for_it(size, goes_channels_last):
    def runs_channels_last(model, x):
        return model.norm1.conv_after(model.conv1, x, model.norm1.settings_for(x)).channels_last

    x, model = torch.zeros(2, 8, *size, dtype=torch.bfloat16), accelerate(block(), backend="library")
    assert not runs_channels_last(model, x.float())
    assert runs_channels_last(model.bfloat16(), x) == goes_channels_last
    assert runs_channels_last(model.to(memory_format=torch.channels_last), x)


@pytest.mark.parametrize("options", [{}, {"out_channels": 8}, {"up": True}, {"dropout": 0.1}])
@pytest.mark.parametrize("hooked", ["", "conv1", "conv2", "norm2"])
@torch.no_grad()
def test_on_a_card_results_and_hooks_keep_their_dtypes_and_formats(monkeypatch, options, hooked):
    def seen(model, dtype, memory_format):
        kinds = []
        hook = model.get_submodule(hooked).register_forward_hook(lambda _, args, y: kinds.extend((args[0], y)))
        x = torch.empty((2, 8, 8, 6), dtype=dtype, device="cuda", memory_format=memory_format)
        kinds.append(model(x, torch.empty((2, 12), dtype=torch.bfloat16, device="cuda")))
        hook.remove()
        return [(x.dtype, x.stride()) for x in kinds]

    monkeypatch.setattr(dispatch, "architecture_name", lambda device: "sm_90")
    models = t.twins(block(**options))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)  # or autocast switches itself off
        autocast = torch.autocast("cuda", torch.float16)
    with FakeTensorMode():
        for model in models:
            model.load_state_dict(
                {n: torch.empty(p.shape, device="cuda") for n, p in model.named_parameters()}, True, True
            )
        with autocast:
            assert torch.is_autocast_enabled("cuda")
            for case in ((torch.float16, torch.contiguous_format), (torch.float32, torch.channels_last)):
                assert seen(models[1], *case) == seen(models[0], *case)


@pytest.mark.parametrize(
    "name", ["norm1", "nonlinearity", "conv1", "time_emb_proj", "dropout", "conv2", "conv_shortcut"]
)
@pytest.mark.parametrize("mode", ["default", "scale_shift"])
def test_hooks_see_and_change_what_they_did(name, mode):
    models, seen = t.twins(block(mode)), ([], [])
    for model, notes in zip(models, seen, strict=True):
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, args, y, notes=notes: notes.extend((args[0], y)) or y.sin())
        module.register_full_backward_hook(lambda _, grads, grads_y, notes=notes: notes.append(grads_y[0]))
    t.assert_twins_agree(*models, *inputs(mode))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("library_convs")
def test_a_block_is_fused_again_once_its_hook_is_removed(caplog):
    model = block().to(t.DEVICE)
    with model.norm2.register_forward_hook(lambda *_: None), caplog.at_level(logging.INFO, "mmvto_fast"):
        assert t.ops_run(accelerate(model), *inputs())["add_forward"] == 0
    assert "skipped ResnetBlock2D for as long as a norm in it is hooked" in caplog.text
    assert t.ops_run(model, *inputs())["add_forward"] == 1


@pytest.mark.parametrize("trained", ["bias", "norm2", "conv1", "time_emb_proj"])
def test_frozen_weights(trained):
    models = t.twins(block("default"))
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(trained in name)
    t.assert_twins_agree(*models, *inputs())


def test_unusual_calls_act_as_they_did():
    (plain, fused), (x, temb) = t.twins(block()), inputs()
    for case in ((x, temb[:1]), (x[:1], temb), inputs(batch=0)):
        torch.testing.assert_close(fused(*case), plain(*case))
    torch.testing.assert_close(fused(input_tensor=x, temb=temb).mul_(2), plain(x, temb) * 2)
    t.assert_twins_agree(*t.twins(block(up=True)), *inputs(memory_format="channels_last", batch=64))
    t.assert_twins_agree(*t.twins(block(non_linearity="mish")), x, temb)
    t.assert_twins_agree(plain.double(), fused.double(), x, temb)
    with pytest.warns(FutureWarning, match="`scale` argument is deprecated"):
        fused(x.double(), temb.double(), scale=1.0)


def test_a_misshapen_block_raises_before_a_kernel_reads_past_a_tensor():
    fused = t.twins(block())[1]
    with pytest.raises(ValueError, match=r"weight must have shape \[10\]"):
        fused(t.randn(2, 10, 4, 4), t.randn(2, 12))
    fused.conv2 = nn.Conv2d(16, 4, 3, padding=1, bias=False, device=t.DEVICE)
    with pytest.raises(ValueError, match="must have shape"):
        fused(*inputs())


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_it_compiles_whole(compiler):
    torch.compiler.reset()
    plain, fused = t.twins(block())
    fused.compile(fullgraph=True, backend=compiler)
    t.assert_twins_agree(plain, fused, *inputs())


def test_an_unknown_subclass_keeps_its_forward(caplog):
    class Mine(resnet.ResnetBlock2D):
        pass

    with caplog.at_level(logging.INFO, "mmvto_fast"):
        assert type(accelerate(Mine(in_channels=8, groups=2))) is Mine
    assert "skipped Mine, an unknown subclass of ResnetBlock2D" in caplog.text


def rewrite(monkeypatch, old, new):
    """Make another version of diffusers, by one edit of the installed one."""
    source = textwrap.dedent(inspect.getsource(resnet.ResnetBlock2D.forward))
    assert old in source
    names = dict(vars(resnet))
    exec(source.replace(old, new), names)
    monkeypatch.setattr(resnet.ResnetBlock2D, "forward", names["forward"])


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(1 + time_scale)", "time_scale", "another formula"),
        ("time_scale, time_shift =", "time_shift, time_scale =", "another formula"),
        (
            "self.dropout(hidden_states)",
            "self.dropout(hidden_states) if self.training else hidden_states * 2",
            "another",
        ),
        ("self.dropout(hidden_states)", "hidden_states.clamp(-9, 9)", "uses `clamp`"),
        ("self.dropout(hidden_states)", "torch.tanh(hidden_states)", "calls `tanh`"),
        ("self.dropout(", "getattr(self, 'extra', self.dropout)(", "uses `extra`"),
        (">= 64", ">= 8", "branches on the batch size"),
        ("output_tensor = (", "self.last = output_tensor = (", "sets `last`"),
        ("temb: torch.Tensor,", "temb=None,", "takes other arguments"),
    ],
)
def test_another_version_is_skipped_with_a_warning(monkeypatch, caplog, old, new, reason):
    stored = pickle.dumps(accelerate(block()))
    rewrite(monkeypatch, old, new)
    plain, fused = t.twins(block())
    assert type(fused) is type(pickle.loads(stored)) is resnet.ResnetBlock2D
    assert [(record.levelname, reason in record.message) for record in caplog.records] == [("WARNING", True)]
    t.assert_twins_agree(plain, fused, *inputs())


@pytest.mark.usefixtures("library_convs")
def test_a_version_that_only_copies_less_is_fused(monkeypatch):
    rewrite(monkeypatch, "input_tensor.contiguous()", "input_tensor")
    assert t.ops_run(t.twins(block())[1], *inputs())["add_forward"] == 1


def test_a_forward_that_is_patched_afterwards_runs(monkeypatch):
    plain, fused = t.twins(block())
    rewrite(monkeypatch, "(1 + time_scale)", "time_scale")
    t.assert_twins_agree(plain, fused, *inputs())
    t.assert_twins_agree(plain, copy.deepcopy(fused), *inputs())
