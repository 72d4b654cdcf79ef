"""However a parser goes wrong, the old garment is hidden or the file is refused."""

from random import Random

import numpy as np
import pytest
from PIL import Image

from mmvto_fast.data import DataError, open_dataset
from mmvto_fast.data.batch import SPLITS
from mmvto_fast.data.preprocess.agnostic import agnostic_image
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, GREY, Joint, Part
from mmvto_fast.data.preprocess.replacement import replaced_kinds, replaced_pixels
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import random_scene
from mmvto_fast.data.records import PersonFiles
from mmvto_fast.data.sources.schemes import parsed_person
from mmvto_fast.data.sources.subjects import open_person
from tests.data.drawn_files import person_entry, row, write_manifest, write_manifest_files

# In the order of `Part`.
SCHEME_LABELS = {
    "cihp": [0, 13, 10, 14, 16, 17, 11, 5, 9, 6],  # feet as legs, since a shoe's label alone gives the scheme away
    "dress_code": [0, 11, 11, 14, 13, 9, 17, 4, 6, 7],
    "pascal": [0, 1, 2, 4, 6, 6, 2, 2, 5, 2],
    "silhouette": [0, *[1] * 9],
}


def drawn(seed, *kinds):
    return draw_person(random_scene(Random(seed), kinds), 256)


def shows(person, given, garment):
    return (np.asarray(agnostic_image(person, [given]))[garment] != GREY).any()


def mislabelled(person, kind, label, shares):
    """The garment's rows between these shares of it get another kind's label."""
    garment, parts = person.mask([GARMENT_PARTS[kind]]), person.parts.copy()
    first, last = np.quantile(garment.nonzero()[0], shares).astype(int)
    parts[first : last + 1][garment[first : last + 1]] = GARMENT_PARTS[label]
    return person._replace(parts=parts), garment


@pytest.mark.parametrize("name", ["cihp", "viton_hd", "dress_code"])
@pytest.mark.parametrize("written", SCHEME_LABELS)
def test_only_the_scheme_that_a_map_was_written_in_reads_it(written, name):
    for seed, kind in enumerate([*GARMENT_PARTS] * 3):
        person = drawn(seed, kind)
        labels = np.array(SCHEME_LABELS[written], np.uint8)[person.parts]
        # The two public schemes are told apart with no pose too.
        for keypoints in (person.keypoints, person.keypoints * np.nan)[: 1 + (written in ("cihp", "dress_code"))]:
            if written == name.replace("viton_hd", "cihp"):
                assert parsed_person(person.picture, labels, keypoints, name).parts.any()
            else:
                with pytest.raises(ValueError, match=f"going by the {name} labels"):
                    parsed_person(person.picture, labels, keypoints, name)


def test_a_wrong_scheme_is_refused_in_every_split_and_for_one_person(tmp_path):
    folder, entry = write_manifest_files(tmp_path), person_entry("ann") | {"labels": "cihp"}
    manifest = write_manifest(folder, *(row(person=entry, split=split) for split in SPLITS))
    for split in SPLITS:
        with pytest.raises(DataError, match=r"ann\.png: going by the cihp labels"):
            open_dataset(manifest, (64, 32), split)[0]
    with pytest.raises(DataError, match=r"ann\.png: going by the cihp labels"):
        open_person(PersonFiles(f"{folder}/ann.jpg", f"{folder}/ann.png", "cihp", f"{folder}/ann.json"), (64, 32))


@pytest.mark.parametrize("shares", [(0, 0.01), (0, 0.4), (0.3, 0.6), (0.6, 1), (0, 1)])
@pytest.mark.parametrize(
    ("kind", "label", "given"),
    [
        ("upper", "full", "upper"),
        ("lower", "full", "lower"),
        ("full", "upper", "upper"),
        ("full", "lower", "lower"),
        ("full", "upper", "full"),
    ],
)
def test_a_garment_that_is_partly_labelled_as_a_dress_or_the_reverse_is_hidden(kind, label, given, shares):
    for seed in range(4):
        person, garment = mislabelled(drawn(seed, kind), kind, label, shares)
        assert not shows(person, given, garment)


@pytest.mark.parametrize(
    ("kind", "label", "given", "shares"),
    [
        ("lower", "upper", "lower", (0, 1)),
        ("lower", "upper", "lower", (0, 0.5)),
        ("upper", "lower", "upper", (0.7, 1)),
        ("full", "upper", "lower", (0, 0.4)),
        ("full", "lower", "upper", (0.6, 1)),
    ],
)
def test_a_garment_that_is_labelled_as_the_other_half_is_hidden(kind, label, given, shares):
    for seed in range(4):
        person, garment = mislabelled(drawn(seed, kind), kind, label, shares)
        assert not shows(person, given, garment)


def test_true_labels_hide_nothing_more():
    for seed in range(20):
        person = drawn(seed, "upper")
        for kind in ("upper", "lower"):
            assert replaced_kinds(person, [kind]) == {kind}
            assert (replaced_pixels(person, [kind]) == person.mask([GARMENT_PARTS[kind]])).all()


@pytest.mark.parametrize("kind", ["upper", "lower"])
def test_a_dress_stays_under_a_new_jacket_and_over_new_trousers(kind):
    assert all(replaced_kinds(drawn(seed, kind, "full"), [kind]) == {kind} for seed in range(4))


def test_a_bare_chest_can_be_dressed():
    person = drawn(0, "upper")
    labels = np.array(SCHEME_LABELS["cihp"], np.uint8)[np.where(person.parts == Part.UPPER, Part.NECK, person.parts)]
    bare = parsed_person(Image.new("RGB", person.picture.size), labels, person.keypoints, "cihp")
    assert replaced_kinds(bare, ["upper"]) == {"upper"}
    assert not shows(bare, "upper", tuple(person.keypoints[Joint.NECK, ::-1].astype(int) + np.array([20, 0])))
