"""`accelerate` on whole diffusers models."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks.diffusers_models import MODELS, build, inputs_for
from mmvto_fast import accelerate
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.patching import diffusers_block
from tests.nn import twins as t

diffusers = pytest.importorskip("diffusers")
_SMALL = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
_UNET = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
_RESAMPLING = {"downsample_type": "resnet", "upsample_type": "resnet", "mid_block_scale_factor": 2, "dropout": 0.1}
_CONDITION = {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}
_VAE = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
SMALL_MODELS = {
    "unet": ("UNet2DModel", _SMALL | _UNET),
    "scale_shift": ("UNet2DModel", _SMALL | _UNET | _RESAMPLING | {"resnet_time_scale_shift": "scale_shift"}),
    "condition": ("UNet2DConditionModel", _SMALL | _CONDITION),
    "vae": ("AutoencoderKL", _SMALL | _VAE),
}
every_model = pytest.mark.parametrize("name", SMALL_MODELS)


def case(name):
    plain, fused = t.twins(build(*SMALL_MODELS[name]))
    return plain, fused, inputs_for(plain, 2, 8)


def fused_blocks(model, inputs):
    with mock.patch.object(diffusers_block, "_norms_for", wraps=diffusers_block._norms_for) as asked:
        t.output_of(model, *inputs)
    return sum(diffusers_block._norms_for(*call.args) is not None for call in asked.call_args_list)


def resnets(model):
    """By name too, as device maps find them."""
    kind = diffusers.models.resnet.ResnetBlock2D
    return [module for module in model.modules() if isinstance(module, kind) and type(module).__name__ == kind.__name__]


@every_model
@pytest.mark.parametrize("memory_format", t.FORMATS)
@pytest.mark.parametrize("training", [True, False])
def test_outputs_and_gradients_are_the_same(name, memory_format, training):
    *models, inputs = case(name)
    for model in models:
        model.train(training).to(memory_format=t.FORMATS[memory_format])
    t.assert_twins_agree(*models, *inputs)


@every_model
def test_every_block_is_fused_and_every_norm_swapped(name):
    plain, fused, inputs = case(name)
    ops = t.ops_run(fused, *inputs)
    assert fused_blocks(fused, inputs) == len(resnets(fused)) == len(resnets(plain)) > 0
    assert (ops["norm_forward"], ops["native_group_norm"]) == (t.ops_run(plain, *inputs)["native_group_norm"], 0)
    assert list(fused.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("name", ["unet", "condition", "vae"])
def test_under_autocast_it_is_as_exact_as_pytorch(name):
    t.assert_as_exact_as_pytorch(*case(name), torch.bfloat16, torch.bfloat16)


@every_model
def test_gradient_checkpointing_and_inference_mode(name):
    plain, fused, inputs = case(name)
    fused.enable_gradient_checkpointing()
    t.assert_twins_agree(plain, fused, *inputs)
    with torch.inference_mode():
        torch.testing.assert_close(t.output_of(fused, *inputs), t.output_of(plain, *inputs))


def test_it_copies_pickles_and_saves(tmp_path):
    plain, fused, inputs = case("unet")
    torch.save(fused, file := io.BytesIO())
    for clone in (copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert fused_blocks(clone, inputs) == len(resnets(plain))
        t.assert_twins_agree(plain, clone, *inputs)
    for model, folder in ((plain, "plain"), (fused, "fused")):
        model.save_pretrained(tmp_path / folder)
    files = [{file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()} for folder in ("plain", "fused")]
    assert files[0] == files[1]
    t.assert_twins_agree(plain, accelerate(type(plain).from_pretrained(tmp_path / "fused")).to(t.DEVICE), *inputs)


@pytest.mark.large
def test_the_whole_model_traces():
    plain, fused, inputs = case("unet")
    graphs = []
    fused.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    t.assert_twins_agree(plain, fused, *inputs)
    assert len(graphs) == 1
    assert "mmvto_fast.norm_forward" in graphs[0].print_readable(print_output=False)


@pytest.mark.parametrize("targets", [["conv1", "to_q"], ["conv2", "conv_shortcut", "time_emb_proj"]])
@pytest.mark.parametrize("accelerated_first", [True, False])
def test_lora_adapters_act(targets, accelerated_first):
    peft = pytest.importorskip("peft")
    plain, fused, inputs = case("condition")
    without = t.output_of(plain, *inputs)
    fused = fused if accelerated_first else copy.deepcopy(plain)
    for model in (plain, fused):
        model.add_adapter(peft.LoraConfig(r=2, target_modules=targets))
    randomize(torch.nn.ParameterList(p for p in plain.parameters() if p.requires_grad))
    fused.load_state_dict(plain.state_dict())
    fused = fused if accelerated_first else accelerate(fused)
    assert fused_blocks(fused, inputs) == len(resnets(plain))
    t.assert_twins_agree(plain, fused, *inputs)
    adapted = t.output_of(fused, *inputs)
    assert not torch.allclose(adapted, without, atol=1e-2)
    fused.fuse_lora()
    fused.unload_lora()
    torch.testing.assert_close(t.output_of(fused, *inputs), adapted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bf16 weights"])
def test_the_ddpm_unet_keeps_at_most_65_percent_for_backward(autocast):
    """Counted at 256×256 and batch 8, on fake tensors. `pytest -rP` shows the figures."""
    with torch.device("meta"):
        model = build(*MODELS["DDPM"])
    dtype = torch.float32 if autocast else torch.bfloat16
    with FakeTensorMode(), torch.autocast("cpu", enabled=autocast):
        model.load_state_dict({n: torch.empty(p.shape, dtype=dtype) for n, p in model.named_parameters()}, assign=True)
        inputs = inputs_for(model, 8, 256)
        eager, ours = t.saved_bytes(model, *inputs), t.saved_bytes(accelerate(model), *inputs)
    print(f"{ours / 2**30:.2f} GiB against {eager / 2**30:.2f} GiB: {ours / eager:.0%}")
    assert ours <= 0.65 * eager
