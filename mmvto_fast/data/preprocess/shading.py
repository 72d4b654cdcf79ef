"""Fits a studio backdrop, with its shading and vignette, as a smooth surface that also runs behind the garment."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

from mmvto_fast.data.preprocess.masks import dilated, eroded
from mmvto_fast.data.preprocess.photos import Mask

Planes = NDArray[np.float32]  # [3, H, W] in grey levels

CELLS = 32  # along each side; the surface is fitted to their means
RIM = 2  # pixels
DEGREES = (2, 4, 8)  # of the polynomial; the lowest that fits is taken, since it strays least behind the garment
BACKDROP_BORDER_SHARE = 0.6  # the garment may touch the rest
GOOD_FIT, LEAST_TOLERANCE, MOST_TOLERANCE = 0.2, 1.5, 6.0  # in grey levels


def fit_backdrop(pixels: Planes) -> Planes:
    """Least squares over a region of cells that starts at the border, and grows where the fit predicts the next."""
    height, width = pixels.shape[1:]
    rows, columns = _cell_means(height), _cell_means(width)
    cells = (rows @ pixels @ columns.T).transpose(1, 2, 0)
    along_y, along_x = (legvander(np.linspace(-1, 1, side), DEGREES[-1]) for side in (height, width))
    powers = np.argwhere(np.add.outer(*[range(DEGREES[-1] + 1)] * 2) <= DEGREES[-1])
    y_powers, x_powers = powers[powers.sum(1).argsort(kind="stable")].T
    degrees = y_powers + x_powers
    basis = (rows @ along_y)[:, None, y_powers] * (columns @ along_x)[None, :, x_powers]

    def fit(region: Mask, tried: Sequence[int]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The weights of the terms, and each cell's error."""
        for degree in tried:
            terms = basis[..., : np.count_nonzero(degrees <= degree)]
            known = terms[region]
            stiffness = np.diag(1e-3 * degrees[: known.shape[1]] ** 2 + 1e-9)  # settles what the region leaves open
            weights = np.linalg.solve(known.T @ known + stiffness, known.T @ cells[region])
            error = np.maximum.reduce([*abs(cells - terms @ weights).transpose(2, 0, 1)])
            if error[region].mean() <= GOOD_FIT:
                break
        return weights, error

    rim = np.ones(cells.shape[:2], np.bool_)
    rim[1:-1, 1:-1] = False
    error = abs(cells - np.median(cells[rim], axis=0)).max(-1)
    for degree in (1, 2, 4, 6, 8, 8):  # each fit leaves out the cells that the one before found to be garment
        typical = np.quantile(error[rim], BACKDROP_BORDER_SHARE)
        region = rim & (error <= max(LEAST_TOLERANCE, 2.5 * typical))
        if typical <= GOOD_FIT:  # a higher degree would only bend towards white cloth
            break
        weights, error = fit(region, [degree])
    weights, error = fit(region, DEGREES)
    tolerance = np.clip(3 * np.median(error[region]), LEAST_TOLERANCE, MOST_TOLERANCE)
    while (added := _next_cells(region, error, tolerance)).any():
        region |= added
        weights, error = fit(region, DEGREES)
    across = weights.T[..., None] * along_x.T[x_powers[: len(weights)]]
    return along_y[:, y_powers[: len(weights)]].astype(np.float32) @ across.astype(np.float32)


def _next_cells(region: Mask, error: NDArray[np.float64], tolerance: float) -> Mask:
    """A cell's neighbours must fit too, since one that is partly white cloth would lead the surface into the rest."""
    fits = eroded(error <= tolerance, 1)
    drifts = (error <= 2 * tolerance) & (
        dilated(error, 1) + dilated(-error, 1) <= tolerance
    )  # smoothly, unlike an edge
    return (dilated(region, 2) & fits | dilated(region, 1) & drifts) & ~region


def _cell_means(side: int) -> NDArray[np.float32]:
    """The matrix that averages `side` pixels into cells. The outer two are thin, to stay clear of a tight crop."""
    cell_of_pixel = np.clip((np.arange(side) - RIM) * CELLS // max(1, side - 2 * RIM), -1, CELLS)
    members = np.unique(cell_of_pixel)[:, None] == cell_of_pixel
    return (members / members.sum(1, keepdims=True)).astype(np.float32)
