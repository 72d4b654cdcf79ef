"""The torch.compile backend on whole models, and beside PyTorch's other features."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import mmvto_fast as mf
from benchmarks import families
from mmvto_fast.bench.check import relative_error
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.training.parallel import whole
from tests.nn import twins
from tests.nn.compiling import compiled_copy, fused_ops, quick_backend
from tests.support.devices import DEVICE

BLOCK = ["GroupNorm + FiLM + SiLU + conv + residual", "GroupNorm + SiLU + conv"]


def block(kind=families.AdmBlock):
    randomize(model := kind(32, 32, 8).to(DEVICE))
    return model


def block_inputs(samples=2, height=6, width=5):
    return twins.randn(samples, 32, height, width), twins.randn(samples, 8)


def gradients(model):
    return torch.cat([whole(p.grad).flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("ADM UNet", 0.4),
        ("LDM autoencoder", 0.4),
        ("Flux", 0.7),
        *(pytest.param(name, 0.5, marks=pytest.mark.large) for name in ("CogVideoX VAE", "HunyuanVideo VAE")),
        *(
            pytest.param(name, 0.7, marks=pytest.mark.large)
            for name in ("SDXL-like UNet", "SDXL-like UNet with LoRA", "DiT")
        ),
    ],
)
def test_each_family_gives_the_same_gradients_and_saves_less(name, share):
    if name not in ("ADM UNet", "LDM autoencoder"):
        pytest.importorskip("diffusers")
    plain, make_inputs = families.FAMILIES[name](32)
    randomize(plain.to(DEVICE))
    inputs = {key: value.to(DEVICE) for key, value in make_inputs(2, 16 if "VAE" in name else 32).items()}
    compiled, outputs = compiled_copy(plain, fullgraph=False), []
    for model in (plain, compiled):
        output = model(**inputs)
        outputs.append(getattr(output, "sample", output))
        outputs[-1].square().sum().backward()
    assert relative_error(*outputs) < 2e-5
    assert relative_error(gradients(compiled), gradients(plain)) < 2e-5
    found = mf.explain(compiled, **inputs)
    assert found.bytes_after < share * found.bytes_before


def test_it_is_found_by_its_name_and_runs_on_inductor():
    torch.compiler.reset()
    plain = block()
    installed = "mmvto_fast" in torch.compiler.list_backends()  # not in a bare checkout
    backend = "mmvto_fast" if installed else pytest.skip("mmvto_fast is not installed")
    compiled = torch.compile(copy.deepcopy(plain), backend=backend, fullgraph=True, options={"quantize": "none"})
    got, want = (twins.results(model, *block_inputs_once()) for model in (compiled, plain))
    twins.assert_agree(dict(zip(want, got.values(), strict=True)), want)
    assert fused_ops(compiled, *block_inputs_once()) == BLOCK


def block_inputs_once():
    torch.manual_seed(4)
    return block_inputs()


def test_one_graph_serves_every_size():
    plain = block()
    compiled = compiled_copy(plain, dynamic=True)
    twins.assert_twins_agree(plain, compiled, *block_inputs(3, 6, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        twins.assert_twins_agree(plain, compiled, *block_inputs(5, 9, 12))
    assert fused_ops(compiled, *block_inputs(3, 6, 5)) == BLOCK


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float32, torch.bfloat16), (torch.bfloat16, None)])
def test_in_16_bits_it_is_as_exact_as_eager(dtype, autocast):
    randomize(plain := families.LdmBlock(32, 48).to(DEVICE, dtype))
    inputs = [twins.randn(2, 32, 12, 10).bfloat16()]
    twins.assert_as_exact_as_pytorch(plain, compiled_copy(plain), inputs, torch.bfloat16, autocast)


def test_without_gradients():
    plain, inputs = block(), block_inputs()
    with torch.inference_mode():
        torch.testing.assert_close(compiled_copy(plain)(*inputs), plain(*inputs), check_stride=True)


def test_inside_a_checkpoint():
    class Checkpointed(families.AdmBlock):
        def forward(self, x, embedding):
            return checkpoint(super().forward, x, embedding, use_reentrant=False)

    plain = block(Checkpointed)
    compiled = compiled_copy(plain)
    twins.assert_twins_agree(plain, compiled, *block_inputs())
    assert fused_ops(compiled, *block_inputs()) == BLOCK


def test_active_dropout_stays_and_a_hook_is_traced():
    plain = block()
    plain.out_layers[2].p = 0.5
    plain.in_layers[1].register_forward_hook(lambda module, args, y: y * 2)
    compiled = compiled_copy(plain)
    twins.assert_twins_agree(plain, compiled, *block_inputs())
    assert "dropout is active" in str(mf.explain(compiled, *block_inputs()))


@pytest.mark.parametrize(("quantize", "op", "limit"), [("saved", "to_eight_bits", 0.02), ("all", "int8_forward", 0.08)])
def test_it_takes_quantize(quantize, op, limit):
    plain = block()
    compiled = compiled_copy(plain, options={"quantize": quantize})
    for model in (plain, compiled):
        twins.results(model, *block_inputs_once())
    assert 1e-4 < relative_error(gradients(compiled), gradients(plain)) < limit
    with torch.profiler.profile() as profile:
        twins.results(compiled, *block_inputs())
    assert sum(event.name == f"mmvto_fast::{op}" for event in profile.events()) == 2


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="quantize must be one of none, saved, all"):
        compiled_copy(block(), options={"quantize": "int4"})(*block_inputs())


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group(
        f"{'nccl' if DEVICE.type == 'cuda' else 'gloo'}", f"file://{tmp_path}/store", rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
def test_replicated_or_sharded(mode):
    torch.compiler.reset()
    randomize(plain := nn.Sequential(families.LdmBlock(16, 192), families.LdmBlock(192, 192)).to(DEVICE))
    model, x = copy.deepcopy(plain), twins.randn(2, 16, 6, 5)
    if mode == "ddp":  # small buckets make Dynamo cut the graph
        model = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=quick_backend)
    else:
        for part in model:
            fully_shard(part).compile(backend=quick_backend)
        fully_shard(model)
    with torch.profiler.profile() as profile:
        for each in (plain, model):
            each(x).square().sum().backward()
    assert relative_error(gradients(model), gradients(plain)) < 2e-5
    assert sum(event.name == "mmvto_fast::norm_forward" for event in profile.events()) >= 4
