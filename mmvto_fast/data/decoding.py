"""From a picture file to upright 8-bit pixels, and from those to sRGB."""

from __future__ import annotations

import io
import os
import stat
import warnings
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from itertools import product

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

MAX_FILE_BYTES = 2**30
MAX_SIDE, MAX_PIXELS = 16_384, 89_000_000  # past that many pixels, Pillow warns of a decompression bomb
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")  # bytes 8 to 11 of the file
# The mode that a profile describes, for each mode that is not a kind of RGB.
PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}


def decode(path: str) -> Image.Image:
    """The stored values, turned as EXIF says. A `ValueError` says what is wrong with the file's content."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"a picture must be an ordinary file of at most {MAX_FILE_BYTES:,} bytes")
    reads_heic = _register_heic()
    with open(path, "rb") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                picture = Image.open(file)
            if max(picture.size) > MAX_SIDE or picture.width * picture.height > MAX_PIXELS:  # known from the header
                limit = f"the limit is {MAX_SIDE:,} a side and {MAX_PIXELS:,} pixels"
                raise ValueError(f"is {picture.width} wide and {picture.height} high, but {limit}")
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
        except UnidentifiedImageError as error:
            file.seek(8)
            if file.read(4) in HEIC_BRANDS:
                advice = "it is damaged" if reads_heic else "pip install 'mmvto_fast[heic]', or save it as a JPEG"
                raise ValueError(f"cannot read this HEIC picture: {advice}") from error
            raise ValueError("not a picture, or cut off in its header") from error
        except (OSError, ValueError):
            raise
        except Exception as error:  # each decoder has its own: RuntimeError, SyntaxError, EOFError, struct.error
            raise ValueError(f"cannot be decoded: {str(error) or type(error).__name__}") from error
    if picture.mode.startswith(("I", "F")):  # converting these would clip them to white
        raise ValueError(f"must have 8 bits a channel, but its mode is {picture.mode}")
    return picture


def to_srgb(picture: Image.Image) -> Image.Image:
    """RGB without alpha, converted by the picture's ICC profile if it has one."""
    mode, profile = PROFILE_MODES.get(picture.mode, "RGB"), picture.info.get("icc_profile")
    transform = _transform_to_srgb(profile, mode) if isinstance(profile, bytes) else None
    colours = picture.convert("RGBA") if picture.mode == "P" else picture  # Pillow warns if a palette's alpha is lost
    if transform:
        colours = transform.apply(colours if colours.mode == mode else colours.convert(mode))
    return colours if colours.mode == "RGB" else colours.convert("RGB")


@lru_cache(maxsize=8)  # a data set has few profiles
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is sRGB already. As in a browser, a broken one or one for another mode is ignored."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        probe = np.array([list(product(range(0, 256, 17), repeat=3))], np.uint8)
        if abs(np.asarray(transform.apply(Image.fromarray(probe)), np.int16) - probe).max() <= 1:
            return None
    return transform


@cache
def _register_heic() -> bool:
    if installed := find_spec("pillow_heif") is not None:
        import_module("pillow_heif").register_heif_opener()
    return installed
