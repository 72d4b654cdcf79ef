"""The UDiT of M&M VTO: three convolutional encoders, a transformer and a convolutional decoder."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmvto_fast.model import storage
from mmvto_fast.model.conditions import GARMENT_KINDS, LAYOUT_ANSWER_COUNTS, Conditions
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.dit import DiT
from mmvto_fast.model.encodings import positions, sinusoidal
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.model.unet import ConditionEncoder, Decoder, Encoder
from mmvto_fast.nn.dit_block import Context, KeysAndValues
from mmvto_fast.nn.execution import Switchable
from mmvto_fast.nn.feeding import compute_dtype, in_weight_precision
from mmvto_fast.ops.attention import attention_backend
from mmvto_fast.ops.checks import check_tensor
from mmvto_fast.ops.norm_launch import norm_backend
from mmvto_fast.ops.token_twins import token_backend

_TIME_RANGE = 1000  # t is stretched to the range that the sinusoidal encoding is made for
_PLANNED_ON_HOST = ("cpu", "sdpa", "flash_attn")  # the other attention backends read the slots on the device


class Features(NamedTuple):
    """Encoded conditions. They are free of t, so a sampler computes them once."""

    person: Tensor  # [B, L, F]
    garments: Tensor  # [P, L, F]
    slots: Tensor  # [B, 3] int64 on the CPU: an index into `garments`, or -1 for an absent garment
    layout: Tensor  # [B, 5]
    resolution: tuple[int, int]


class Prepared(NamedTuple):
    """Features as the DiT reads them."""

    features: Features
    projected: Sequence[KeysAndValues | None] = ()  # each block's garment K and V, if they are computed ahead


class UDiT(Switchable):
    """Predicts v from a noisy image, a time and try-on conditions.

    Args:
        backend: "reference" is plain PyTorch. Any other runs the fused path on the same state dict: "auto", or the name
            of a backend, which applies to the ops that have it.
        recompute: what the backward pass computes again instead of keeping: "none", "cheap", "block" or "max". The
            reference has no cheap level, and uses `torch.utils.checkpoint` for the last two.
    """

    def __init__(self, config: UDiTConfig, backend: str = "auto", recompute: str = "cheap") -> None:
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
        self.configure(backend=backend, recompute=recompute)

    def forward(self, z_t: Tensor, t: Tensor, conditions: Conditions | Features) -> Tensor:
        """`z_t` is [B, 3, H, W], and `t` is fp32 [B], from 0 (clean) to 1 (pure noise)."""
        self._check_inputs(z_t, t, conditions)
        features = self.encode(conditions) if isinstance(conditions, Conditions) else conditions
        return self.predict(z_t, t, [Prepared(self._in_dit_order(features))])[0]

    def predict(self, z_t: Tensor, t: Tensor, branches: Sequence[Prepared]) -> list[Tensor]:
        """v under each set of conditions. The noisy image's encoder sees none of them, so it runs once."""
        all_tokens = [self._conditioning_tokens(t, branch.features.layout) for branch in branches]
        time = F.silu(all_tokens[0][:, 0])
        skips = self.image_encoder(z_t, time)
        predictions = []
        for (features, projected), tokens in zip(branches, all_tokens, strict=True):
            embedding = F.silu(tokens.sum(1).to(tokens.dtype))
            context = Context(embedding, tokens, features.person, features.garments, features.slots)
            predictions.append(self.decoder(self.dit(skips[-1], context, projected), skips, time))
        return predictions

    def prepare(self, features: Features) -> Prepared:
        """All that is free of t, for many calls of `predict`. Those then copy nothing from the host."""
        features = self._in_dit_order(features)
        if self.backends(features.resolution, len(features.person))["attention"] not in _PLANNED_ON_HOST:
            features = features._replace(slots=features.slots.to(features.person.device))
        return Prepared(features, self.dit.project_garments(features.garments))

    def encode(self, conditions: Conditions) -> Features:
        """Run the person and garment encoders. The fused path encodes only the garments that are present."""
        self._check_conditions(conditions)
        height, width = conditions.agnostic.shape[2:]
        person = self.person_encoder(conditions.agnostic, conditions.person_pose)
        images, poses = conditions.garments.flatten(0, 1), conditions.garment_poses.flatten(0, 1)
        places = positions(height // self.config.stride, width // self.config.stride, person.shape[2], person)
        kinds = self.garment_kinds.to(person.dtype).repeat(len(person), 1)[:, None]
        if self.execution.is_reference:
            present = conditions.present.to(person.device, non_blocking=True).view(-1, 1, 1)
            garments = (self.garment_encoder(images, poses) + places + kinds) * present
            slots = torch.arange(len(garments), device="cpu").view(-1, len(GARMENT_KINDS))
        else:
            slots, worn = _pack(conditions.present)
            if len(worn) < len(images):
                index = torch.tensor(worn, dtype=torch.int64, device="cpu").to(person.device, non_blocking=True)
                images, poses, kinds = (field.index_select(0, index) for field in (images, poses, kinds))
            # An empty batch runs too: it gives the encoder zero gradients, which DDP and FSDP wait for.
            garments = self.garment_encoder(images, poses) + places + kinds
        return Features(person, garments, slots, conditions.layout, (height, width))

    def backends(self, resolution: tuple[int, int], batch_size: int = 1) -> dict[str, str]:
        """The backend of each family of ops at its largest input, under the autocast state in force."""
        if self.execution.is_reference:
            return dict.fromkeys(("norm", "tokens", "attention"), "reference")
        config, choice = self.config, self.execution.backend_for
        scalar = torch.empty((), dtype=compute_dtype(self.garment_kinds), device=self.garment_kinds.device)
        tokens = resolution[0] * resolution[1] // config.stride**2
        q = scalar.expand(batch_size, tokens, config.heads, config.dit_width // config.heads)
        return {
            "norm": norm_backend(scalar.expand(batch_size, config.widths[0], *resolution), choice("norm")),
            "tokens": token_backend(q, choice("tokens")),
            "attention": attention_backend(q, self.execution.attention_for(q)),
        }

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
        device: torch.device | str = "cpu",
    ) -> UDiT:
        """Load what `save_pretrained` or `mmvto-fast train` wrote."""
        return storage.load_model(lambda config: cls(config, backend, recompute), folder, device)

    def _in_dit_order(self, features: Features) -> Features:
        """The reference reads every slot in order. The index -1 takes a row of zeros."""
        if not self.execution.is_reference:
            return features
        index = features.slots.flatten().to(features.garments.device, non_blocking=True)
        return features._replace(garments=F.pad(features.garments, (0, 0, 0, 0, 0, 1))[index])

    def _conditioning_tokens(self, t: Tensor, layout: Tensor) -> Tensor:
        """[B, 6, E]: the time, then the five layout attributes."""
        values = torch.cat([t[:, None] * _TIME_RANGE, layout], 1)
        codes = sinusoidal(values, self.config.embedding_width).to(self.garment_kinds.dtype).unbind(1)
        layers = self.time_embedding, *self.layout_embeddings
        with contextlib.nullcontext() if self.execution.is_reference else in_weight_precision(t):
            return torch.stack([layer(code) for layer, code in zip(layers, codes, strict=True)], 1)

    def _check_conditions(self, conditions: Conditions) -> None:
        conditions.check(self.garment_kinds.device)
        height, width = conditions.agnostic.shape[2:]
        self.config.check_resolution(height, width, "conditions.agnostic")

    def _check_inputs(self, z_t: Tensor, t: Tensor, conditions: Conditions | Features) -> None:
        device = self.garment_kinds.device
        check_tensor("z_t", z_t, ("B", 3, "H", "W"), device=device)
        batch, _, height, width = z_t.shape
        self.config.check_resolution(height, width, "z_t")
        check_tensor("t", t, (batch,), [torch.float32], device)
        if isinstance(conditions, Conditions):
            check_tensor("conditions.agnostic", conditions.agnostic, z_t.shape)
        elif not isinstance(conditions, Features):
            raise TypeError(f"conditions must be Conditions or what encode() returned, got {type(conditions).__name__}")
        elif (len(conditions.person), *conditions.resolution) != (batch, height, width):
            raise ValueError(
                f"the features must be encoded for z_t's batch of {batch} at {height}×{width}, "
                f"got {len(conditions.person)} at {conditions.resolution[0]}×{conditions.resolution[1]}"
            )


def _pack(present: Tensor) -> tuple[Tensor, list[int]]:
    """Each slot's index among the present garments, or -1, and the flat slots of those garments."""
    worn = [slot for slot, is_present in enumerate(itertools.chain(*present.tolist())) if is_present]
    places = {slot: index for index, slot in enumerate(worn)}
    slots = [places.get(slot, -1) for slot in range(present.numel())]
    return torch.tensor(slots, dtype=torch.int64, device="cpu").view(present.shape), worn
