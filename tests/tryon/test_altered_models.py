"""The pipeline computes the model that it is given: quantised, hooked, patched or with adapters."""

from types import MethodType

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from mmvto_fast.bench.check import relative_error
from mmvto_fast.data import Procedural
from mmvto_fast.diffusion.guidance import guided
from mmvto_fast.model.frozen import fingerprint
from mmvto_fast.training.finetune import FeatureTuner, Tuning, finetune_person
from mmvto_fast.tryon import TryOnPipeline
from tests.model.common import RESOLUTION, mixed_batch, random_model


def quantised(name):
    def alter(model):
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model, getattr(torchao, name)())

    return alter


def with_lora(model):
    peft = pytest.importorskip("peft")
    targets = ["self_qkv", "cross_kv", "modulation", "head"]
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def patched(model):
    plain = model.forward
    model.forward = lambda z_t, t, conditions: plain(z_t, t, conditions._replace(agnostic=-conditions.agnostic))


def patched_layer(model):
    layer = model.dit.project_in
    layer.forward = MethodType(lambda self, x: -torch.nn.Linear.forward(self, x), layer)


ALTERATIONS = {
    "int8": quantised("Int8WeightOnlyConfig"),
    "fp8": quantised("Float8WeightOnlyConfig"),
    "lora wrapper": with_lora,
    "lora inside": lambda model: with_lora(model).get_base_model(),
    "hook": lambda model: model.register_forward_hook(lambda *call: -call[2]),
    "layer hook": lambda model: model.dit.blocks[0].cross_out.register_forward_hook(lambda *call: call[2] + 1),
    "patch": patched,
    "layer patch": patched_layer,
    "pruned": lambda model: prune.l1_unstructured(model.dit.project_in, "weight", 0.5),
    "parametrised": lambda model: parametrizations.weight_norm(model.dit.project_in),
}


def altered(alter, backend="auto", dtype=torch.float32):
    model = random_model(backend).to(dtype)
    result = alter(model)
    return result if hasattr(result, "config") else model


@torch.no_grad()
def velocity_of(model, precision):
    z_t, t, conditions = mixed_batch((1, 3))
    pipeline = TryOnPipeline(model, RESOLUTION, precision=precision)
    with pipeline.autocast():
        return pipeline.velocity(conditions, 2.0)(z_t, t)


@pytest.mark.parametrize("name", ALTERATIONS)
def test_the_pipeline_gives_what_calling_the_model_gives(name):
    reference, model = altered(ALTERATIONS[name], "reference"), altered(ALTERATIONS[name])
    z_t, t, conditions = mixed_batch((1, 3))
    with torch.no_grad():
        want = guided(reference(z_t, t, conditions), reference(z_t, t, conditions.drop(1)), 2.0)
    assert relative_error(velocity_of(model, "fp32"), want) < 2e-5
    assert relative_error(velocity_of(model, "bf16"), want) < 0.1


@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_was_quantised_from_bf16_runs_at_either_precision(name, precision):
    want = velocity_of(altered(ALTERATIONS[name]), "fp32")
    assert relative_error(velocity_of(altered(ALTERATIONS[name], dtype=torch.bfloat16), precision), want) < 0.2


@pytest.mark.parametrize("name", [None, "layer hook", "layer patch"])
def test_only_an_unaltered_model_is_replayed_as_a_graph(name, monkeypatch):
    monkeypatch.setattr("mmvto_fast.tryon.pipeline.guided_velocity", lambda model, features, guidance, graphs: graphs)
    pipeline = TryOnPipeline(altered(ALTERATIONS[name]) if name else random_model(), RESOLUTION, precision="fp32")
    pipeline._replayed = "graph"  # as on a GPU
    assert (pipeline.velocity(mixed_batch((1,))[2], 2.0) == "graph") == (name is None)


def test_a_hook_records_into_its_own_object():
    class Recorder:
        calls = 0

        def record(self, *_):
            self.calls += 1

    model, recorder = random_model(), Recorder()
    model.dit.register_forward_hook(recorder.record)
    velocity_of(model, "fp32")
    assert recorder.calls == 2


def test_fine_tuning_passes_weight_only_quantisation_and_refuses_quantised_inputs():
    def gradient(backend):
        pipeline = TryOnPipeline(altered(ALTERATIONS["int8"], backend), RESOLUTION, precision="fp32")
        tuner = FeatureTuner(pipeline, [pipeline.example("procedural:0", ["procedural:1", None, None])], Tuning())
        tuner.step(1)
        return tuner.features.grad

    assert relative_error(gradient("auto"), gradient("reference")) < 2e-5
    model = altered(quantised("Int8DynamicActivationInt8WeightConfig"))
    for precision in ("fp32", "bf16"):
        assert relative_error(velocity_of(model, precision), velocity_of(random_model(), "fp32")) < 0.2
    with pytest.raises(ValueError, match="weight-only"):
        finetune_person(TryOnPipeline(model, RESOLUTION), "procedural:0", Procedural(RESOLUTION))


def test_the_fingerprint_is_the_one_in_stored_person_files():
    model = random_model()
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).view(parameter.shape).to(parameter) / 64
    assert (
        fingerprint(model)
        == TryOnPipeline(model, RESOLUTION, precision="bf16").fingerprint
        == "92fbef8c329c5538150956e94d9488c8"
    )
