"""torchmetrics' Inception and LPIPS networks, with weights that have been read safely."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import cast

import torch
from torch import nn

from mmvto_fast.evaluation.legacy_weights import read_legacy
from mmvto_fast.evaluation.weights import ALEXNET, INCEPTION, Published, WeightFile

INCEPTION_FEATURES = 2048


def inception(weights: WeightFile) -> nn.Module:
    """From [B, 3, H, W] uint8 to [B, 2048] pooled features."""
    from torchmetrics.image.fid import NoTrainInceptionV3

    # torch-fidelity unpickles whatever file it is given, so it gets one that was written here from bare tensors.
    rewritten = io.BytesIO()
    torch.save(weights.read(), rewritten)
    rewritten.seek(0)
    with _fitting(weights, INCEPTION):
        return NoTrainInceptionV3(
            "inception-v3-compat", [str(INCEPTION_FEATURES)], cast(str, rewritten), antialias=True
        )


def lpips(weights: WeightFile) -> nn.Module:
    """From two [B, 3, H, W] batches in [-1, 1] to their distances. `weights` is torchvision's AlexNet."""
    # The public class takes no weights. This is the network inside it, which brings LPIPS's own linear layers.
    from torchmetrics.functional.image.lpips import _LPIPS

    network = _LPIPS(pretrained=False, net="alex", pnet_rand=True)  # PyTorch would refuse its file of those
    linear_layers = resources.files("torchmetrics") / "functional/image/lpips_models/alex.pth"
    network.load_state_dict(read_legacy(linear_layers.read_bytes()), strict=False)
    # Its slices keep the numbers that the layers have in torchvision.
    layers = {number: layer for part in network.net.children() for number, layer in part.named_children()}
    stored = {name: tensor for name, tensor in weights.read().items() if not name.startswith("classifier.")}
    with _fitting(weights, ALEXNET):
        nn.ModuleDict({"features": nn.ModuleDict(layers)}).load_state_dict(stored)
    return network


@contextmanager
def _fitting(weights: WeightFile, published: Published) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # from load_state_dict, which lists every name
        cause = " ".join(str(error).split()).partition(": ")[2][:160]
        raise ValueError(f"{weights.path} does not hold {published.network}'s weights: {cause}") from error
