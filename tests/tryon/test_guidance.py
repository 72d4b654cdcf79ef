"""The cached, guided model against plain reference sampling."""

from collections import Counter

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import mmvto_fast as mf
from benchmarks.plain_guidance import plain_velocity
from mmvto_fast import graphs
from mmvto_fast.bench.check import relative_error
from mmvto_fast.bench.counting import count_flops, fake_model
from mmvto_fast.diffusion.guidance import guided_velocity
from mmvto_fast.diffusion.replay import ReplayedPredictions
from mmvto_fast.diffusion.samplers import SAMPLERS
from mmvto_fast.diffusion.sampling import sample_images
from mmvto_fast.model.frozen import fingerprint, frozen_copy
from mmvto_fast.tryon import Sampling, TryOnPipeline
from tests.model.common import CONFIG, RESOLUTION, mixed_batch, random_model
from tests.support.devices import DEVICE, HAS_GPU
from tests.support.recording import RecordsOps

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(("sampler", "guidance"), [*zip(SAMPLERS, (2.0, 1.0, 3.5), strict=True)])
def test_cached_sampling_gives_plain_reference_samplings_picture(backend, sampler, guidance):
    conditions, sampling = mixed_batch()[2], Sampling(sampler, 5, guidance)
    velocity = plain_velocity(random_model("reference"), conditions, guidance)
    want = sample_images(velocity, [5, 6, 7, 8], RESOLUTION, DEVICE, sampling)
    pipeline = TryOnPipeline(random_model(backend), RESOLUTION, precision="fp32")
    assert relative_error(pipeline(conditions, seed=range(5, 9), sampling=sampling), want) < 2e-5
    assert (want.abs() < 1).float().mean() > 0.1  # clamping alone would make any two agree


def test_a_step_on_the_triton_kernels():
    z_t, t, conditions = mixed_batch((2,))
    model = random_model("triton", config=mf.UDiTConfig((8, 16), (1, 1), 1, 32, 1, 16))
    got = guided_velocity(model, model.encode(conditions), 2.0)(z_t, t)
    model.configure(backend="reference")
    assert relative_error(got, plain_velocity(model, conditions, 2.0)(z_t, t)) < 2e-5


def test_a_picture_does_not_depend_on_its_batch():
    conditions, sampling = mixed_batch()[2], Sampling(steps=4)
    pipeline = TryOnPipeline(random_model(), RESOLUTION, precision="fp32")
    together = pipeline(conditions, seed=3, sampling=sampling)
    for index, image in enumerate(together):
        alone = pipeline(conditions._make(field[index, None] for field in conditions), seed=3, sampling=sampling)
        assert relative_error(alone[0], image) < 2e-5


def test_nothing_is_computed_twice():
    model, calls = random_model(), Counter()
    watched = ["person_encoder", "garment_encoder", "image_encoder", "decoder"]
    for name in [*watched, "dit.blocks.1.cross_kv", "dit.blocks.1.cross_q"]:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.update([name.split(".")[-1]]))
    TryOnPipeline(model, RESOLUTION, cuda_graphs=False)(mixed_batch((2,))[2], sampling=Sampling(steps=5))
    once_a_branch = {"person_encoder": 2, "cross_kv": 2}  # the unconditional branch projects no garments
    assert calls == {**once_a_branch, "garment_encoder": 1, "image_encoder": 5, "cross_q": 5, "decoder": 10}


def test_a_guided_paper_step_takes_at_most_9_5_tflop():
    def teraflops(backend, make_velocity):
        with fake_model(mf.UDiTConfig.preset("paper"), (1024, 512), (2,), backend) as (model, z_t, conditions):
            velocity = make_velocity(model, conditions)
            return count_flops(lambda: velocity(z_t, torch.rand(1))) / 1e12

    ours = teraflops("auto", lambda model, conditions: guided_velocity(model, model.encode(conditions), 2.0))
    assert 9 < ours <= 9.5


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_recorded_step_replays_at_another_time(backend):
    """As a CUDA graph does, a trace bakes in whatever the host computed."""
    z_t, t, conditions = mixed_batch((0, 2))
    model = frozen_copy(random_model(backend), torch.float32, DEVICE)
    velocity = guided_velocity(model, model.encode(conditions), 2.0)
    recorded = make_fx(velocity)(z_t, t)
    assert relative_error(recorded(-z_t, 1 - t), velocity(-z_t, 1 - t)) < 1e-6


class _Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found, self.ops = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        plans_on_host = op.name().startswith("mmvto_fast::attention") and args[-1].startswith("sdpa")
        if op is torch.ops.aten._local_scalar_dense.default or (any(x.is_cpu for x in tensors) and not plans_on_host):
            self.found.append(op)
        self.ops += 1
        return result


@pytest.mark.parametrize("backend", ["sdpa", "triton", "reference"])
def test_a_step_neither_reads_the_device_nor_copies_from_the_host(backend):
    """Either would fail while a CUDA graph is captured. The meta device stands in for the card."""
    z_t, t, conditions = mixed_batch(device="meta")
    model = frozen_copy(random_model(backend, device="cpu"), torch.float32, z_t.device)
    velocity = guided_velocity(model, model.encode(conditions), 2.0)
    with _Transfers() as transfers:
        velocity(z_t, t)
    assert transfers.ops > 100
    assert transfers.found == []


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton", "cuda", "reference"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cuda_graph_gives_what_plain_launches_give(backend, precision):
    model, conditions = random_model(backend, config=mf.UDiTConfig((8, 16), (1, 1), 2, 128, 2, 16)), mixed_batch()[2]
    replayed, launched = (
        TryOnPipeline(model, RESOLUTION, precision=precision, cuda_graphs=replays)(
            conditions, sampling=Sampling(steps=5)
        )
        for replays in (True, False)
    )
    assert relative_error(replayed, launched) < 1e-5


def test_the_graphs_outlast_a_call_and_serve_other_conditions_and_guidance(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(graphs, "Recorder", RecordsOps)
    captures, capture = [], graphs.Recorder.capture
    monkeypatch.setattr(graphs.Recorder, "capture", lambda *given: captures.append(1) or capture(*given))
    model, (z_t, t, conditions) = frozen_copy(random_model(), torch.float32, DEVICE), mixed_batch((2,))
    replayed, other = ReplayedPredictions(model, z_t.device), conditions._replace(garments=-conditions.garments)
    calls = [(model.encode(conditions), 2.0), (model.encode(other), 3.0)]
    pairs = [(guided_velocity(model, *call, replayed), guided_velocity(model, *call)) for call in calls]
    for turn, (got, want) in enumerate([*pairs, *pairs, pairs[1]], 1):
        assert relative_error(got(z_t / turn, t / turn), want(z_t / turn, t / turn)) < 1e-5
    assert len(captures) == 1


def test_a_frozen_copy_gives_what_autocast_gives_and_leaves_the_model_alone():
    model, (z_t, t, conditions) = random_model(), mixed_batch((2,))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    frozen = frozen_copy(model, torch.bfloat16, DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.equal(frozen(z_t, t, conditions), model(z_t, t, conditions))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(parameter.requires_grad for parameter in frozen.parameters())
    assert frozen.decoder.head.weight.dtype == frozen.dit.project_in.weight.dtype == torch.bfloat16
    assert fingerprint(frozen) == fingerprint(model)


def test_the_fingerprint_never_changes_and_sees_one_step_of_training():
    model = mf.UDiT(CONFIG)
    for parameter in model.parameters():
        parameter.copy_((torch.arange(parameter.numel()) % 101 - 50).view_as(parameter) / 1000)
    stored = fingerprint(model)
    assert stored == "a7abd43288bdd5c8c0eaaafdd8c06420"  # person files hold it
    for parameter in model.parameters():
        parameter.add_(1e-5)
    assert fingerprint(model) != stored
