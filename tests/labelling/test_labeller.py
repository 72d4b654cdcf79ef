import json
import shutil
from functools import partial
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from mmvto_fast.data import Layout, layout_caption, parse_layout
from mmvto_fast.data.layout.questions import COMPLETE_LAYOUTS, CONSISTENT_LAYOUTS, agrees
from mmvto_fast.labelling import feature_cache, storage
from mmvto_fast.labelling.accuracy import accuracy, majority_accuracy
from mmvto_fast.labelling.caption_tree import CaptionTree
from mmvto_fast.labelling.fine_tuning import Settings, fine_tune
from mmvto_fast.labelling.samples import labelled_samples
from mmvto_fast.labelling.storage import load_labeller
from tests.labelling.tiny_models import RESOLUTION, write_llava

BY_LETTER = CaptionTree(str.encode)  # "No" is then the start of "Not wearing"


@pytest.fixture(scope="module")
def samples():
    return labelled_samples("procedural", pytest.fail, 4).held_out


@pytest.fixture(scope="module")
def photos(samples):
    return [sample.photo(RESOLUTION) for sample in samples]


@settings(max_examples=50)
@given(st.sampled_from(CONSISTENT_LAYOUTS), st.integers())
def test_any_walk_down_the_tree_spells_a_caption_with_the_known_answers(known, seed):
    tokens, rng = [], Random(seed)
    while choices := BY_LETTER.next_tokens(tokens, known):
        tokens.append(rng.choice(choices))
    layout = parse_layout(bytes(tokens).decode())
    assert layout in COMPLETE_LAYOUTS
    assert agrees(layout, known)
    assert BY_LETTER.layout_of(tokens[: BY_LETTER.longest(known)]) == layout


def test_predictions_keep_what_is_known_and_do_not_depend_on_the_batch(labeller, photos):
    known = [Layout(), *map(parse_layout, ["rolled: yes; sleeve: not applicable", "jacket open", "no top, no jacket"])]
    together = labeller.predict(photos, known)
    assert set(together) <= set(COMPLETE_LAYOUTS)
    assert all(map(agrees, together, known))
    assert together == [labeller.predict([photo], [each])[0] for photo, each in zip(photos, known, strict=True)]


def test_a_photo_is_encoded_once(labeller, photos):
    seen = []
    with labeller.model.get_encoder("image").register_forward_hook(lambda _, __, out: seen.append(out[0].shape[:2])):
        labeller.predict(photos)
    assert seen == [(4, 16)]  # one tile of 32 pixels each


def test_remembered_features_change_nothing_and_stay_within_their_limit(
    tiny_model, labeller, samples, photos, monkeypatch
):
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 3 * 4 * 32 * 4)  # three photos of four tokens, 32 wide
    remembering, labels, seen = load_labeller(tiny_model, RESOLUTION, "fp32"), [each.label for each in samples], []
    remembering.remember_photos()
    remembering.model.get_encoder("image").register_forward_hook(lambda _, __, out: seen.append(len(out[0])))
    assert remembering.predict(photos[2:]) == labeller.predict(photos[2:])
    torch.testing.assert_close(*(each.losses(photos, labels, Random(0)) for each in (remembering, labeller)))
    assert remembering.predict(photos) == labeller.predict(photos)
    assert seen == [2, 2, 1]


def test_the_loss_is_a_likelihood_over_the_consistent_layouts(labeller, photos):
    sleeves = parse_layout("long sleeves")
    with torch.no_grad():
        losses = labeller.losses([photos[0]] * 81, [*COMPLETE_LAYOUTS, sleeves], Random(0))
    *each, of_partial = losses.neg().exp().tolist()
    assert sum(each) == pytest.approx(1, abs=1e-5)
    covered = sum(chance for chance, layout in zip(each, COMPLETE_LAYOUTS, strict=True) if agrees(layout, sleeves))
    assert of_partial == pytest.approx(covered, rel=1e-4)


def test_the_loss_reads_the_logits_of_a_plain_pass_over_the_whole_caption(labeller, photos):
    processor, label = labeller.processor, parse_layout("short sleeves")
    text = f"<s>user: <image>Describe the garment layout.</s>assistant: {layout_caption(label)}"
    inputs = processor(images=photos[0], text=text, add_special_tokens=False, return_tensors="pt")
    answers = processor.tokenizer.convert_tokens_to_ids(["Short", "Sleeveless", "Middle", "Long"])
    with torch.no_grad():
        scores = labeller.model(**inputs).logits[0, inputs["input_ids"][0].tolist().index(answers[0]) - 1, answers]
        torch.testing.assert_close(labeller.losses(photos[:1], [label], Random(0))[0], -scores.log_softmax(0)[0])


def test_another_architecture_learns_the_photos_that_it_is_shown(tmp_path, samples, photos):
    llava, labels = load_labeller(str(write_llava(tmp_path)), RESOLUTION, "fp32"), [each.label for each in samples]
    ready = [each._replace(photo=lambda _, photo=photo: photo) for each, photo in zip(samples, photos, strict=True)]
    fine_tune(llava, ready[:2], Settings(steps=40, batch_size=2, learning_rate=5e-3), lambda *_: None, pytest.fail)
    assert labels[0] != labels[1]
    assert llava.predict(photos[:2]) == labels[:2]


def test_the_seed_fixes_a_run_whatever_the_micro_batch(tiny_model, samples):
    losses = []
    for micro_batch in (1, 3):
        labeller = load_labeller(tiny_model, RESOLUTION, "fp32")
        fine_tune(labeller, samples, Settings(3, 4, micro_batch), lambda _, loss: losses.append(loss), pytest.fail)
    assert losses[:3] == pytest.approx(losses[3:], rel=1e-4)


def test_accuracy_and_the_majority_leave_out_unknown_answers():
    labels = list(map(parse_layout, ["long sleeves, tucked in", "long sleeves", "short sleeves", "no jacket"]))
    best = {"sleeve": 2 / 3, "rolled": 1, "tucked": 1, "outer": 1, "closed": 1, "all": 3 / 4}
    assert majority_accuracy(labels, labels) == best
    scores = accuracy([parse_layout("rolled sleeves, untucked, jacket open")] * 3, labels[:3])
    assert scores == {"sleeve": 2 / 3, "rolled": 0, "tucked": 0, "outer": None, "closed": None, "all": 1 / 3}


def only_a_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def a_tensor_short(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: weights[name].clone() for name in weights if "connector" not in name}, folder / "model.safetensors"
    )


def own_code(folder):
    (folder / "code.py").write_text("raise SystemExit('this was run')")
    classes = {"AutoConfig": "code.Config", "AutoModelForImageTextToText": "code.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "other", "auto_map": classes}))


def resized(folder, **sizes):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= sizes
    (folder / "config.json").write_text(json.dumps(config))


SPOILT = {
    "only 0 bytes of .safetensors files": only_a_pickle,
    "weights lack model.connector": a_tensor_short,
    "custom code": own_code,
    "chat template": lambda folder: (folder / "chat_template.jinja").unlink(),
    "header": lambda folder: (folder / "model.safetensors").write_bytes(b"<html>" * 10_000),
    "num_hidden_layers is over the limit": partial(resized, num_hidden_layers=10**9),
    "parameters, but only": partial(resized, intermediate_size=10**9),
    "nested deeper": lambda folder: (folder / "labeller.json").write_text("[" * 10**5),
    "height must be a whole number from 1 to 4,096": lambda folder: (folder / "labeller.json").write_text(
        json.dumps({"format_version": 1, "name": "tall", "height": 10**6, "width": 16})
    ),
    "format version 2": lambda folder: (folder / "labeller.json").write_text('{"format_version": 2}'),
}


@pytest.mark.parametrize(("cause", "spoil"), SPOILT.items(), ids=SPOILT)
def test_a_model_that_cannot_be_used_safely_is_refused(tiny_model, tmp_path, cause, spoil):
    spoil(shutil.copytree(tiny_model, tmp_path / "model"))
    with pytest.raises(ValueError, match=cause):
        load_labeller(str(tmp_path / "model"))


def test_a_missing_folder_or_extra_is_named(tiny_model, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="nowhere is no folder"):
        load_labeller(str(tmp_path / "nowhere"))  # no name on the hub has this form, so none is asked for
    monkeypatch.setattr(storage, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'mmvto_fast\[transformers\]'"):
        load_labeller(tiny_model)


@pytest.mark.large
def test_smolvlm_learns_from_a_few_steps(samples):
    smolvlm = load_labeller("HuggingFaceTB/SmolVLM-256M-Instruct")
    smolvlm.remember_photos()
    photos, labels = [each.photo(smolvlm.resolution) for each in samples[:2]], [each.label for each in samples[:2]]
    assert smolvlm.predict(photos) != labels
    fine_tune(smolvlm, samples[:2], Settings(steps=16, batch_size=2), lambda *_: None, pytest.fail)
    assert smolvlm.predict(photos) == labels
