"""`explain` and `restore`, and `accelerate` on norm subclasses and LoRA."""

import copy
import logging
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmvto_fast as mf
from benchmarks import families
from tests.model.common import mixed_batch, random_model
from tests.nn import twins


def sequence(norm=nn.GroupNorm):
    return nn.Sequential(norm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1))


class Renamed(nn.GroupNorm):
    def __init__(self, groups, channels):
        super().__init__(groups, channels, eps=1e-2)


class Functional(nn.GroupNorm):
    def forward(self, input):
        return F.group_norm(input.float(), self.num_groups, self.weight.float(), self.bias.float(), self.eps).type_as(
            input
        )


@pytest.mark.parametrize("kind", [families.GroupNorm32, Renamed, Functional])
def test_a_subclass_that_is_the_plain_norm_is_fused(kind):
    (plain, fused), x = twins.twins(sequence(kind)), twins.randn(2, 8, 16, 16).requires_grad_()
    twins.assert_twins_agree(plain, fused, x)
    assert isinstance(fused[0], kind)
    for model in (fused, pickle.loads(pickle.dumps(fused))):
        assert twins.saved_bytes(model, x) // x.nbytes == 1
    assert type(mf.restore(fused)[0]) is kind


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: nn.GroupNorm.forward(self, x.float()).type(x.dtype) * 2,
        lambda self, x: nn.GroupNorm.forward(self, x.half().float()).type(x.dtype),
        lambda self, x: nn.GroupNorm.forward(self, x if x.dim() == 4 else x.flip(1)).type(x.dtype),
        lambda self, x: (nn.GroupNorm.forward(self, x) if self.training else x).type(x.dtype),
        lambda self, x: F.group_norm(x, 1, self.weight, self.bias, self.eps).type(x.dtype),
        lambda self, x: F.group_norm(x, self.num_groups, self.bias, self.weight, self.eps).type(x.dtype),
        lambda self, x: nn.GroupNorm.forward(self, x.float()),
    ],
)
def test_any_other_subclass_is_left_alone(forward, caplog):
    kind = type("Other", (nn.GroupNorm,), {"forward": forward})
    assert type(mf.accelerate(sequence(kind))[0]) is kind
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "accelerate changed nothing" in caplog.text


def test_a_subclass_that_is_patched_later_runs_its_patch(monkeypatch):
    plain, fused = twins.twins(sequence(Functional))
    monkeypatch.setattr(Functional, "forward", lambda self, x: x * self.weight.sum() + self.bias.sum())
    twins.assert_twins_agree(plain, fused, twins.randn(2, 8, 6, 6))


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"lora_dropout": 0.5}], ids=str)
def test_a_lora_conv_s_base_is_fused(options):
    peft = pytest.importorskip("peft")
    model = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["2"], **options), sequence()
    )
    (plain, fused), x = twins.twins(model), twins.randn(2, 8, 32, 32).requires_grad_()
    twins.assert_twins_agree(plain, fused, x)
    assert (twins.saved_bytes(fused, x) < 1.5 * x.nbytes) == (not options)
    for change in (lambda layer: layer.merge(), lambda layer: layer.enable_adapters(False)):
        for each in (plain, fused):
            change(each[2])
        torch.testing.assert_close(twins.output_of(fused, x), twins.output_of(plain, x))


def test_what_will_not_run_fused_is_not_reported_as_fused(caplog):
    hooked = sequence()
    hooked[1].register_forward_hook(lambda *_: None)
    with caplog.at_level(logging.INFO, "mmvto_fast"):
        mf.accelerate(nn.ModuleList([hooked, sequence().double()]))
    assert not [message for message in caplog.messages if message.startswith("fused")]


def test_a_restored_model_pickles_as_it_did():
    resnet = pytest.importorskip("diffusers.models.resnet")
    model = nn.ModuleList([sequence(), sequence(families.GroupNorm32), resnet.ResnetBlock2D(in_channels=32)])
    before = [(type(module), sorted(vars(module))) for module in model.modules()]
    assert mf.restore(mf.accelerate(mf.accelerate(model, quantize="saved"))) is model
    assert [(type(module), sorted(vars(module))) for module in model.modules()] == before
    assert b"mmvto_fast" not in pickle.dumps(model)


def test_our_own_modules_get_their_settings_back():
    model = random_model("reference", "block")
    before = model.execution
    mf.restore(mf.accelerate(mf.accelerate(model), quantize="all"))
    assert {module.execution for module in model.modules() if hasattr(module, "execution")} == {before}


def test_a_class_that_was_changed_again_is_refused_and_nothing_changes():
    model = mf.accelerate(nn.ModuleList([sequence(), sequence()]))
    model[1].__class__ = type("Sharded", (type(model[1]),), {})
    with pytest.raises(ValueError, match="cannot restore a Sharded"):
        mf.restore(model)
    assert type(model[0]) is not nn.Sequential


def test_explain_tells_the_fused_from_the_rest_and_counts_the_bytes():
    plain, fused = twins.twins(families.AdmBlock(16, 16, 4))
    inputs = twins.randn(2, 16, 16, 16).requires_grad_(), twins.randn(2, 4)
    found = mf.explain(fused, *inputs)
    assert [(what, outcome.partition(";")[0], where) for what, outcome, where in found.findings] == [
        ("GroupNorm + SiLU + conv", "fused", "in_layers"),
        ("GroupNorm", "our kernel", "out_layers.0"),
    ]
    assert (found.bytes_before, found.bytes_after) == tuple(twins.saved_bytes(m, *inputs) for m in (plain, fused))
    assert 'backend="mmvto_fast"' in str(found)
    assert len(str(found).splitlines()) == 5
    assert {finding.outcome for finding in mf.explain(sequence().to(inputs[0]), inputs[0][:, :8]).findings} == {
        "not fused: not accelerated"
    }


def test_explain_leaves_the_model_and_the_random_state_as_they_were():
    model = mf.accelerate(nn.Sequential(*sequence(), nn.BatchNorm2d(8), nn.Dropout()))
    x = torch.randn(2, 8, 4, 4)
    state, weights, attributes = torch.get_rng_state(), copy.deepcopy(model.state_dict()), sorted(vars(model[0]))
    mf.explain(model, input=x)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert sorted(vars(model[0])) == attributes


def test_explain_on_the_udit():
    found = mf.explain(random_model(), *mixed_batch())
    assert {finding.outcome for finding in found.findings} == {"fused"}
    assert found.bytes_after < found.bytes_before / 2
