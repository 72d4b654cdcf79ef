"""Models of other families, each written as it usually is, for the torch.compile backend's tests and benchmarks.

Each builder takes a width, and gives the model and a function from a batch size and a side to its keyword inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Built = tuple[nn.Module, Callable[[int, int], dict[str, Any]]]


class GroupNorm32(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float()).type(x.dtype)


class AdmBlock(nn.Module):
    """Sequentials that are taken apart for FiLM, and a subclass of the norm."""

    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(GroupNorm32(16, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(embedding, 2 * outputs))
        last = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.out_layers = nn.Sequential(GroupNorm32(16, outputs), nn.SiLU(), nn.Dropout(0.0), last)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        h = self.in_layers(x)
        scale, shift = torch.chunk(self.emb_layers(embedding).type(h.dtype)[..., None, None], 2, dim=1)
        return self.skip(x) + self.out_layers[1:](self.out_layers[0](h) * (1 + scale) + shift)


class Adm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem, self.halve = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, 2, 1)
        self.first, self.middle = AdmBlock(width, width, width), AdmBlock(width, 2 * width, width)
        self.deep, self.last = AdmBlock(3 * width, 2 * width, width), AdmBlock(3 * width, width, width)
        self.doubled = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.head = nn.Sequential(GroupNorm32(16, width), nn.SiLU(), nn.Conv2d(width, 3, 3, padding=1))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        fine = self.first(self.stem(x), embedding)
        coarse = self.halve(fine)
        h = self.deep(torch.cat([self.middle(coarse, embedding), coarse], dim=1), embedding)
        h = self.doubled(F.interpolate(h, scale_factor=2, mode="nearest"))
        return self.head(self.last(torch.cat([h, fine], dim=1), embedding))


def swish(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


class LdmBlock(nn.Module):
    """A functional swish, as in the autoencoders of LDM and FLUX."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(16, inputs, 1e-6), nn.Conv2d(inputs, outputs, 3, 1, 1)
        self.norm2, self.conv2 = nn.GroupNorm(16, outputs, 1e-6), nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.dropout, self.shortcut = nn.Dropout(0.0), nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(swish(self.norm1(x)))
        h = self.conv2(self.dropout(swish(self.norm2(h))))
        return (x if self.shortcut is None else self.shortcut(x)) + h


class Ldm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(3, width, 3, 1, 1), LdmBlock(width, width))
        self.halve, self.doubled = nn.Conv2d(width, width, 3, 2), nn.Conv2d(2 * width, 2 * width, 3, 1, 1)
        self.middle = nn.Sequential(LdmBlock(width, 2 * width), LdmBlock(2 * width, 2 * width))
        self.decode, self.norm = LdmBlock(2 * width, width), nn.GroupNorm(16, width, 1e-6)
        self.head = nn.Conv2d(width, 3, 3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.middle(self.halve(F.pad(self.encode(x), (0, 1, 0, 1))))
        h = self.decode(self.doubled(F.interpolate(h, scale_factor=2.0, mode="nearest")))
        return self.head(swish(self.norm(h)))


def adm(width: int) -> Built:
    return Adm(width), lambda n, side: {"x": torch.randn(n, 3, side, side), "embedding": torch.randn(n, width)}


def ldm(width: int) -> Built:
    return Ldm(width), lambda n, side: {"x": torch.randn(n, 3, side, side)}


def sd_vae(_: int) -> Built:
    from diffusers import AutoencoderKL

    return AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse"), lambda n, side: {
        "sample": torch.rand(n, 3, side, side)
    }


def _video_vae(kind: str, blocks: tuple[str, str], width: int, **more: Any) -> Built:
    import diffusers

    model = getattr(diffusers, kind)(
        down_block_types=blocks[:1] * 2, up_block_types=blocks[1:] * 2, block_out_channels=(width, 2 * width),
        layers_per_block=1, norm_num_groups=16, latent_channels=4, **more,
    )  # fmt: skip
    return model, lambda n, side: {"sample": torch.randn(n, 3, 5, side, side)}


def cogvideox_vae(width: int) -> Built:
    blocks = "CogVideoXDownBlock3D", "CogVideoXUpBlock3D"
    return _video_vae("AutoencoderKLCogVideoX", blocks, width, temporal_compression_ratio=2)


def hunyuan_vae(width: int) -> Built:
    blocks = "HunyuanVideoDownBlock3D", "HunyuanVideoUpBlock3D"
    return _video_vae(
        "AutoencoderKLHunyuanVideo", blocks, width, spatial_compression_ratio=2, mid_block_add_attention=False
    )


def sdxl(width: int) -> Built:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(width, 2 * width), layers_per_block=1, attention_head_dim=2, norm_num_groups=16,
        cross_attention_dim=2 * width, use_linear_projection=True,
    )  # fmt: skip

    def inputs(n: int, side: int) -> dict[str, Any]:
        given = {"sample": torch.randn(n, 4, side, side), "encoder_hidden_states": torch.randn(n, 77, 2 * width)}
        return given | {"timestep": torch.full((n,), 500.0)}

    return model, inputs


def sdxl_with_lora(width: int) -> Built:
    from peft import LoraConfig

    model, inputs = sdxl(width)
    model.add_adapter(LoraConfig(r=4, target_modules=["conv1", "conv2", "to_q", "to_k", "to_v", "to_out.0"]))
    return model, inputs


def dit(width: int) -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=4, attention_head_dim=width, num_layers=2, sample_size=32)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0  # so that two passes can be compared

    def inputs(n: int, side: int) -> dict[str, Any]:
        given = {"hidden_states": torch.randn(n, 4, side, side), "class_labels": torch.arange(n)}
        return given | {"timestep": torch.full((n,), 500.0)}

    return model, inputs


def flux(width: int) -> Built:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=width, num_attention_heads=4,
        joint_attention_dim=width, pooled_projection_dim=width, axes_dims_rope=(width // 4, *[3 * width // 8] * 2),
    )  # fmt: skip

    def inputs(n: int, side: int) -> dict[str, Any]:
        tokens = {"hidden_states": torch.randn(n, side**2 // 4, 16), "encoder_hidden_states": torch.randn(n, 32, width)}
        places = {"img_ids": torch.rand(side**2 // 4, 3) * side, "txt_ids": torch.zeros(32, 3)}
        return tokens | places | {"pooled_projections": torch.randn(n, width), "timestep": torch.full((n,), 0.5)}

    return model, inputs


FAMILIES = {
    "ADM UNet": adm,
    "LDM autoencoder": ldm,
    "SD VAE": sd_vae,
    "CogVideoX VAE": cogvideox_vae,
    "HunyuanVideo VAE": hunyuan_vae,
    "SDXL-like UNet": sdxl,
    "SDXL-like UNet with LoRA": sdxl_with_lora,
    "DiT": dit,
    "Flux": flux,
}
