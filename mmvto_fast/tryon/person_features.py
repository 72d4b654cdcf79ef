"""One person's fine-tuned features, and the safetensors file that holds them."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmvto_fast.formats import Format, brief, check_count, parse_json, reading
from mmvto_fast.model.conditions import GARMENT_KINDS, NUM_KEYPOINTS, Conditions
from mmvto_fast.model.config import MAX_SIDE
from mmvto_fast.ops.tensors import check_tensor
from mmvto_fast.publishing import claimed_file

FORMAT = Format()
MAX_FILE_BYTES = 2**30
MAX_METADATA_LENGTH = 2**16
_METADATA_KEY = "mmvto_fast_person"
_THUMBNAIL_SIZE = (32, 16)
_TENSORS: dict[str, tuple[int | str, ...]] = {
    "features": ("L", "F"),
    "pose": (NUM_KEYPOINTS, 2),
    "thumbnail": (3, *_THUMBNAIL_SIZE),
}
# Another JPEG decoder moves a thumbnail's mean pixel by far less, and hiding another garment by far more.
_SAME_THUMBNAIL, _SAME_POSE = 0.01, 0.01


def thumbnail_of(agnostic: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(agnostic.float(), _THUMBNAIL_SIZE).cpu()


@dataclass(frozen=True, eq=False)
class PersonFeatures:
    """Stands in for the person encoder's result. It is tied to one photo, one model and one resolution."""

    features: Tensor  # [L, F] fp32
    pose: Tensor  # [18, 2]; with the thumbnail of the agnostic image, it tells whose features these are
    thumbnail: Tensor  # [3, 32, 16]
    kinds: tuple[str, ...]  # the person's own garments, which were hidden
    resolution: tuple[int, int]
    model: str  # its fingerprint

    def __post_init__(self) -> None:
        for name, shape in _TENSORS.items():
            check_tensor(name, getattr(self, name), shape, [torch.float32])
            if not getattr(self, name).isfinite().all():
                raise ValueError(f"{name} must be finite")
        if not self.kinds or not set(self.kinds) <= set(GARMENT_KINDS):
            raise ValueError(f"kinds must be some of {', '.join(GARMENT_KINDS)}, got {brief(self.kinds)}")

    def check_model(self, fingerprint: str, resolution: tuple[int, ...]) -> None:
        if fingerprint != self.model:
            raise ValueError(
                "the person features were fine-tuned with another model, or with this one at another step of its "
                f"training (fingerprint {self.model[:8]}, not {fingerprint[:8]}); run finetune again"
            )
        if resolution != self.resolution:
            sizes = ("x".join(map(str, size)) for size in (self.resolution, resolution))
            raise ValueError("the person features were fine-tuned at {}, and cannot be used at {}".format(*sizes))

    def check_person(self, conditions: Conditions) -> None:
        """The model would silently draw the person of the features in place of the one given."""
        if (conditions.person_pose.cpu() - self.pose).abs().max() > _SAME_POSE:
            raise ValueError("the person features were fine-tuned on another photo: its pose differs")
        if (thumbnail_of(conditions.agnostic) - self.thumbnail).abs().mean((1, 2, 3)).max() > _SAME_THUMBNAIL:
            raise ValueError(
                f"the person features were fine-tuned with the {' and '.join(self.kinds)} garment hidden, but this "
                "try-on hides other garments, or is of another photo"
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """To a new file, or over an earlier person file."""
        with claimed_file(Path(path), self.load) as output:
            output.publish(self.write)

    def write(self, draft: Path) -> None:
        """For a caller that has claimed the file before fine-tuning."""
        facts = FORMAT.stamp({"kinds": self.kinds, "resolution": self.resolution, "model": self.model})
        tensors = {name: getattr(self, name).contiguous() for name in _TENSORS}
        save_file(tensors, draft, {_METADATA_KEY: json.dumps(facts)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> PersonFeatures:
        if not os.path.isfile(path):
            raise FileNotFoundError(f"no person file at {path}")
        with reading(f"{path} as person features"), safe_open(path, "pt") as file:
            if _METADATA_KEY not in (metadata := file.metadata() or {}):
                raise ValueError("it was not written by finetune")
            check_count("its size in bytes", os.path.getsize(path), MAX_FILE_BYTES)
            check_count("the length of its metadata", len(metadata[_METADATA_KEY]), MAX_METADATA_LENGTH)
            FORMAT.check(facts := parse_json(metadata[_METADATA_KEY]))
            height, width = facts["resolution"]
            for side in (height, width):
                check_count("each side of its resolution", side, MAX_SIDE)
            # Copies, because the file's tensors map it and would change with it.
            features, pose, thumbnail = (file.get_tensor(name).clone() for name in _TENSORS)
            return cls(features, pose, thumbnail, tuple(facts["kinds"]), (height, width), str(facts["model"]))
