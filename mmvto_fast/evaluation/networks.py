"""torchmetrics' Inception and LPIPS networks, with weights that have been read safely."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from mmvto_fast.evaluation.legacy_weights import read_legacy
from mmvto_fast.evaluation.weights import INCEPTION, Published, WeightFile

INCEPTION_FEATURES, INCEPTION_SIDE = 2048, 299


def clean_resized(picture: Tensor) -> Tensor:
    """As clean-fid resizes [3, H, W] uint8: Pillow's bicubic filter on each channel in fp32, clipped, not rounded."""
    size, channels = (INCEPTION_SIDE,) * 2, map(Image.fromarray, picture.cpu().float().numpy())
    resized = np.stack([np.asarray(channel.resize(size, Image.Resampling.BICUBIC)) for channel in channels])
    return torch.from_numpy(resized).clamp(0, 255).to(picture.device)


def bilinear_resized(picture: Tensor) -> Tensor:
    """As torchmetrics does."""
    return F.interpolate(picture[None].float(), INCEPTION_SIDE, mode="bilinear", antialias=True)[0]


def inception(weights: WeightFile, device: torch.device) -> Callable[[Tensor], Tensor]:
    """From [B, 3, 299, 299] fp32, between 0 and 255, to [B, 2048] pooled features."""
    from torchmetrics.image.fid import NoTrainInceptionV3

    # torch-fidelity unpickles whatever file it is given, so it gets one that was written here from bare tensors.
    rewritten = io.BytesIO()
    torch.save(weights.read(), rewritten)
    rewritten.seek(0)
    with _fitting(weights, INCEPTION):
        network = NoTrainInceptionV3("inception-v3-compat", [str(INCEPTION_FEATURES)], cast(str, rewritten)).to(device)

    def features(pictures: Tensor) -> Tensor:
        # The network takes only bytes, and resizes them itself. Its first layer is given ours instead.
        with network.Conv2d_1a_3x3.register_forward_pre_hook(lambda *_: (pictures - 128) / 128):
            return network(pictures.to(torch.uint8))

    return features


def lpips(weights: WeightFile, published: Published, backbone: Literal["alex", "squeeze"]) -> nn.Module:
    """From two [B, 3, H, W] batches in [-1, 1] to their distances. `weights` is torchvision's backbone."""
    # The public class takes no weights. This is the network inside it, which brings LPIPS's own linear layers.
    from torchmetrics.functional.image.lpips import _LPIPS

    network = _LPIPS(pretrained=False, net=backbone, pnet_rand=True)  # PyTorch would refuse its file of those
    linear_layers = resources.files("torchmetrics") / f"functional/image/lpips_models/{backbone}.pth"
    network.load_state_dict(read_legacy(linear_layers.read_bytes()), strict=False)
    # Its slices keep the numbers that the layers have in torchvision.
    slices = getattr(network.net, "slices", network.net).children()
    layers = {number: layer for part in slices for number, layer in part.named_children()}
    stored = {name: tensor for name, tensor in weights.read().items() if not name.startswith("classifier.")}
    with _fitting(weights, published):
        nn.ModuleDict({"features": nn.ModuleDict(layers)}).load_state_dict(stored)
    return network


@contextmanager
def _fitting(weights: WeightFile, published: Published) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # from load_state_dict, which lists every name
        cause = " ".join(str(error).split()).partition(": ")[2][:160]
        raise ValueError(f"{weights.path} does not hold {published.network}'s weights: {cause}") from error
