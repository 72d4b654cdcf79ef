"""Fixed encodings of times, answers, positions and poses."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

HEAT_MAP_SIGMA = 1 / 64  # of the image's height, so that a pose looks the same at every resolution
_HEAT_MAP_FLOOR = 1e-6  # the tails are cut to 0, because subnormal numbers make a CPU crawl
_POSITION_RANGE = 128  # radians across the image at the highest frequency: 2 a token on a 64-token side
_POSITION_PERIODS = 128  # highest frequency over lowest


def sinusoidal(values: Tensor, width: int, frequency_ratio: float = 10_000) -> Tensor:
    """fp32 [..., width]: cosines and sines at frequencies from 1 down to about 1 / `frequency_ratio`."""
    steps = torch.arange(width // 2, device=values.device, dtype=torch.float32)
    angles = values.float()[..., None] * torch.exp(steps * (-math.log(frequency_ratio) / (width // 2)))
    return torch.cat([angles.cos(), angles.sin()], -1)


def _centres(count: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device, dtype=torch.float32) + 0.5) / count


def positions(rows: int, columns: int, width: int, like: Tensor) -> Tensor:
    """[rows · columns, width]. The coordinates lie in [0, 1], so a place keeps its code at every resolution."""
    y, x = (
        sinusoidal(_centres(count, like.device) * _POSITION_RANGE, width // 2, _POSITION_PERIODS).to(like.dtype)
        for count in (rows, columns)
    )
    return torch.cat([y[:, None].expand(-1, columns, -1), x.expand(rows, -1, -1)], 2).flatten(0, 1)


def _heat_map_factors(pose: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """[B, H, 1, 18] and [B, 1, W, 18], whose product is one round Gaussian for each point that is not missing."""
    x, y = pose.detach().float()[:, None].unbind(3)
    rows = (_centres(height, pose.device)[:, None] - y) / HEAT_MAP_SIGMA
    columns = (_centres(width, pose.device)[:, None] - x) * (width / height / HEAT_MAP_SIGMA)
    rows, columns = (F.threshold(torch.exp(-0.5 * d.square()), _HEAT_MAP_FLOOR, 0.0) for d in (rows, columns))
    return (rows * ((x >= 0) & (y >= 0)))[:, :, None], columns[:, None]


def with_heat_maps(image: Tensor, pose: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Channels-last [B, 3 + 18, H, W], or the image alone if there is no pose."""
    if pose is None:
        return image.to(dtype, memory_format=torch.channels_last, copy=True)
    rows, columns = _heat_map_factors(pose, *image.shape[2:])
    # The image's channels are drawn as zeros with the rest and then filled, which saves a concatenation.
    rows, columns = (F.pad(factor, (image.shape[1], 0)).to(dtype) for factor in (rows, columns))
    drawn = (rows * columns).permute(0, 3, 1, 2)
    drawn[:, : image.shape[1]] = image
    return drawn


def with_heat_maps_formula(image: Tensor, pose: Tensor) -> Tensor:
    rows, columns = _heat_map_factors(pose, *image.shape[2:])
    return torch.cat([image, (rows * columns).permute(0, 3, 1, 2).to(image.dtype)], 1)
