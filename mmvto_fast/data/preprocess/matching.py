"""Tells whether two photos show the same garment, by the cosine of their embeddings (the paper's section 3.1).

The paper does not say which embedding it uses. Ours is a smooth colour histogram, which needs no network and ignores
pose and scale. It cannot tell two garments of the same colours apart.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import GarmentPhoto

SAMPLES = 1024  # pixels of a garment
# Bin centres of Y, Cb and Cr. Brightness has wide bins, because light and folds change it more than they change hue.
BIN_CENTRES = (np.linspace(0, 255, 6), np.linspace(16, 240, 29), np.linspace(16, 240, 29))
MIN_SIMILARITY = 0.85  # docs/data.md has its error rates


def same_garment(first: GarmentPhoto, second: GarmentPhoto) -> bool:
    return float(embedding(first) @ embedding(second)) >= MIN_SIMILARITY


def embedding(garment: GarmentPhoto) -> NDArray[np.floating]:
    """The square root of the histogram of the garment's pixels: a unit vector, for the Bhattacharyya coefficient."""
    box = Box.around(garment.mask)
    inside = np.flatnonzero(garment.mask[box.slices])
    samples = np.asarray(garment.picture.crop(box)).reshape(-1, 3)[inside[:: math.ceil(len(inside) / SAMPLES)]]
    channels = np.asarray(Image.fromarray(samples[None]).convert("YCbCr"))[0].T
    luma, blue, red = (
        np.exp(-(((channel[:, None] - centres) / (centres[1] - centres[0])) ** 2))
        for channel, centres in zip(channels, BIN_CENTRES, strict=True)
    )
    histogram = (luma[:, :, None] * blue[:, None]).reshape(len(samples), -1).T @ red
    return np.sqrt(histogram / histogram.sum()).ravel()
