"""Readers for photos, masks and parse maps. A `size` is the photo's (width, height), or None if it is unknown."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from PIL import Image

from mmvto_fast.data.decoding import decode, to_srgb
from mmvto_fast.data.errors import blaming
from mmvto_fast.data.preprocess.backdrop import off_backdrop
from mmvto_fast.data.preprocess.masks import border
from mmvto_fast.data.preprocess.photos import GarmentPhoto, Labels, Mask, Part

MASK_THRESHOLD = 128  # masks come as JPEGs, with every grey level
CLEAR_BORDER_SHARE = 0.05  # with less of its border transparent, a picture's alpha is not an outline


def read_picture(path: str) -> Image.Image:
    """An upright sRGB picture, white where the file is transparent."""
    with blaming(path):
        return _on_white(decode(path))


def read_cut_out(path: str) -> tuple[Image.Image, Mask | None]:
    """The picture, and what is opaque in it if its backdrop is transparent."""
    with blaming(path):
        decoded = decode(path)
        return _on_white(decoded), _cut_out_by_alpha(decoded)


def read_unmasked_garment(path: str) -> GarmentPhoto:
    """A lay-flat photo that has no mask: the garment is what is opaque, or else what stands out from the backdrop."""
    picture, opaque = read_cut_out(path)
    with blaming(path):
        return GarmentPhoto.lay_flat(picture, off_backdrop(picture) if opaque is None else opaque)


def read_mask(path: str, size: tuple[int, int] | None) -> Mask:
    """What is opaque if the file is a cut-out, and otherwise what is white."""
    with blaming(path):
        decoded = _decode_annotation(path, size)
        mask = _cut_out_by_alpha(decoded)
        if mask is None:
            mask = np.asarray(decoded.convert("L")) >= MASK_THRESHOLD
        if not mask.any():
            raise ValueError(f"the mask is empty: no grey level reaches {MASK_THRESHOLD}")
        if border(mask).all() and not mask.all():
            raise ValueError("the mask looks inverted: the garment must be white on black, or opaque on transparent")
        return mask


def read_labels(path: str, size: tuple[int, int] | None) -> Labels:
    """A parse map's own labels, which are its palette indices or grey levels. 0 is the background."""
    with blaming(path):
        labels = _decode_annotation(path, size)
        if labels.mode not in ("P", "L"):
            raise ValueError(f"a parse map must hold palette indices or grey levels, but this one is {labels.mode}")
        if not labels.getbbox():
            raise ValueError("the parse map is all background")
        return np.asarray(labels)


def read_parse_map(path: str, size: tuple[int, int] | None, label_parts: Mapping[int, Part]) -> Labels:
    """The `Part` at each pixel."""
    labels = read_labels(path, size)
    with blaming(path):
        return to_parts(labels, label_parts)


def to_parts(labels: Labels, label_parts: Mapping[int, Part]) -> Labels:
    if labels.max() > max(label_parts):
        raise ValueError(f"has label {labels.max()}, but labels go from 0 to {max(label_parts)}")
    return np.array(Image.fromarray(labels).point([label_parts.get(label, 0) for label in range(256)]))


def _decode_annotation(path: str, photo_size: tuple[int, int] | None) -> Image.Image:
    annotation = decode(path)
    if photo_size and annotation.size != photo_size:
        raise ValueError("is {} wide and {} high, but its photo is {} by {}".format(*annotation.size, *photo_size))
    return annotation


def _alpha(picture: Image.Image) -> Image.Image | None:
    return picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None


def _cut_out_by_alpha(picture: Image.Image) -> Mask | None:
    if (alpha := _alpha(picture)) is None:
        return None
    opaque = np.asarray(alpha) >= MASK_THRESHOLD
    if not opaque.any():
        raise ValueError("is empty: all of it is transparent")
    return opaque if border(opaque).mean() < 1 - CLEAR_BORDER_SHARE else None


def _on_white(picture: Image.Image) -> Image.Image:
    colours, alpha = to_srgb(picture), _alpha(picture)
    return colours if alpha is None else Image.composite(colours, Image.new("RGB", picture.size, "white"), alpha)
