import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from mmvto_fast.data.preprocess.backdrop import off_backdrop
from mmvto_fast.data.preprocess.masks import dilated
from tests.support.devices import first_always

HEIGHT, WIDTH = 256, 192
OUTLINE = np.array([(60, 40), (132, 40), (170, 90), (140, 100), (140, 220), (52, 220), (52, 100), (22, 90)])
SHADINGS = {
    "plain": lambda x, y: 0 * x,
    "shaded": lambda x, y: y + x / 3,
    "vignetted": lambda x, y: x**2 + y**2,
    "dark corners": lambda x, y: (x**2 + y**2) ** 2,
    "spotlit": lambda x, y: -np.exp(-(x**2 + y**2) / 0.8),
    "floor": lambda x, y: np.tanh(4 * y - 2),
}


def product_photo(shading, garment, rng):
    """A top on a backdrop that shades by 21 to 45 levels, with noise and JPEG's errors; and its true mask."""
    outline = Image.new("L", (WIDTH, HEIGHT))
    corners = OUTLINE + rng.uniform(-5, 5, OUTLINE.shape)
    corners[4:6, 1] += 50 * (garment == "off the edge")
    ImageDraw.Draw(outline).polygon(corners.ravel().tolist(), 255)
    mask = np.asarray(outline) > 0

    y, x = np.meshgrid(np.linspace(-1, 1, HEIGHT), np.linspace(-1, 1, WIDTH), indexing="ij")
    shade, brightest = SHADINGS[shading](x + rng.uniform(-0.2, 0.2), y), rng.uniform(232, 247)
    backdrop = brightest - rng.uniform(21, 45) * (shade - shade.min()) / max(np.ptp(shade), 1e-9)
    if garment == "with a shadow":
        backdrop -= np.roll(np.asarray(outline.filter(ImageFilter.GaussianBlur(5))), (4, 4), (0, 1)) / 25
    cloth = np.zeros((HEIGHT, WIDTH, 3))
    cloth += brightest + rng.uniform(4, 8) if "white" in garment else rng.uniform(10, 190, 3)
    if garment == "white with a print":
        cloth[70:170, 62:130] = 20
    pixels = np.where(mask[..., None], cloth, backdrop[..., None]) + rng.normal(0, rng.choice(3), cloth.shape)
    file = io.BytesIO()
    Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=int(rng.integers(80, 99)))
    return Image.open(file), mask


def overlap(picture, want):
    found = off_backdrop(picture)
    return (found & want).sum() / (found | want).sum()


@pytest.mark.parametrize("garment", ["coloured", "white", "white with a print", "with a shadow", "off the edge"])
@pytest.mark.parametrize("shading", first_always(reversed(SHADINGS), 2))
def test_a_garment_is_cut_out_of_a_studio_backdrop(shading, garment):
    """The measurement in docs/data.md."""
    assert min(overlap(*product_photo(shading, garment, np.random.default_rng(seed))) for seed in range(3)) >= 0.95


def test_a_white_collar_that_meets_the_backdrop_is_not_emptied():
    pixels = np.full((HEIGHT, WIDTH), 246, np.uint8)
    pixels[40:220, 30:160] = 30
    pixels[40:70, 60:64] = pixels[64:70, 60:130] = 246
    assert off_backdrop(Image.fromarray(pixels).convert("RGB"))[64:70, 64:130].all()


def test_a_tightly_cropped_garment_is_cut_out():
    want = np.pad(np.ones((250, 186), bool), 3)
    assert overlap(Image.fromarray(np.where(want, 90, 255).astype(np.uint8)).convert("RGB"), want) == 1


def test_a_curved_gap_between_sleeve_and_body_is_backdrop():
    want = np.zeros((HEIGHT, WIDTH), bool)
    want[40:220, 30:160] = True
    want[70:150, 45:70] = want[150:220, 45:50] = False
    assert overlap(Image.fromarray(np.where(want, 30, 246).astype(np.uint8)).convert("RGB"), want) == 1


@given(st.integers(200, 255), st.integers(0, 40), st.integers(20, 60), st.sampled_from([4, 50, 200]))
def test_a_garment_is_found_with_its_white_print_and_without_specks(backdrop, left, width, contrast):
    want = np.zeros((128, 96), bool)
    want[30:100, left : left + width] = True
    pixels = np.where(want, backdrop - contrast, backdrop).astype(np.uint8)
    pixels[50:60, left + 5 : left + 12] = backdrop
    pixels[5, 90] = 0
    assert (off_backdrop(Image.fromarray(pixels).convert("RGB")) == want).all()


REFUSED = {
    "busy": (Image.frombytes("L", (8, 8), np.random.default_rng(0).bytes(64)).resize((96, 96), 0), "needs a mask"),
    "only shading": (Image.linear_gradient("L"), "no garment"),
    "blank": (Image.new("L", (9, 9)), "no garment"),
    "one pixel": (Image.new("L", (1, 1)), "no garment"),
    "one row": (Image.new("L", (2000, 1)), "no garment"),
}


@pytest.mark.parametrize(("picture", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_photo_that_cannot_be_cut_out_is_refused(picture, cause):
    with pytest.raises(ValueError, match=cause):
        off_backdrop(picture.convert("RGB"))


@given(st.integers(0, 11), st.integers(0, 19), st.integers(0, 25))
def test_dilation_reaches_exactly_its_radius(row, column, radius):
    y, x = np.indices((12, 20))
    assert (dilated((y == row) & (x == column), radius) == (np.maximum(abs(y - row), abs(x - column)) <= radius)).all()
