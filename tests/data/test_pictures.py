import os
import struct
from itertools import product

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from mmvto_fast.data import DataError, decoding
from mmvto_fast.data.pictures import read_labels, read_mask, read_picture, read_unmasked_garment
from mmvto_fast.data.preprocess import framing

D50 = (0.9642, 1, 0.8249)
SRGB_PRIMARIES = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)
P3_PRIMARIES = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
SQUARE = np.pad(np.ones((8, 8), bool), 4)


def icc_profile(kind, tags):
    """`kind` is the header's device class, colour space and connection space."""
    tags = {b"wtpt": xyz(D50), **tags}
    start, directory, body = 132 + 12 * len(tags), struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        directory += name + struct.pack(">II", start + len(body), len(content))
        body += content
    header = struct.pack(">I4x4s12s12x4s28x", start + len(body), b"\2\x10", kind, b"acsp") + xyz(D50)[8:]
    return header.ljust(128, b"\0") + directory + body


def xyz(values):
    return struct.pack(">4s4x3i", b"XYZ ", *(round(value * 2**16) for value in values))


LINEAR = struct.pack(">4s4xI", b"curv", 0)
LINEAR_GREY = icc_profile(b"mntrGRAYXYZ ", {b"kTRC": LINEAR})
LINEAR_P3 = icc_profile(
    b"mntrRGB XYZ ",
    dict(
        zip(
            (b"rXYZ", b"gXYZ", b"bXYZ", b"rTRC", b"gTRC", b"bTRC"),
            [*map(xyz, P3_PRIMARIES), *[LINEAR] * 3],
            strict=True,
        )
    ),
)
# A press whose cyan ink is neutral, with a lightness of 60, and whose other inks are black.
_LAB_CORNERS = b"".join(
    bytes([0 if any(rest) else 153 if cyan else 255, 128, 128]) for cyan, *rest in product((0, 1), repeat=4)
)
_RAMP, _IDENTITY = bytes(range(256)), np.eye(3, dtype=int).ravel() * 2**16
GREY_PRESS = icc_profile(
    b"prtrCMYKLab ",
    {b"A2B0": struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *_IDENTITY) + 4 * _RAMP + _LAB_CORNERS + 3 * _RAMP},
)


def srgb_levels(linear):
    return 255 * (1.055 * np.asarray(linear) ** (1 / 2.4) - 0.055)


def saved(tmp_path, picture, name="picture.png", **options):
    picture.save(tmp_path / name, **options)
    return str(tmp_path / name)


P3_COLOUR = (150, 40, 20)
P3_IN_SRGB = srgb_levels(np.linalg.solve(np.transpose(SRGB_PRIMARIES), np.divide(P3_COLOUR, 255) @ P3_PRIMARIES))
PROFILED = {
    "RGB": ("RGB", P3_COLOUR, "a.png", LINEAR_P3, P3_IN_SRGB),
    "JPEG": ("RGB", P3_COLOUR, "a.jpg", LINEAR_P3, P3_IN_SRGB),
    "RGBA": ("RGBA", P3_COLOUR, "a.png", LINEAR_P3, P3_IN_SRGB),
    "transparent": ("RGBA", (*P3_COLOUR, 0), "a.png", LINEAR_P3, [255] * 3),
    "palette": ("P", P3_COLOUR, "a.png", LINEAR_P3, P3_IN_SRGB),
    "grey": ("L", 51, "a.png", LINEAR_GREY, srgb_levels([0.2] * 3)),
    "grey and alpha": ("LA", (51, 255), "a.png", LINEAR_GREY, srgb_levels([0.2] * 3)),
    "CMYK": ("CMYK", (255, 0, 0, 0), "a.tif", GREY_PRESS, srgb_levels([(76 / 116) ** 3] * 3)),
    "CMYK JPEG": ("CMYK", (255, 0, 0, 0), "a.jpg", GREY_PRESS, srgb_levels([(76 / 116) ** 3] * 3)),
    "broken": ("RGB", P3_COLOUR, "a.png", b"no profile", P3_COLOUR),
    "cut off": ("RGB", P3_COLOUR, "a.png", LINEAR_P3[:150], P3_COLOUR),
    "of another mode": ("RGB", P3_COLOUR, "a.png", GREY_PRESS, P3_COLOUR),
}


@pytest.mark.parametrize(("mode", "colour", "name", "profile", "want"), PROFILED.values(), ids=PROFILED)
def test_photos_are_converted_to_srgb_by_their_profile(tmp_path, mode, colour, name, profile, want):
    path = saved(tmp_path, Image.new(mode, (8, 8), colour), name, icc_profile=profile)
    assert read_picture(path).getpixel((4, 4)) == pytest.approx(tuple(want), abs=2)


def test_an_srgb_profile_changes_no_pixel(tmp_path):
    picture = Image.frombytes("RGB", (32, 32), np.random.default_rng(0).bytes(3072))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert read_picture(saved(tmp_path, picture, icc_profile=profile)).tobytes() == picture.tobytes()


def test_a_garment_is_converted_and_a_parse_map_is_not(tmp_path):
    path = saved(tmp_path, Image.fromarray(SQUARE * np.uint8(51)), icc_profile=LINEAR_GREY)
    assert read_unmasked_garment(path).picture.getpixel((8, 8)) == pytest.approx(tuple(srgb_levels([0.2] * 3)), abs=2)
    assert (read_labels(path, None) == SQUARE * 51).all()


def square(inside, outside):
    return Image.fromarray(np.where(SQUARE[..., None], inside, outside).astype(np.uint8))


MASKS = {
    "white on transparent": square((255, 255, 255, 255), (255, 255, 255, 0)),
    "black on transparent": square((0, 255), (0, 0)),
    "cut-out": square((0, 0, 128, 200), (255, 255, 255, 40)),
    "palette": square((0, 0, 128, 255), (255, 255, 255, 0)).quantize(),
    "opaque alpha": square((255, 255), (0, 255)),
}


@pytest.mark.parametrize("picture", MASKS.values(), ids=MASKS)
def test_a_mask_and_a_garment_use_their_alpha(tmp_path, picture):
    assert (read_mask(saved(tmp_path, picture), (16, 16)) == SQUARE).all()
    assert (read_unmasked_garment(saved(tmp_path, picture)).mask == SQUARE).all()


def test_a_stray_transparent_pixel_is_no_outline(tmp_path):
    picture = square((255, 255), (0, 255))
    picture.putpixel((0, 0), (0, 0))
    assert (read_mask(saved(tmp_path, picture), None) == SQUARE).all()


@pytest.mark.parametrize(
    ("inside", "outside", "cause"), [((0, 255), (255, 255), "inverted"), ((255, 0), (0, 0), "empty")]
)
def test_a_mask_that_marks_no_garment_is_refused(tmp_path, inside, outside, cause):
    with pytest.raises(DataError, match=rf"picture\.png: .*{cause}"):
        read_mask(saved(tmp_path, square(inside, outside)), None)


def test_50_megapixels_at_3_to_2_are_read(tmp_path):
    (tmp_path / "large.pbm").write_bytes(b"P4 5792 8688 " + bytes(5792 // 8 * 8688))
    assert decoding.decode(str(tmp_path / "large.pbm")).size == (5792, 8688)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [b"16385 9", b"12000 9000", b"60000 60000"])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, size):
    (tmp_path / "huge.ppm").write_bytes(b"P6 " + size + b" 255 ")
    with pytest.raises(DataError, match=r"huge\.ppm: .*limit"):
        read_picture(str(tmp_path / "huge.ppm"))


def test_a_window_too_large_to_pad_shows_the_same(monkeypatch):
    picture = Image.linear_gradient("L").convert("RGB")
    frame = framing.Frame(framing.Box(-64, -256, 320, 512), (48, 24))
    want = frame.picture(picture, (9, 9, 9))
    monkeypatch.setattr(framing, "MAX_WINDOW_PIXELS", 384 * 768 // 4)
    assert (frame.picture(picture, (9, 9, 9)).int() - want).abs().max() <= 2


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(DataError, match="ordinary file"):
        read_picture(str(tmp_path / "pipe.png"))


@pytest.mark.parametrize("kind", [RuntimeError, EOFError, struct.error, IndexError, MemoryError])
def test_any_decoders_error_names_the_file(tmp_path, monkeypatch, kind):
    def fail(_):
        raise kind

    path = saved(tmp_path, Image.new("RGB", (8, 8)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    with pytest.raises(DataError, match=rf"picture\.png: cannot be decoded: {kind.__name__}"):
        read_picture(path)


@pytest.mark.parametrize(
    ("installed", "advice"), [(False, r"pip install 'mmvto_fast\[heic\]'"), (True, "it is damaged")]
)
def test_heic_that_cannot_be_read_is_named(tmp_path, monkeypatch, installed, advice):
    monkeypatch.setattr(decoding, "_register_heic", lambda: installed)
    (tmp_path / "photo.jpg").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(300))
    with pytest.raises(DataError, match=rf"photo\.jpg: cannot read this HEIC picture: {advice}"):
        read_picture(str(tmp_path / "photo.jpg"))


def test_heic_is_read_with_its_profile(tmp_path):
    heif = pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (64, 64), P3_COLOUR))
    path = saved(tmp_path, heif, "photo.heic", quality=100, icc_profile=LINEAR_P3)
    assert read_picture(path).getpixel((8, 8)) == pytest.approx(tuple(P3_IN_SRGB), abs=4)
