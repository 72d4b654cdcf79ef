"""Well-known diffusers models, built from their configs, with inputs for each."""

from typing import Any

import torch
from torch import Tensor, nn

_DDPM = {
    "block_out_channels": (128, 128, 256, 256, 512, 512),
    "down_block_types": ("DownBlock2D",) * 4 + ("AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D") + ("UpBlock2D",) * 4,
    "attention_head_dim": None,
    "resnet_time_scale_shift": "scale_shift",
}
_VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
# The class and its config. The last two have the shapes of Stable Diffusion 1.5's.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "DDPM": ("UNet2DModel", _DDPM),
    "SD UNet": ("UNet2DConditionModel", {"cross_attention_dim": 768}),
    "SD VAE": ("AutoencoderKL", _VAE),
}
_TEXT_TOKENS = 77


def build(class_name: str, config: dict[str, Any]) -> nn.Module:
    import diffusers

    return getattr(diffusers, class_name)(**config)


def inputs_for(model: Any, batch: int, size: int) -> list[Tensor]:
    """A `size`×`size` map, then the time steps and the text if the model takes them."""
    inputs = [torch.randn(batch, model.config.in_channels, size, size, device=model.device).to(model.dtype)]
    if hasattr(model, "time_embedding"):
        inputs.append(torch.randint(1000, (batch,), device=model.device))
    if "cross_attention_dim" in model.config:
        inputs.append(
            torch.randn(batch, _TEXT_TOKENS, model.config.cross_attention_dim, device=model.device).to(model.dtype)
        )
    return inputs
