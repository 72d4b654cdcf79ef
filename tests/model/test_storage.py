"""A model's folder: what `save_pretrained` may replace, what it refuses to write, and that its two files match."""

import json
import os
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import mmvto_fast as mf
from mmvto_fast.model import storage
from mmvto_fast.model.config import MAX_SIZES
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.publishing import held_folder
from tests.model.common import CONFIG, random_model

TOPS = TrainedOn(frozenset({"upper"}), (frozenset({0, 4}), *[frozenset({0})] * 4))


@pytest.fixture
def model():
    return random_model(device="cpu")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_config(folder, change):
    stored = json.loads((folder / "config.json").read_text())
    change(stored)
    (folder / "config.json").write_text(json.dumps(stored))


def test_what_a_model_was_trained_on_is_kept_and_may_be_unknown(model, tmp_path):
    for record in (TOPS, TrainedOn(), None):
        model.trained_on = record
        model.save_pretrained(tmp_path)
        assert mf.UDiT.from_pretrained(tmp_path).trained_on == record
    for bad in ([], TOPS.as_json() | {"kinds": ["hat"]}, TOPS.as_json() | {"answers": [[9]] * 5}):
        edit_config(tmp_path, lambda stored, bad=bad: stored.update(trained_on=bad))
        with pytest.raises(ValueError, match=r"config\.json: trained_on must"):
            mf.UDiT.from_pretrained(tmp_path)


def test_only_a_saved_model_is_replaced(model, tmp_path):
    storage.save(tmp_path / "run", CONFIG, model.state_dict(), {"run_format_version": 1})
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_text('{"precious": 1}')
    for folder in tmp_path.iterdir():
        before = contents(folder)
        with pytest.raises(ValueError, match="give another folder"):
            model.save_pretrained(folder)
        assert contents(folder) == before
    with held_folder(tmp_path / "busy", set), pytest.raises(OSError, match="another job"):
        model.save_pretrained(tmp_path / "busy")


@pytest.mark.parametrize("moves", [0, 1])
def test_a_save_that_is_cut_off_never_mixes_two_models(model, tmp_path, monkeypatch, moves):
    model.save_pretrained(tmp_path)
    other, allowed = mf.UDiT(replace(CONFIG, dit_depth=1)), [os.replace] * moves
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: allowed.pop()(*paths))
        with pytest.raises(IndexError):
            other.save_pretrained(tmp_path)
    assert mf.UDiT.from_pretrained(tmp_path).config == other.config
    model.save_pretrained(tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]
    assert mf.UDiT.from_pretrained(tmp_path).config == CONFIG


def test_a_folder_that_is_saved_to_during_a_load_is_read_again(model, tmp_path):
    model.save_pretrained(tmp_path)
    model.trained_on, saves = TOPS, [model.save_pretrained]

    def build(config):
        if saves:
            with torch.device("cpu"):
                saves.pop()(tmp_path)
        return mf.UDiT(config)

    assert storage.load_model(build, tmp_path, "cpu").trained_on == TOPS


def test_lora_adapters_are_refused_until_they_are_merged(model, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["self_qkv"], init_lora_weights=False))
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    adapted.merge_and_unload().save_pretrained(tmp_path / "out")
    torch.testing.assert_close(mf.UDiT.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def test_quantised_weights_are_refused(model, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match="before quantising"):
        model.save_pretrained(tmp_path)


def test_tied_weights_and_a_subclasss_layers_come_back(tmp_path):
    class Extended(mf.UDiT):
        def __init__(self, *args):
            super().__init__(*args)
            self.extra = torch.nn.Linear(2, 2)

    model = Extended(CONFIG)
    model.layout_embeddings[1].weight = model.layout_embeddings[0].weight
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(Extended.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", MAX_SIZES)
def test_absurd_sizes_in_a_folder_are_refused_briefly(model, tmp_path, name):
    model.save_pretrained(tmp_path)
    for size in ([2**40] * 2, [4] * 10**5) if name in ("widths", "blocks") else [2**40]:
        edit_config(tmp_path, lambda stored, size=size: stored["model"].update({name: size}))
        with pytest.raises(ValueError, match=rf"config\.json: {name} must .* at most .{{,100}}$"):
            mf.UDiT.from_pretrained(tmp_path)


def test_weights_of_another_type_or_version_are_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    weights = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    for changes, metadata, cause in [
        ({"garment_kinds": weights["garment_kinds"].int()}, None, "floating-point"),
        ({}, {"format_version": "2"}, "format version '2'"),
    ]:
        save_file(weights | changes, tmp_path / "model.safetensors", metadata)
        with pytest.raises(ValueError, match=cause):
            mf.UDiT.from_pretrained(tmp_path)
