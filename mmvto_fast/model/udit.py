"""The UDiT of M&M VTO in plain PyTorch: three convolutional encoders, a transformer and a convolutional decoder.

    person   = E_p(I_a, J_p)          the clothing-agnostic image and its pose
    garments = E_g(I_g, J_g)          each of the upper, lower and full-body garment, and its pose
    skips    = E_z(z_t, t)
    v        = D_z(DiT(skips[-1], person, garments, t, y_gl), skips, t)          y_gl is the layout

A method marked `fused_by` has a twin in `fused`, which runs on our kernels over the same parameters.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmvto_fast.model import fused, storage
from mmvto_fast.model.conditions import (
    GARMENT_KINDS,
    LAYOUT_ANSWER_COUNTS,
    NUM_KEYPOINTS,
    Conditions,
    Features,
    Packed,
    Prepared,
    check_inputs,
)
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.encodings import positions, sinusoidal, with_heat_maps_formula
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.nn.blocks import Context, DiTBlock, ResBlock, group_norm, keep_variance, start_at_zero
from mmvto_fast.nn.execution import Switchable, fused_by
from mmvto_fast.ops.tokens.reference import adaln_formula

_TIME_RANGE = 1000  # t is stretched to the range that the sinusoidal encoding is made for


def _levels(config: UDiTConfig, embedding_width: int | None) -> Any:
    return nn.ModuleList(
        nn.ModuleList(ResBlock(width, embedding_width) for _ in range(count))
        for width, count in zip(config.widths, config.blocks, strict=True)
    )


class Encoder(Switchable):
    """E_z. `embedding_width` adds FiLM to the blocks."""

    def __init__(self, config: UDiTConfig, channels: int = 3, embedding_width: int | None = None) -> None:
        super().__init__()
        self.stem = nn.Conv2d(channels, config.widths[0], 3, padding=1)
        self.levels = _levels(config, embedding_width)
        downs = [nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(config.widths)]
        self.downs = nn.ModuleList(downs)
        keep_variance(self.stem, inputs=3 * 3 * 3)  # the image's alone: heat maps are 0 nearly everywhere
        for down in downs:
            keep_variance(down)

    def forward(self, image: Tensor, embedding: Tensor) -> list[Tensor]:
        return list(self.level_maps(image, None, embedding))

    @fused_by(fused.level_maps)
    def level_maps(self, image: Tensor, pose: Tensor | None, embedding: Tensor | None) -> Any:
        """Yields each level's last map."""
        image = image.to(next(self.stem.parameters()).dtype)
        x = self.stem(image if pose is None else with_heat_maps_formula(image, pose))
        for index, level in enumerate(self.levels):
            if index > 0:
                x = self.downs[index - 1](x)
            for block in level:
                x = block(x, embedding)
            yield x


class ConditionEncoder(Encoder):
    """E_p and E_g: from an image and its pose to [N, L, F] features, with no knowledge of the time."""

    def __init__(self, config: UDiTConfig) -> None:
        super().__init__(config, 3 + NUM_KEYPOINTS)

    @fused.checkpointed_by_image
    def forward(self, image: Tensor, pose: Tensor) -> Tensor:  # type: ignore[override]
        for level_map in self.level_maps(image, pose, None):
            features = level_map
        return features.flatten(2).transpose(1, 2)


class DiT(Switchable):
    """Takes and returns an [N, F, rows, columns] map."""

    def __init__(self, config: UDiTConfig) -> None:
        super().__init__()
        width, features = config.dit_width, config.widths[-1]
        self.project_in = nn.Linear(features, width)
        self.blocks = nn.ModuleList(
            DiTBlock(width, config.heads, config.embedding_width, features) for _ in range(config.dit_depth)
        )
        self.modulation = nn.Linear(config.embedding_width, 2 * width)
        self.project_out = nn.Linear(width, features)
        keep_variance(self.project_in)
        keep_variance(self.project_out)
        start_at_zero(self.modulation)

    @fused_by(fused.dit)
    def forward(self, feature_map: Tensor, context: Context, projected: Sequence[Any] = ()) -> Tensor:
        """`projected` may hold each block's K and V of the garments, for the fused pass."""
        (rows, columns), context = feature_map.shape[2:], context.every_slot()
        x = self.project_in(feature_map.flatten(2).transpose(1, 2))
        x = x + positions(rows, columns, x.shape[2], x)
        for block in self.blocks:
            x = block(x, context)
        x = self.project_out(adaln_formula(x, *self.modulation(context.embedding).chunk(2, 1)))
        return x.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


class Decoder(Switchable):
    """D_z mirrors E_z, and adds that encoder's map at each level."""

    def __init__(self, config: UDiTConfig) -> None:
        super().__init__()
        self.levels = _levels(config, config.embedding_width)
        ups = [nn.ConvTranspose2d(coarse, fine, 2, stride=2) for fine, coarse in pairwise(config.widths)]
        self.ups = nn.ModuleList(ups)
        for up in ups:
            keep_variance(up, inputs=up.in_channels)
        self.norm = group_norm(config.widths[0])
        self.head = nn.Conv2d(config.widths[0], 3, 3, padding=1)
        start_at_zero(self.head)

    @fused_by(fused.decoder)
    def forward(self, x: Tensor, skips: list[Tensor], embedding: Tensor) -> Tensor:
        for index in reversed(range(len(self.levels))):
            x = skips[index] + (self.ups[index](x) if index < len(self.ups) else x)
            for block in self.levels[index]:
                x = block(x, embedding)
        return self.head(F.silu(self.norm(x)))


class UDiT(Switchable):
    """Predicts v from a noisy image, a time and try-on conditions.

    Args:
        backend: "reference" is plain PyTorch. Any other runs the fused pass on the same state dict: "auto", or the name
            of a backend, which applies to the ops that have it.
        recompute: what the backward pass computes again instead of keeping: "none", "cheap", "block" or "max". The
            reference has no cheap level, and uses `torch.utils.checkpoint` for the last two.
        quantize: "saved" keeps that in 8 bits. The prediction stays as it is, and the gradients move a little.
            "all" also multiplies in INT8, which moves both. The reference is always exact.
    """

    def __init__(
        self, config: UDiTConfig, backend: str = "auto", recompute: str = "cheap", quantize: str = "none"
    ) -> None:
        super().__init__()
        self.config = config
        self.trained_on: TrainedOn | None = None  # unknown, unless it is loaded from a run that recorded it
        width = config.embedding_width
        self.time_embedding = nn.Linear(width, width)
        self.layout_embeddings = nn.ModuleList(nn.Linear(width, width) for _ in LAYOUT_ANSWER_COUNTS)
        self.garment_kinds = nn.Parameter(torch.randn(len(GARMENT_KINDS), config.widths[-1]) * 0.02)
        self.person_encoder = ConditionEncoder(config)
        self.garment_encoder = ConditionEncoder(config)
        self.image_encoder = Encoder(config, embedding_width=width)
        self.dit = DiT(config)
        self.decoder = Decoder(config)
        self.configure(backend=backend, recompute=recompute, quantize=quantize)

    def forward(self, z_t: Tensor, t: Tensor, conditions: Conditions | Packed | Features) -> Tensor:
        """`z_t` is [B, 3, H, W], and `t` is fp32 [B], from 0 (clean) to 1 (pure noise)."""
        check_inputs(self.config, self.garment_kinds.device, z_t, t, conditions)
        features = conditions if isinstance(conditions, Features) else self.encode(conditions)
        return self.predict(z_t, t, [Prepared(features)])[0]

    def encode(self, conditions: Conditions | Packed) -> Features:
        """Run the person and garment encoders. The fused pass encodes only the garments that are present."""
        if isinstance(conditions, Conditions):
            conditions.check(self.garment_kinds.device)
        height, width = conditions.agnostic.shape[2:]
        self.config.check_resolution(height, width, "conditions.agnostic")
        person = self.person_encoder(conditions.agnostic, conditions.person_pose)
        places = positions(height // self.config.stride, width // self.config.stride, person.shape[2], person)
        garments, slots = self.encode_garments(conditions, places, self.garment_kinds.to(person.dtype))
        return Features(person, garments, slots, conditions.layout, (height, width))

    @fused_by(fused.encode_garments)
    def encode_garments(self, conditions: Any, places: Tensor, kinds: Tensor) -> tuple[Tensor, Tensor]:
        """As in the paper, an absent garment's features are 0."""
        kinds = kinds.expand(len(conditions.garments), -1, -1)
        images, poses, kinds = (x.flatten(0, 1) for x in (conditions.garments, conditions.garment_poses, kinds))
        present = conditions.present.to(images.device, non_blocking=True).view(-1, 1, 1)
        garments = (self.garment_encoder(images, poses) + places + kinds[:, None]) * present
        return garments, torch.arange(len(garments), device=conditions.present.device).view(-1, len(GARMENT_KINDS))

    @fused.without_autocast_when_fused
    def conditioning_tokens(self, t: Tensor, layout: Tensor) -> Tensor:
        """[B, 6, E]: the time, then the five layout attributes."""
        values = torch.cat([t.float()[:, None] * _TIME_RANGE, layout], 1)
        codes = sinusoidal(values, self.config.embedding_width).to(self.garment_kinds.dtype).unbind(1)
        layers = self.time_embedding, *self.layout_embeddings
        return torch.stack([layer(code) for layer, code in zip(layers, codes, strict=True)], 1)

    def predict(self, z_t: Tensor, t: Tensor, branches: Sequence[Prepared]) -> list[Tensor]:
        """v under each set of conditions. The noisy image's encoder sees none of them, so it runs once."""
        all_tokens = [self.conditioning_tokens(t, branch.features.layout) for branch in branches]
        time = F.silu(all_tokens[0][:, 0])
        skips = self.image_encoder(z_t, time)
        predictions = []
        for (features, projected), tokens in zip(branches, all_tokens, strict=True):
            embedding = F.silu(tokens.sum(1).to(tokens.dtype))
            context = Context(embedding, tokens, features.person, features.garments, features.slots)
            predictions.append(self.decoder(self.dit(skips[-1], context, projected), skips, time))
        return predictions

    @fused_by(fused.prepare)
    def prepare(self, features: Features) -> Prepared:
        """All that is free of t, for many calls of `predict`. Those then copy nothing from the host."""
        return Prepared(features._replace(slots=features.slots.to(features.person.device)))

    def backends(self, resolution: tuple[int, int], batch_size: int = 1) -> dict[str, str]:
        """The backend of each family of ops at its largest input, under the autocast state in force."""
        return fused.backends(self, resolution, batch_size)

    def save_pretrained(self, folder: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write `config.json`, with any `extra` entries, and `model.safetensors`."""
        storage.save_model(self, folder, extra)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        *,
        backend: str = "auto",
        recompute: str = "cheap",
        quantize: str = "none",
        device: torch.device | str = "cpu",
    ) -> UDiT:
        """Load what `save_pretrained` or `mmvto-fast train` wrote."""
        return storage.load_model(lambda config: cls(config, backend, recompute, quantize), folder, device)
