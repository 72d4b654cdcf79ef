import json
import pickle
import tracemalloc
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmvto_fast.data import DataError, NoSuchSplit, open_dataset
from mmvto_fast.data.preprocess.colours import MIN_SIMILARITY, embedding
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import random_scene
from tests.data.drawn_files import person_entry, row, write_manifest, write_manifest_files

RESOLUTION = (64, 32)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["image", "upper", "rolled"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_manifest_files(tmp_path_factory.mktemp("manifest"))


def opened(folder, *rows, split="train"):
    return open_dataset(write_manifest(folder, *rows), RESOLUTION, split)


def worn_by(name, kinds=("upper", "lower", "full")):
    return dict.fromkeys(kinds, person_entry(name))


def test_rows_go_to_their_splits_with_their_layouts(folder):
    rows = row(layout={"sleeve": "long", "tucked": "yes"}), row(split="test_paired"), row(split="train", version=1)
    train = opened(folder, *rows)
    assert [example.layout.tolist() for example in train] == [[4, 0, 3, 0, 0], [0] * 5]
    assert len(opened(folder, *rows, split="test_paired")) == 1
    with pytest.raises(NoSuchSplit):
        opened(folder, *rows, split="test")
    torch.testing.assert_close(pickle.loads(pickle.dumps(train))[-1], train[1])


def test_a_layout_can_be_text_and_be_marked_as_a_models(folder):
    marked = row(layout="Rolled sleeves, shirt tucked in.", model_labelled={"a model": ["tucked"]})
    assert opened(folder, marked).record(0).layout == (4, 2, 3, 0, 0)


def test_answers_given_by_name_are_taken_as_they_are(folder):
    dataset = opened(folder, row(layout={"rolled": "yes"}), row(layout={"sleeve": "short", "rolled": "yes"}))
    assert [dataset.record(index).layout for index in (0, 1)] == [(0, 2, 0, 0, 0), (2, 2, 0, 0, 0)]


def test_choices_may_have_another_case_and_spaces(folder):
    typed = row(
        split="Test paired", layout={"tucked": " Cannot determine"}, person=person_entry("ann") | {"labels": "CIHP"}
    )
    record = opened(folder, typed, split="test_paired").record(0)
    assert (record.layout, record.person.labels) == ((0, 0, 2, 0, 0), "cihp")


def test_a_bom_crlf_blank_lines_nulls_and_absolute_paths_change_nothing(folder):
    garments = {"upper": {"image": str(folder / "top.jpg"), "mask": "./top.png"}, "lower": None}
    untidy = opened(folder, f"\ufeff{json.dumps(row(garments=garments, layout=None))}\r", " \t\r", "")
    assert len(untidy) == 1
    torch.testing.assert_close(untidy[0], opened(folder, row())[0], rtol=0, atol=0)


def test_a_lay_flat_photo_is_cut_out_by_its_mask_its_transparency_or_its_ground(folder):
    picture = Image.open(folder / "top.jpg")
    picture.putalpha(Image.open(folder / "top.png").convert("L"))
    picture.save(folder / "clear.png")
    unmasked = (row(garments={"upper": {"image": name}}) for name in ("clear.png", "top.jpg"))
    masked, transparent, plain = (example.garments.float() for example in opened(folder, row(), *unmasked))
    assert torch.equal(transparent, masked)
    on_plain, on_masked = ((cut_out != 128).any(-1) for cut_out in (plain, masked))
    assert (on_plain & on_masked).sum() / (on_plain | on_masked).sum() > 0.85


def test_a_worn_pair_keeps_what_both_photos_share(folder):
    pair, strangers = (opened(folder, row(garments=worn_by(name))) for name in ("bea", "cat"))
    assert pair[0].present.tolist() == [True, False, False]
    assert (pair[0].garment_poses[0] >= 0).any()
    assert torch.equal(pair[0].agnostic, opened(folder, row())[0].agnostic)
    with pytest.raises(DataError, match=r"ann\.jpg: shares no .*cat\.jpg"):
        strangers[0]


def test_a_try_on_keeps_every_worn_garment_that_it_names(folder):
    rows = row(garments=worn_by("cat", ["upper", "lower"]), split="test"), row(garments=worn_by("cat"), split="test")
    dataset = opened(folder, *rows, split="test")
    assert dataset[0].present.tolist() == [True, True, False]
    with pytest.raises(DataError, match=r"cat\.png: shows no full garment"):
        dataset[1]


def test_a_training_target_must_show_the_garment_that_it_is_given(folder):
    Image.new("L", (192, 256), 11).save(folder / "bare.png")
    with pytest.raises(DataError, match=r"bare\.png: shows no upper garment"):
        opened(folder, row(person=person_entry("ann") | {"parse_map": "bare.png"}))[0]


@pytest.mark.large
def test_embeddings_match_a_garment_across_wearers_and_no_other():
    """The measurement in docs/data.md."""
    embeddings = []
    for seed in range(300):
        rng, kind = Random(seed), ("upper", "lower", "full")[seed % 3]
        scene = random_scene(rng, [kind])
        other_wearer = random_scene(rng, [kind])._replace(outfit=scene.outfit)
        embeddings.append([embedding(draw_person(each, 256).garment(kind)) for each in (scene, other_wearer)])
    first, second = np.stack(embeddings, axis=1)
    matched = first @ second.T >= MIN_SIMILARITY
    assert matched.trace() >= 297
    assert matched.sum() - matched.trace() <= 25


BAD_ROWS = {
    "newer version": (row(version=3, hats={}), "has version 3, and this release reads"),
    "unknown key": (row(spilt="test"), "the row has the unknown key 'spilt'"),
    "unknown kind": (row(garments={"hat": {"image": "top.jpg"}}), "garments has the unknown key 'hat'"),
    "no garment": (row(garments={}), "at least one"),
    "half a wearer": (
        row(garments={"upper": {"image": "a", "parse_map": "b"}}),
        "garments.upper lacks the key 'labels'",
    ),
    "unknown scheme": (row(person=person_entry("ann") | {"labels": "lip"}), "person.labels must be one of cihp"),
    "number for a path": (row(person=person_entry("ann") | {"image": 3}), "person.image must be a path"),
    "unknown answer": (row(layout={"rolled": True}), "layout.rolled must be one of .*yes, no"),
    "unknown phrase": (row(layout="red hat"), "unknown phrase 'red hat'"),
    "mark without keys": (row(model_labelled=True), "model_labelled must give each model's name a list"),
    "unknown marked key": (row(model_labelled={"a model": ["hat"]}), "under model_labelled must be one of sleeve"),
    "unknown split": (row(split="val"), "split must be one of train"),
    "repeated key": ('{"split": "train", "split": "test"}', "'split' twice"),
    "cut off": (json.dumps(row())[:-9], "not one whole JSON object"),
    "deep nesting": ("[" * 60_000, "not one whole JSON object"),
    "array": ("[]", "must be a JSON object"),
}


@pytest.mark.parametrize(("bad", "cause"), BAD_ROWS.values(), ids=BAD_ROWS)
def test_a_bad_row_is_named_by_its_line(folder, bad, cause):
    with pytest.raises(DataError, match=rf"data\.jsonl: line 3: .*{cause}"):
        opened(folder, row(), "", bad)


@settings(max_examples=100)
@given(st.sampled_from(["person", "garments", "layout", "model_labelled", "split", "version"]), JSON_VALUES)
def test_any_value_in_a_row_is_read_or_is_a_data_error(folder, key, value):
    try:
        dataset = opened(folder, row(**{key: value}))
    except DataError:
        return
    assert dataset.record(0) == opened(folder, row()).record(0)


@settings(max_examples=60)
@given(st.sampled_from(["image", "parse_map", "keypoints"]), st.integers(0, 700), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_is_a_data_error(folder, key, offset, junk):
    content = bytearray((folder / person_entry("ann")[key]).read_bytes())
    content[offset : offset + len(junk)] = junk
    (folder / "damaged").write_bytes(content)
    dataset = opened(folder, row(person=person_entry("ann") | {key: "damaged"}))
    try:
        example = dataset[0]
    except DataError:
        return
    assert example.image.shape == (*RESOLUTION, 3)
    assert example.person_pose.isfinite().all()


def test_an_open_manifest_takes_little_more_memory_than_its_text(folder):
    path = write_manifest(folder, *[row()] * 4000)  # enough to outweigh the file's buffer
    tracemalloc.start()
    dataset = open_dataset(path, RESOLUTION)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * len(dataset) * len(json.dumps(row()))
