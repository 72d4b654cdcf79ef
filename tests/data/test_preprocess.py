from itertools import combinations
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmvto_fast.data.layout.questions import Layout, Sleeve
from mmvto_fast.data.preprocess import prepare
from mmvto_fast.data.preprocess.agnostic import agnostic_image
from mmvto_fast.data.preprocess.framing import Box, Frame
from mmvto_fast.data.preprocess.photos import GARMENT_PARTS, Joint, Part, PersonPhoto
from mmvto_fast.data.procedural.drawing import draw_person
from mmvto_fast.data.procedural.scene import Styling, random_scene

KINDS = [kinds for count in (1, 2, 3) for kinds in combinations(GARMENT_PARTS, count)]
RESOLUTIONS = st.sampled_from([(64, 32), (128, 96), (48, 48), (512, 256)])


@st.composite
def boxes_in_photos(draw):
    width, height = draw(st.integers(50, 1500)), draw(st.integers(50, 1500))
    left, top = draw(st.integers(0, width - 20)), draw(st.integers(0, height - 20))
    return Box(left, top, draw(st.integers(left + 20, width)), draw(st.integers(top + 20, height))), (width, height)


def repainted(person, mask):
    pixels = np.array(person.picture)
    pixels[mask] ^= 0xFF
    return person._replace(picture=Image.fromarray(pixels))


def kept_pixels(person, kinds):
    """Where the agnostic image depends on the photo."""
    opposite = repainted(person, np.ones(person.parts.shape, bool))
    return (np.asarray(agnostic_image(person, kinds)) != np.asarray(agnostic_image(opposite, kinds))).any(-1)


def bare_armed_person():
    scene = random_scene(Random(0), ["upper"])
    outfit = scene.outfit._replace(outer=None, top=scene.outfit.top._replace(sleeve=Sleeve.SLEEVELESS))
    stance = scene.stance._replace(arms=((0.3, 0.25),) * 2)
    return draw_person(scene._replace(outfit=outfit, stance=stance, styling=Styling()), 512)


@settings(derandomize=True, max_examples=200)
@given(boxes_in_photos(), RESOLUTIONS)
def test_frames_neither_cut_nor_distort(box_in_photo, resolution):
    box, size = box_in_photo
    for window, _ in (Frame.for_person(box, size, resolution), Frame.for_garment(box, resolution)):
        assert (np.array(window[:2]) <= box[:2]).all()
        assert (np.array(window[2:]) >= box[2:]).all()
        assert window.size[0] == pytest.approx(window.size[1] * resolution[1] / resolution[0], abs=1)


@pytest.mark.parametrize(
    ("person", "window"),
    [
        (Box(300, 50, 700, 1024), Box(244, 0, 756, 1024)),  # cropped round the person, not the centre
        (Box(0, 50, 300, 1024), Box(0, 0, 512, 1024)),  # never padded while a crop will do
        (Box(84, 50, 684, 1024), Box(72, -224, 696, 1024)),  # too wide: padded above
        (Box(84, 0, 684, 1024), Box(72, 0, 696, 1248)),  # or below, when the photo cuts the head
    ],
)
def test_person_windows(person, window):
    assert Frame.for_person(person, (768, 1024), (1024, 512)).window == window


@settings(derandomize=True)
@given(boxes_in_photos(), RESOLUTIONS)
def test_keypoints_move_with_the_picture(box_in_photo, resolution):
    box, size = box_in_photo
    picture = Image.new("RGB", size)
    picture.paste((255, 255, 255), box)
    frame = Frame.for_garment(box.grown(15, 40)._replace(left=box.left - 50), resolution)
    centre = np.add(box[:2], box[2:]) / 2
    pose = frame.pose(np.array([centre, (np.nan, np.nan), (frame.window.right + 1, centre[1])], np.float32))
    brightness = np.asarray(frame.picture(picture, (0, 0, 0)))[..., 0]
    centroid = [np.average(index + 0.5, weights=brightness) for index in np.indices(resolution)[::-1]]
    assert pose[0] * resolution[::-1] == pytest.approx(centroid, abs=0.5)
    assert (pose[1:] == -1).all()


@settings(derandomize=True)
@given(st.integers(), st.sampled_from(KINDS), RESOLUTIONS)
def test_no_replaced_pixel_reaches_the_agnostic_image_and_no_other_a_cut_out(seed, kinds, resolution):
    person = draw_person(random_scene(Random(seed), kinds), 256)
    replaced = person.mask([GARMENT_PARTS[kind] for kind in kinds])

    def prepared(photo):
        return prepare(photo, {kind: photo.garment(kind) for kind in kinds}, Layout(), resolution)

    assert torch.equal(prepared(repainted(person, replaced)).agnostic, prepared(person).agnostic)
    assert torch.equal(prepared(repainted(person, ~replaced)).garments, prepared(person).garments)


@pytest.mark.parametrize(
    ("kind", "shown", "hidden"),
    [
        ("upper", [Part.HEAD, Part.LOWER, Part.LEGS, Part.SHOES], [Part.NECK]),
        ("lower", [Part.HEAD, Part.UPPER, Part.ARMS, Part.NECK, Part.SHOES], [Part.LEGS]),
    ],
)
def test_the_blank_is_a_box_with_the_rest_pasted_back(kind, shown, hidden):
    person = bare_armed_person()
    kept, box = kept_pixels(person, [kind]), Box.around(person.parts)
    assert all(kept[person.mask([part])].mean() > 0.85 for part in shown)
    assert not (kept & person.mask([Part.BACKGROUND, *hidden]))[box.slices].any()
    assert kept[:, 0].all()


def test_hands_are_kept_and_arms_are_not():
    person = bare_armed_person()
    kept, arms = kept_pixels(person, ["upper"]), person.mask([Part.ARMS])
    low, high = sorted(int(y) for y in person.keypoints[[Joint.RIGHT_WRIST, Joint.LEFT_WRIST], 1])
    assert kept[high + 4 :][arms[high + 4 :]].mean() > 0.95
    assert not (kept & arms)[: low - 4].any()


@pytest.mark.parametrize("wrist", [(np.nan, np.nan), (-500, 200), (128, 9000)])
def test_no_hand_is_kept_for_a_wrist_that_is_missing_or_far_off(wrist):
    person = bare_armed_person()
    person.keypoints[[Joint.RIGHT_WRIST, Joint.LEFT_WRIST]] = wrist
    assert not (kept_pixels(person, ["upper"]) & person.mask([Part.ARMS])).any()


def test_cloth_that_the_parser_missed_is_hidden_too():
    parts = np.full((1000, 500), Part.BACKGROUND, np.uint8)
    parts[100:500, 100:400], parts[500:900, 100:400] = Part.UPPER, Part.LOWER
    person = PersonPhoto(Image.new("RGB", (500, 1000)), parts, np.full((18, 2), np.nan, np.float32))
    kept = kept_pixels(person, ["upper"])
    assert not kept[95:504, 95:405].any()
    assert kept[504:900, 100:400].all()
