"""What travels from a loader's workers to the device.

Pictures stay uint8, in the decoder's [H, W, 3] order, and absent garments are left out until the batch is on the
device: a one-garment sample is 3 pictures of one byte a value, where the model takes 5 of four bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mmvto_fast.formats import brief
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.config import MAX_SIDE

PAIRED_SPLITS = ("train", "test_paired")  # people wear the garments given; in the others they try them on
SPLITS = (*PAIRED_SPLITS, "test", "test_triplets")


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise ValueError(f"split must be one of {SPLITS}, got {brief(split)}")


def check_resolution(resolution: tuple[int, int]) -> None:
    if len(resolution) != 2 or not all(isinstance(side, int) and 0 < side <= MAX_SIDE for side in resolution):
        raise ValueError(f"resolution must be (height, width), each from 1 to {MAX_SIDE:,}, got {brief(resolution)}")


class Example(NamedTuple):
    """One sample, as a worker hands it over."""

    image: Tensor  # [H, W, 3] uint8
    agnostic: Tensor  # [H, W, 3] uint8
    person_pose: Tensor  # [18, 2] fp32
    garments: Tensor  # [number present, H, W, 3] uint8, in slot order
    garment_poses: Tensor  # [3, 18, 2] fp32
    present: Tensor  # [3] bool
    layout: Tensor  # [5] int64


class ExampleDataset(Dataset[Example], ABC):
    """One split of a data set, at one resolution (height, width)."""

    def __init__(self, resolution: tuple[int, int], split: str) -> None:
        check_resolution(resolution)
        check_split(split)
        self.resolution = resolution
        self.split = split

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Example: ...


class Batch(NamedTuple):
    """`Example`'s fields with a batch axis, but for `garments`, which packs those of all samples end to end.

    A `DataLoader` pins a named tuple field by field.
    """

    images: Tensor
    agnostic: Tensor
    person_pose: Tensor
    garments: Tensor
    garment_poses: Tensor
    present: Tensor
    layout: Tensor

    def to(self, device: torch.device | str) -> tuple[Tensor, Conditions]:
        """Return the images, [B, 3, H, W] fp32 in [-1, 1], and their conditions, without waiting for the device."""

        def moved(field: Tensor) -> Tensor:
            return field.to(device, non_blocking=True)

        images = to_signed_unit(moved(self.images))
        # Slots are looked up on the CPU: a boolean mask on the device would cost a sync.
        filled_slots = moved(self.present.flatten().nonzero()[:, 0])
        slots = images.new_zeros(self.present.numel(), *images.shape[1:])
        slots.index_copy_(0, filled_slots, to_signed_unit(moved(self.garments)))
        return images, Conditions(
            agnostic=to_signed_unit(moved(self.agnostic)),
            person_pose=moved(self.person_pose),
            garments=slots.unflatten(0, self.present.shape),
            garment_poses=moved(self.garment_poses),
            present=self.present,
            layout=moved(self.layout),
        )


def collate(examples: Sequence[Example]) -> Batch:
    """The `collate_fn` for any `ExampleDataset`."""
    if not examples:
        raise ValueError("examples must not be empty")
    fields = zip(Example._fields, zip(*examples, strict=True), strict=True)
    return Batch(*(torch.cat(values) if name == "garments" else torch.stack(values) for name, values in fields))


def to_signed_unit(pictures: Tensor) -> Tensor:
    """From [N, H, W, 3] uint8 to [N, 3, H, W] fp32 in [-1, 1]."""
    planes = pictures.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return planes.sub_(127.5).div_(127.5)
