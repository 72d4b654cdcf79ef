"""The model's sizes, inputs and files."""

import json
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import mmvto_fast as mf
from mmvto_fast.model.encodings import with_heat_maps, with_heat_maps_formula
from mmvto_fast.model.synthetic import random_batch
from mmvto_fast.nn.blocks import ResBlock
from tests.model.common import CONFIG, RESOLUTION, mixed_batch, random_model


@pytest.mark.parametrize(("preset", "parameters"), [("paper", 0.97e9), ("base", 250e6)])
def test_preset_sizes(preset, parameters):
    with torch.device("meta"):
        model = mf.UDiT(mf.UDiTConfig.preset(preset))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(parameters, rel=0.01)


def test_the_paper_models_person_features():
    conditions = random_batch([1], (1024, 512), "meta")[1]
    with torch.device("meta"):
        features = mf.UDiT(mf.UDiTConfig.preset("paper")).encode(conditions)
    assert features.person.shape == features.garments.shape == (1, 2048, 768)


@pytest.mark.parametrize("encoder", ["auto", "reference"])
@pytest.mark.parametrize("denoiser", ["auto", "reference"])
def test_encoded_conditions_give_the_same_result_on_either_backend(encoder, denoiser):
    z_t, t, conditions = mixed_batch()
    with torch.inference_mode():
        got = random_model(denoiser)(z_t, t, random_model(encoder).encode(conditions))
        torch.testing.assert_close(got, random_model("reference")(z_t, t, conditions), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("field", mf.Conditions._fields)
def test_every_condition_matters_and_only_to_its_own_sample(field):
    model, (z_t, t, conditions) = random_model(), mixed_batch((2, 2))
    changed = getattr(conditions, field).clone()
    changed[0] = getattr(conditions, field)[1]
    difference = (model(z_t, t, conditions._replace(**{field: changed})) - model(z_t, t, conditions)).abs()
    assert difference[0].max() > 1e-3
    assert difference[1].max() < 1e-5


def test_a_new_model_predicts_zero():
    assert not mf.UDiT(CONFIG)(*mixed_batch(device="cpu")).any()


@pytest.mark.parametrize(("recompute", "maps", "forward_convs"), [("none", 4, 2), ("cheap", 2, 2), ("block", 1, 3)])
def test_what_a_res_block_keeps_and_reruns(recompute, maps, forward_convs):
    block = ResBlock(8, 4)
    block.configure(backend="library", recompute=recompute)
    x, kept, ops = torch.randn(1, 8, 32, 32, requires_grad=True), set(), Counter()

    class CountOps(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops[op] += 1
            return op(*args, **(kwargs or {}))

    def note(tensor):
        kept.update([tensor.data_ptr()] * (tensor.shape == x.shape))
        return tensor

    with CountOps():
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = block(x, torch.randn(1, 4))
        y.sum().backward()
    assert (len(kept), ops[torch.ops.mmvto_fast.library_conv.default]) == (maps, forward_convs)


def test_heat_maps_peak_at_their_points_and_vanish_for_missing_ones():
    pose = torch.full((1, 18, 2), -1.0)
    pose[0, 4] = torch.tensor([10.5 / 32, 40.5 / 64])
    image = torch.randn(1, 3, 64, 32)
    drawn = with_heat_maps(image, pose, torch.float32)
    assert torch.equal(drawn, with_heat_maps_formula(image, pose))
    assert drawn[0, 3 + 4, 40, 10] == 1
    assert drawn[0, 3 + 4, 41, 10] == pytest.approx(drawn[0, 3 + 4, 40, 11].item())
    assert drawn[0, 3:].flatten(1).any(1).tolist() == [point == 4 for point in range(18)]


def test_dropping_gives_the_null_condition_to_about_that_share():
    conditions = random_batch([3] * 2000, (2, 2))[1]
    dropped = conditions.drop(0.1)
    is_null = ~dropped.present.any(1)
    assert 160 < is_null.sum() < 240
    for before, after, null in zip(conditions, dropped, (0, -1, 0, -1, 0, 0), strict=True):
        assert after.dtype == before.dtype
        assert (after[is_null] == null).all()
        assert torch.equal(after[~is_null], before[~is_null])


def test_conditions_collate():
    conditions = random_batch([1, 2], RESOLUTION)[1]
    (batch,) = DataLoader([mf.Conditions(*fields) for fields in zip(*conditions, strict=True)], batch_size=2)
    assert isinstance(batch, mf.Conditions)
    assert all(map(torch.equal, batch.to("cpu"), conditions))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        (
            "z_t",
            lambda z: z[:, :, :11],
            ValueError,
            "z_t must have a height and width that are positive multiples of 2",
        ),
        ("z_t", lambda z: z[:, :2], ValueError, r"z_t must have shape \[B, 3, H, W\]"),
        ("z_t", lambda z: z.to("meta"), ValueError, "z_t must be on cpu, got meta"),
        ("z_t", lambda z: z[:, :, :8], ValueError, r"conditions.agnostic must have shape \[4, 3, 8, 8\]"),
        ("t", lambda t: t.long(), TypeError, "t must be float32, got int64"),
        ("t", lambda t: t.bfloat16(), TypeError, "t must be float32, got bfloat16"),
        ("t", lambda t: t + 999, ValueError, r"t must lie in \[0, 1\]"),
        ("t", lambda t: t - 1, ValueError, r"t must lie in \[0, 1\]"),
        ("t", lambda t: t * torch.nan, ValueError, r"t must lie in \[0, 1\].* got nan"),
        ("t", lambda t: t[:1], ValueError, r"t must have shape \[4\]"),
        ("person_pose", lambda p: p.half(), TypeError, "conditions.person_pose must be float32"),
        ("garments", lambda g: g[:, :2], ValueError, r"conditions.garments must have shape \[4, 3, 3, 12, 8\]"),
        ("garments", lambda g: g.byte(), TypeError, "conditions.garments must be float32 or"),
        ("present", lambda p: p.float(), TypeError, "conditions.present must be bool"),
        ("layout", lambda layout: layout.to("meta"), ValueError, "conditions.layout must be on cpu"),
        (
            "layout",
            lambda layout: layout + 3,
            ValueError,
            r"conditions.layout must hold answers from 0 to under \(5, 4",
        ),
    ],
)
def test_bad_inputs_are_named(name, change, error, message):
    z_t, t, conditions = mixed_batch(device="cpu")
    inputs = {"z_t": z_t, "t": t, **conditions._asdict()}
    inputs[name] = change(inputs[name])
    with pytest.raises(error, match=message):
        mf.UDiT(CONFIG)(inputs.pop("z_t"), inputs.pop("t"), mf.Conditions(**inputs))


def test_features_of_another_resolution_are_refused():
    model, (z_t, t, conditions) = random_model(), mixed_batch()
    with pytest.raises(ValueError, match="batch of 4 at 8×12, got 4 at 12×8"):
        model(z_t.transpose(2, 3), t, model.encode(conditions))


def test_saved_weights_load_whole_on_either_backend(tmp_path):
    model = random_model("reference", device="cpu").to(memory_format=torch.channels_last)
    model.save_pretrained(tmp_path / "new")
    loaded = mf.UDiT.from_pretrained(tmp_path / "new", recompute="block")
    assert (loaded.config, loaded.execution.backend, loaded.execution.recompute) == (CONFIG, "auto", "block")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda text: text.replace(b'"format_version": 1', b'"format_version": 2'), "format version 2"),
        ("config.json", lambda text: json.dumps({"architectures": []}).encode(), "is not a UDiT's config"),
        ("config.json", lambda text: text[:20], "cannot read .*config.json"),
        (
            "config.json",
            lambda text: text.replace(b'"dit_depth": 2', b'"dit_depth": 1'),
            "dit.blocks.1.* should be absent",
        ),
        ("model.safetensors", lambda data: data[:-9], "cannot read .*model.safetensors"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tmp_path, file, damage, message):
    mf.UDiT(CONFIG).save_pretrained(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(ValueError, match=message):
        mf.UDiT.from_pretrained(tmp_path)
