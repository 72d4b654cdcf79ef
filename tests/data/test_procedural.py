from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast.data import Procedural, open_dataset
from mmvto_fast.data.layout.questions import Closed, Layout, Outer, Rolled, Sleeve, Tucked
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, Joint, Part
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import Styling, random_outfit
from mmvto_fast.model.conditions import GARMENT_KINDS, LAYOUT_ANSWER_COUNTS

SMALL = (64, 32)
INDICES = st.integers(0, 99_999)


def parts_at(person, points):
    return [Part(person.parts[int(y), int(x)]) for x, y in points]


def test_an_item_depends_on_seed_split_and_index_only():
    dataset = open_dataset("procedural", SMALL, seed=3)
    others = [dataset[6], Procedural(SMALL, seed=4)[5], Procedural(SMALL, "test", seed=3)[5]]
    torch.testing.assert_close(dataset[5], Procedural(SMALL, seed=3)[5], rtol=0, atol=0)
    assert not any(torch.equal(dataset[5].image, other.image) for other in others)
    assert dataset.scene(-1) == dataset.scene(len(dataset) - 1)
    with pytest.raises(IndexError):
        dataset[len(dataset)]


def test_splits_share_no_figure_and_no_garment():
    def cast(split):
        scenes = map(Procedural(SMALL, split).scene, range(1000))
        return {member for scene in scenes for member in (scene.figure, *scene.outfit) if member}

    assert not cast("train") & cast("test")


def test_both_stages_of_training_see_the_same_picture():
    small, large = Procedural(SMALL)[1], Procedural((1024, 512))[1]
    shrunk = large.image.float().view(64, 16, 32, 16, 3).mean((1, 3))
    assert (shrunk - small.image).abs().mean() < 8
    torch.testing.assert_close(small.person_pose, large.person_pose)


@pytest.mark.parametrize("kinds", [(), ("lower",), ("lower", "upper"), GARMENT_KINDS])
def test_kinds_fixes_the_garments(kinds):
    for example in map(Procedural(SMALL, kinds=kinds).__getitem__, range(4)):
        assert example.present.tolist() == [kind in kinds for kind in GARMENT_KINDS]
        assert example.garments.shape == (len(kinds), *SMALL, 3)


def test_the_default_mixes_garment_counts_and_lay_flat_with_worn():
    examples = list(map(Procedural(SMALL).__getitem__, range(30)))
    assert {len(example.garments) for example in examples} == {1, 2, 3}
    poses = torch.cat([example.garment_poses[example.present] for example in examples])
    assert 0.3 < (poses == -1).flatten(1).all(1).float().mean() < 0.9


@pytest.mark.parametrize(
    ("argument", "value"), [("kinds", "upper"), ("kinds", ["hat"]), ("split", "val"), ("resolution", (64, 0))]
)
def test_a_wrong_argument_is_named(argument, value):
    with pytest.raises(ValueError, match=f"{argument} must"):
        Procedural(**{"resolution": SMALL, argument: value})


@settings(derandomize=True, max_examples=60)
@given(INDICES)
def test_figures_are_whole_with_true_keypoints_and_every_garment_showing(index):
    scene = Procedural(SMALL).scene(index)
    person = draw_person(scene, 256)
    assert not person.parts[[0, -1]].any()
    assert not person.parts[:, [0, -1]].any()
    assert Part.BACKGROUND not in parts_at(person, person.keypoints)
    assert set(parts_at(person, person.keypoints[[Joint.NOSE, *range(Joint.RIGHT_EYE, 18)]])) == {Part.HEAD}
    elbows, wrists = person.keypoints[[[Joint.RIGHT_ELBOW, Joint.LEFT_ELBOW], [Joint.RIGHT_WRIST, Joint.LEFT_WRIST]]]
    assert parts_at(person, wrists + 0.2 * (wrists - elbows)) == [Part.ARMS] * 2
    assert person.keypoints[Joint.RIGHT_SHOULDER, 0] < person.keypoints[Joint.LEFT_SHOULDER, 0]
    for kind, part in GARMENT_PARTS.items():
        assert (person.mask([part]).mean() > 0.01) == any(scene.outfit.only(kind))
    # No thigh pokes through a skirt.
    assert not person.mask([Part.LEGS])[: int(person.keypoints[Joint.RIGHT_HIP, 1]) + 20].any()


def test_layout_answers_match_the_model_and_all_that_can_be_drawn_occur():
    answers = [type(answer) for answer in Layout()]
    assert tuple(map(len, answers)) == LAYOUT_ANSWER_COUNTS
    layouts = [Procedural(SMALL).scene(index).layout for index in range(300)]
    seen = [set(column) for column in zip(*layouts, strict=True)]
    assert seen[:4] == [set(question) - {0} for question in (Sleeve, Rolled, Tucked, Outer)]
    assert seen[4] == {Closed.NO_OUTER_TOP, Closed.YES, Closed.NO}


@settings(derandomize=True, max_examples=60)
@given(INDICES, st.sampled_from(Styling._fields))
def test_styling_changes_the_picture_exactly_when_it_changes_the_layout(index, choice):
    scene = Procedural(SMALL).scene(index)
    off, on = (scene._replace(styling=scene.styling._replace(**{choice: value})) for value in (False, True))
    changed = (np.asarray(draw_person(off, 256).picture) != np.asarray(draw_person(on, 256).picture)).any(-1).sum()
    assert changed > 100 if off.layout != on.layout else changed == 0


def test_sleeves_and_tucking_move_pixels_the_right_way():
    scene = Procedural(SMALL, kinds=["upper"]).scene(0)

    def area(part, sleeve, **styling):
        outfit = scene.outfit._replace(outer=None, top=scene.outfit.top._replace(sleeve=sleeve))
        return draw_person(scene._replace(outfit=outfit, styling=Styling(**styling)), 256).mask([part]).sum()

    assert (np.diff([area(Part.ARMS, sleeve) for sleeve in list(Sleeve)[1:]]) < 0).all()
    assert area(Part.ARMS, Sleeve.LONG, rolled=True) > area(Part.ARMS, Sleeve.LONG)
    assert area(Part.LOWER, Sleeve.SHORT, tucked=True) > area(Part.LOWER, Sleeve.SHORT)


def test_another_top_changes_the_upper_slot_and_nothing_else_of_the_person():
    dataset = Procedural(SMALL, kinds=["upper", "lower"])
    scene, before = dataset.scene(2), dataset[2]
    outfit = random_outfit(Random(0), ["upper"])._replace(bottom=scene.outfit.bottom)
    after = dataset.render(scene._replace(outfit=outfit), 2)
    assert not torch.equal(after.garments[0], before.garments[0])
    assert torch.equal(after.garments[1], before.garments[1])
    assert torch.equal(after.image[44:], before.image[44:])
    assert torch.equal(after.person_pose, before.person_pose)


def test_the_tattoo_shows_in_the_target_only():
    dataset = Procedural((256, 128), kinds=["upper"])
    for index in range(8):
        scene = dataset.scene(index)._replace(styling=Styling(rolled=True))
        other = scene._replace(figure=scene.figure._replace(tattoo=(255, 0, 0)))
        first, second = dataset.render(scene, index), dataset.render(other, index)
        assert not torch.equal(first.image, second.image)
        assert torch.equal(first.agnostic, second.agnostic)
