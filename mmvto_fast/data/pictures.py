"""Readers for photos, masks and parse maps. A `size` is the photo's (width, height), or None if it is unknown."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageOps

from mmvto_fast.data.errors import blaming
from mmvto_fast.data.preprocess.ground import off_plain_ground
from mmvto_fast.data.preprocess.photos import GarmentPhoto, Labels, Mask, Part

MASK_THRESHOLD = 128  # masks come as JPEGs, with every grey level
# Admits a 50-megapixel camera. Sides are bounded rather than the area, because framing pads a thin picture out.
MAX_SIDE = 8192


def read_picture(path: str) -> Image.Image:
    """An upright RGB picture, white where the file is transparent."""
    with blaming(path):
        return _on_white(_decode(path))


def read_unmasked_garment(path: str) -> GarmentPhoto:
    """A lay-flat photo that has no mask: the garment is what is opaque, or else what stands out from the ground."""
    with blaming(path):
        decoded = _decode(path)
        picture = _on_white(decoded)
        if decoded.has_transparency_data:
            opaque = np.asarray(decoded.convert("RGBA").getchannel("A")) >= MASK_THRESHOLD
            if opaque.any() and not opaque.all():
                return GarmentPhoto.lay_flat(picture, opaque)
        return GarmentPhoto.lay_flat(picture, off_plain_ground(picture))


def read_mask(path: str, size: tuple[int, int] | None) -> Mask:
    with blaming(path):
        mask = np.asarray(_decode_annotation(path, size).convert("L")) >= MASK_THRESHOLD
        if not mask.any():
            raise ValueError(f"the mask is empty: no grey level reaches {MASK_THRESHOLD}")
        return mask


def read_parse_map(path: str, size: tuple[int, int] | None, label_parts: Mapping[int, Part]) -> Labels:
    """The `Part` at each pixel. The file's palette indices are its labels."""
    with blaming(path):
        labels = _decode_annotation(path, size)
        if labels.mode not in ("P", "L"):
            raise ValueError(f"a parse map must hold palette indices or grey levels, but this one is {labels.mode}")
        unknown = [label for label, count in enumerate(labels.histogram()) if count and label not in label_parts]
        if unknown:
            raise ValueError(f"has label {unknown[0]}, but labels go from {min(label_parts)} to {max(label_parts)}")
        parts = np.array(labels.point([label_parts.get(label, 0) for label in range(256)]))
        if not parts.any():
            raise ValueError("the parse map is all background")
        return parts


def _decode(path: str) -> Image.Image:
    with open(path, "rb") as file:
        picture = Image.open(file)
        if max(picture.size) > MAX_SIDE:  # known from the header, before any pixel is decoded
            raise ValueError(f"is {picture.width} wide and {picture.height} high, but the limit is {MAX_SIDE} a side")
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith(("I", "F")):  # converting these would clip them to white
        raise ValueError(f"must have 8 bits a channel, but its mode is {picture.mode}")
    return picture


def _decode_annotation(path: str, photo_size: tuple[int, int] | None) -> Image.Image:
    annotation = _decode(path)
    if photo_size and annotation.size != photo_size:
        raise ValueError("is {} wide and {} high, but its photo is {} by {}".format(*annotation.size, *photo_size))
    return annotation


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")
