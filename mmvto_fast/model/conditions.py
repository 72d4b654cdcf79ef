"""What the model is told besides the noisy image and the time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.ops.attention.spans import pack_present
from mmvto_fast.ops.tensors import can_read_values, check_tensor
from mmvto_fast.ops.torch_internals import register_for_export

GARMENT_KINDS = ("upper", "lower", "full")
NUM_KEYPOINTS = 18
MISSING_POINT = -1.0
# How many answers each of the paper's five layout questions has.
LAYOUT_ANSWER_COUNTS = (5, 4, 5, 3, 5)


class Conditions(NamedTuple):
    """A batch of try-on conditions.

    As a named tuple it collates and pins in a `DataLoader`; a dataset returns one without the batch axis.

    Attributes:
        agnostic: [B, 3, H, W], the clothing-agnostic person in [-1, 1].
        person_pose: [B, 18, 2] fp32, x and y in [0, 1], or -1 for a missing point.
        garments: [B, 3, 3, H, W], the segmented upper, lower and full-body garment.
        garment_poses: [B, 3, 18, 2] fp32, all -1 for a lay-flat photo.
        present: [B, 3] bool. Best on the CPU; on a GPU it costs one sync a forward pass.
        layout: [B, 5] int64, answers counted from 0, where 0 is "not applicable" and "unknown".
    """

    agnostic: Tensor
    person_pose: Tensor
    garments: Tensor
    garment_poses: Tensor
    present: Tensor
    layout: Tensor

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Conditions:
        """Move to a device. `present` goes to the CPU, where the model reads it, and no dtype changes."""
        fields = zip(self._fields, self, strict=True)
        return Conditions(
            *(x.cpu() if name == "present" else x.to(device, non_blocking=non_blocking) for name, x in fields)
        )

    def pin_memory(self) -> Conditions:
        return Conditions(*(field.pin_memory() for field in self))

    def drop(self, probability: float, generator: torch.Generator | None = None) -> Conditions:
        """Give each sample, with this probability, the null condition: images 0, poses -1, layout 0, no garment."""
        if not 0 <= probability <= 1:
            raise ValueError(f"probability must be in [0, 1], got {probability}")
        self.check()
        draws = torch.rand(len(self.present), generator=generator, device=generator.device if generator else "cpu")
        dropped = (draws < probability).cpu()
        if not dropped.any():
            return self

        def nulled(field: Tensor, null: float) -> Tensor:
            mask = dropped.to(field.device, non_blocking=True)
            return field.masked_fill(mask.view(-1, *[1] * (field.dim() - 1)), null)

        return Conditions(*map(nulled, self, (0, MISSING_POINT, 0, MISSING_POINT, 0, 0)))

    def packed(self, multiple: int = 1) -> Packed:
        """With the present garments only, and blanks that nobody wears up to a `multiple`."""
        kinds = torch.arange(len(GARMENT_KINDS), device=self.garments.device).expand(self.present.shape)
        slots, *pools = pack_present(self.present, self.garments, self.garment_poses, kinds)
        if multiple > 1 and (blanks := -len(pools[0]) % multiple):
            pools = [torch.cat([pool, pool.new_zeros(blanks, *pool.shape[1:])]) for pool in pools]
        garments, poses, kinds = pools
        return Packed(self.agnostic, self.person_pose, garments, poses, kinds, slots, self.layout)

    def check(self, device: torch.device | None = None) -> None:
        """Raise unless the fields have the documented shapes and dtypes, and lie on `device`."""
        check_tensor("conditions.agnostic", self.agnostic, ("B", 3, "H", "W"), device=device)
        batch, _, height, width = self.agnostic.shape
        device, kinds, pose = self.agnostic.device, len(GARMENT_KINDS), (NUM_KEYPOINTS, 2)
        dtypes = fp32_or(self.agnostic.dtype)
        check_tensor("conditions.person_pose", self.person_pose, (batch, *pose), dtypes, device)
        check_tensor("conditions.garments", self.garments, (batch, kinds, 3, height, width), device=device)
        check_tensor("conditions.garment_poses", self.garment_poses, (batch, kinds, *pose), dtypes, device)
        check_tensor("conditions.present", self.present, (batch, kinds), [torch.bool])
        check_tensor("conditions.layout", self.layout, (batch, len(LAYOUT_ANSWER_COUNTS)), [torch.int64], device)
        # On a GPU, reading the answers would cost a sync; a wrong one there is merely a code that training never saw.
        if can_read_values(self.layout):
            for answers in self.layout.tolist():
                if not all(0 <= answer < count for answer, count in zip(answers, LAYOUT_ANSWER_COUNTS, strict=True)):
                    raise ValueError(
                        f"conditions.layout must hold answers from 0 to under {LAYOUT_ANSWER_COUNTS}, got {answers}"
                    )


register_for_export(Conditions)


class Packed(NamedTuple):
    """Conditions for the fused pass, which then reads no value on the host: a CUDA graph can capture it."""

    agnostic: Tensor
    person_pose: Tensor
    garments: Tensor  # [P, 3, H, W]
    garment_poses: Tensor  # [P, 18, 2]
    kinds: Tensor  # [P] int64
    slots: Tensor  # [B, 3] int64: an index into `garments`, or -1
    layout: Tensor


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
    projected: Sequence[tuple[Tensor, ...] | None] = ()  # each block's K and V of the garments, if computed ahead


def fp32_or(dtype: torch.dtype) -> list[torch.dtype]:
    """Times and poses lose much in 16 bits. They are taken so only from a caller that has cast all its inputs."""
    return [torch.float32] if dtype == torch.float32 else [torch.float32, dtype]


def check_times(t: Tensor, batch: int, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    check_tensor("t", t, (batch,), fp32_or(dtype), device)
    if can_read_values(t) and (outside := [time for time in t.tolist() if not 0 <= time <= 1]):
        raise ValueError(f"t must lie in [0, 1], from clean to pure noise, got {outside[0]}")


def check_inputs(
    config: UDiTConfig, device: torch.device, z_t: Tensor, t: Tensor, conditions: Conditions | Packed | Features
) -> None:
    check_tensor("z_t", z_t, ("B", 3, "H", "W"), device=device)
    batch, _, height, width = z_t.shape
    config.check_resolution(height, width, "z_t")
    check_times(t, batch, device, z_t.dtype)
    if isinstance(conditions, Conditions | Packed):
        check_tensor("conditions.agnostic", conditions.agnostic, z_t.shape)
    elif not isinstance(conditions, Features):
        raise TypeError(f"conditions must be Conditions or what encode() returned, got {type(conditions).__name__}")
    elif (len(conditions.person), *conditions.resolution) != (batch, height, width):
        raise ValueError(
            f"the features must be encoded for z_t's batch of {batch} at {height}×{width}, "
            f"got {len(conditions.person)} at {conditions.resolution[0]}×{conditions.resolution[1]}"
        )
