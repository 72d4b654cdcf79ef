"""The four metrics as their papers define them, in fp64 and without torchmetrics' code."""

from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter


def fid(x, y):
    """The trace of the root of the covariances' product is the nuclear norm of the centred sets' product."""
    x, y = x.double().numpy(), y.double().numpy()
    a, b = ((each - each.mean(0)) / np.sqrt(len(each) - 1) for each in (x, y))
    return np.square(x.mean(0) - y.mean(0)).sum() + (a * a).sum() + (b * b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")


def kid(x, y):
    def kernel(a, b):
        return (a.double() @ b.double().T / a.shape[1] + 1) ** 3

    others = ~torch.eye(len(x), dtype=torch.bool)
    return 1000 * (kernel(x, x)[others].mean() + kernel(y, y)[others].mean() - 2 * kernel(x, y).mean()).item()


def ssim(x, y):
    """Of two [B, 3, H, W] uint8 batches, as for `lpips`."""

    def local_mean(values):
        return gaussian_filter(values, 1.5, mode="mirror", radius=5, axes=(2, 3))

    x, y = x.numpy() / 255, y.numpy() / 255
    mean_x, mean_y = local_mean(x), local_mean(y)
    variances, covariance = local_mean(x * x + y * y) - mean_x**2 - mean_y**2, local_mean(x * y) - mean_x * mean_y
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean()


def lpips(x, y, alexnet):
    linear = torch.load(files("torchmetrics") / "functional/image/lpips_models/alex.pth", "cpu", weights_only=False)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).double()[..., None, None]
    maps, total = (torch.cat([x, y]).double() / 255 - mean) / deviation, 0
    for level, (number, stride, padding) in enumerate([(0, 4, 2), (3, 1, 2), (6, 1, 1), (8, 1, 1), (10, 1, 1)]):
        weight, bias = (alexnet[f"features.{number}.{name}"].double() for name in ("weight", "bias"))
        maps = F.conv2d(F.max_pool2d(maps, 3, 2) if level in (1, 2) else maps, weight, bias, stride, padding).relu()
        of_x, of_y = F.normalize(maps, dim=1).chunk(2)
        total += (linear[f"lin{level}.model.1.weight"] * (of_x - of_y) ** 2).sum(1).mean().item()
    return total


def squeeze_lpips(x, y, layers):
    linear = torch.load(files("torchmetrics") / "functional/image/lpips_models/squeeze.pth", "cpu", weights_only=False)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    maps, total = (torch.cat([x, y]) / 255 - mean) / deviation, 0
    for level, end in enumerate([2, 5, 8, 10, 11, 12, 13]):
        of_x, of_y = F.normalize(layers[:end](maps), dim=1).chunk(2)
        total += (linear[f"lin{level}.model.1.weight"] * (of_x - of_y) ** 2).sum(1).mean().item()
    return total
