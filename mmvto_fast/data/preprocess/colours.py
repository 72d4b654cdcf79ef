"""Compares garments, and pixels with garments, by their colours.

A garment's embedding here is a smooth colour histogram, which ignores pose and scale. It shows that two garments
differ, and never that they are the same: `annotation.matching` does that.
"""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.photos import GarmentPhoto, Mask, PersonPhoto

SAMPLES = 1024  # pixels of a garment
# Bin centres of Y, Cb and Cr. Brightness has wide bins, because light and folds change it more than they change hue.
BIN_CENTRES = (np.linspace(0, 255, 6), np.linspace(16, 240, 29), np.linspace(16, 240, 29))
MIN_SIMILARITY = 0.85
COLOUR_BINS = 16  # along each of red, green and blue
UNSEEN_COLOUR = 1e-5  # the likelihood of a colour that a region has not shown


def same_colours(first: GarmentPhoto, second: GarmentPhoto) -> bool:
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


def colour_bins(picture: Image.Image) -> NDArray[np.intp]:
    channels = np.asarray(picture).transpose(2, 0, 1) // (256 // COLOUR_BINS)
    return np.ravel_multi_index(tuple(channels), (COLOUR_BINS,) * 3)


def colour_likelihood(person: PersonPhoto, region: Mask, spread: int = 2) -> NDArray[np.float32]:
    """For each bin. It reaches `spread` bins further, because neither light nor the model keeps colours exactly."""
    counts = torch.from_numpy(np.bincount(colour_bins(person.picture)[region], minlength=COLOUR_BINS**3)).float()
    shares = (counts / counts.sum().clamp(min=1)).view(1, *[COLOUR_BINS] * 3)
    for _ in range(spread):
        shares = F.avg_pool3d(shares, 3, stride=1, padding=1)
    return shares.flatten().numpy() + UNSEEN_COLOUR
