"""From a person and garments to pictures."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

from mmvto_fast.annotation.photos import open_garment, open_person
from mmvto_fast.data import Example, Layout, collate, overlaid, parse_layout
from mmvto_fast.data.preprocess import prepare
from mmvto_fast.data.preprocess.replacement import replaced_kinds
from mmvto_fast.data.sheet import to_picture
from mmvto_fast.data.sources.subjects import Garment, Person
from mmvto_fast.diffusion.guidance import Velocity, called_velocity, guided_velocity
from mmvto_fast.diffusion.replay import ReplayedPredictions
from mmvto_fast.diffusion.sampling import Sampling, sample_images
from mmvto_fast.environment import default_device
from mmvto_fast.model import storage
from mmvto_fast.model.conditions import GARMENT_KINDS, Conditions
from mmvto_fast.model.frozen import fingerprint, frozen_copy
from mmvto_fast.model.precision import exact_convs, resolve_precision
from mmvto_fast.model.trained_on import TrainedOn
from mmvto_fast.model.udit import UDiT
from mmvto_fast.nn.execution import has_own_method, is_plain
from mmvto_fast.ops.tensors import check_tensor
from mmvto_fast.ops.torch_internals import runs_more_than_forward
from mmvto_fast.tryon.learned import check_kinds, check_layout
from mmvto_fast.tryon.person_features import PersonFeatures

PAPER_SAMPLING = Sampling()


class TryOnPipeline:
    """Samples from a frozen copy of `model`, on its backend and with its `quantize`. `model` itself is left as it is.

    Garment kinds and layout answers that `model.trained_on` lacks are refused.

    Args:
        resolution: the (height, width) that photos are framed to.
        precision: "auto", "bf16" or "fp32", as in training.
        device: by default the model's.
        cuda_graphs: whether a GPU replays each step as one graph. A hooked, patched or quantised model is not.
    """

    def __init__(
        self,
        model: UDiT,
        resolution: tuple[int, int],
        *,
        precision: str = "auto",
        device: torch.device | str | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        model.config.check_resolution(*resolution)
        self.resolution = resolution[0], resolution[1]
        self.device = torch.empty(0, device=device or model.garment_kinds.device).device  # "cuda" gains its index
        self.precision = resolve_precision(precision, self.device)
        self.model = frozen_copy(model, torch.bfloat16 if self.precision == "bf16" else torch.float32, self.device)
        self.fingerprint = fingerprint(self.model)
        self._replayed = (
            ReplayedPredictions(self.model, self.device) if cuda_graphs and self.device.type == "cuda" else None
        )

    @classmethod
    def from_pretrained(
        cls,
        folder: str | os.PathLike[str],
        resolution: tuple[int, int] | None = None,
        *,
        backend: str = "auto",
        quantize: str = "none",
        precision: str = "auto",
        device: torch.device | str | None = None,
        cuda_graphs: bool = True,
    ) -> TryOnPipeline:
        """Load a run or a saved model: by default on the GPU if there is one, at the resolution last trained at."""
        resolution = resolution or storage.trained_resolution(folder)
        storage.read_config(folder).check_resolution(*resolution)  # before the weights are read
        model = UDiT.from_pretrained(folder, backend=backend, quantize=quantize)
        return cls(model, resolution, precision=precision, device=device or default_device(), cuda_graphs=cuda_graphs)

    def try_on(
        self,
        person: Person,
        *,
        upper: Garment | None = None,
        lower: Garment | None = None,
        full: Garment | None = None,
        layout: str | Layout | None = None,
        person_features: PersonFeatures | None = None,
        seed: int = 0,
        sampling: Sampling = PAPER_SAMPLING,
    ) -> Image.Image:
        """The person in these garments. Each is a picture's path, `procedural:N`, or a record of `data.records`."""
        example = self.example(person, [upper, lower, full], person_features)
        conditions = collate([example]).to(self.device)[1]
        images = self(conditions, layout=layout, person_features=person_features, seed=seed, sampling=sampling)
        return to_picture(images[0])

    def example(
        self, person: Person, garments: Sequence[Garment | None], person_features: PersonFeatures | None = None
    ) -> Example:
        """What the model receives for a person and an upper, a lower and a full-body garment, some of them None."""
        given = {kind: garment for kind, garment in zip(GARMENT_KINDS, garments, strict=True) if garment is not None}
        if not given:
            raise ValueError(f"give at least one garment, of {', '.join(GARMENT_KINDS)}")
        check_kinds(self.model.trained_on, given)
        photo = open_person(person, self.resolution)
        photos = {kind: open_garment(garment, kind, self.resolution) for kind, garment in given.items()}
        if person_features:  # they have forgotten the person's own garments, so those that stay on are put on again
            staying = set(person_features.kinds) - replaced_kinds(photo, given)
            photos |= {kind: photo.garment(kind) for kind in staying if photo.wears(kind)}
        return prepare(photo, photos, Layout(), self.resolution)

    @torch.no_grad()
    def __call__(
        self,
        conditions: Conditions,
        *,
        layout: str | Layout | None = None,
        person_features: PersonFeatures | None = None,
        seed: int | Sequence[int] = 0,
        sampling: Sampling = PAPER_SAMPLING,
    ) -> Tensor:
        """[B, 3, H, W] fp32 in [-1, 1], on the pipeline's device.

        Args:
            layout: answers that take the place of those in `conditions.layout`, as a `Layout` or as phrases.
            seed: one for each sample, or one for all. A seed gives the same noise at any place in any batch.
        """
        conditions.check()
        count, _, height, width = conditions.agnostic.shape
        seeds = list(seed) if isinstance(seed, Sequence) else [seed] * count
        if len(seeds) != count:
            raise ValueError(f"seed must be one number, or one for each of the {count} samples, got {len(seeds)}")
        conditions = restyled(conditions, layout)
        with self.autocast():
            velocity = self.velocity(conditions.to(self.device), sampling.guidance, person_features)
            images = sample_images(velocity, seeds, (height, width), self.device, sampling)
        if not images.isfinite().all():
            raise ValueError("the model gave NaN: its weights or the conditions are not finite")
        return images

    def velocity(
        self, conditions: Conditions, guidance: float, person_features: PersonFeatures | None = None
    ) -> Velocity:
        """The guided model as a function of z_t and t, for a sampler of one's own. Make and call it in `autocast()`."""
        self.check(conditions, person_features)
        features = self.model.encode(conditions) if person_features or is_plain(self.model, UDiT) else None
        if features and person_features:
            check_tensor("the person features", person_features.features, features.person.shape[1:])
            features.person[:] = person_features.features
        if not (features and is_plain(self.model, UDiT)):
            return called_velocity(self.model, features or conditions, conditions.drop(1), guidance)
        # A graph would run a hook's or a patch's Python only once.
        altered = (runs_more_than_forward(layer) or has_own_method(layer, "forward") for layer in self.model.modules())
        return guided_velocity(self.model, features, guidance, None if any(altered) else self._replayed)

    def check(self, conditions: Conditions, person_features: PersonFeatures | None = None) -> None:
        """Raise unless the model has learned these garment kinds and layouts, and the features are this person's."""
        conditions.check()
        if trained_on := self.model.trained_on:
            check_kinds(trained_on, TrainedOn.of(conditions).kinds)
            for layout in conditions.layout.tolist():
                check_layout(trained_on, layout)
        if person_features:
            person_features.check_model(self.fingerprint, tuple(conditions.agnostic.shape[2:]))
            person_features.check_person(conditions)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        # A captured graph must not read a cast that autocast caches and later frees.
        casting = torch.autocast(self.device.type, torch.bfloat16, self.precision == "bf16", cache_enabled=False)
        with casting, exact_convs(self.precision):
            yield

    def backends(self, batch_size: int = 1) -> dict[str, str]:
        with self.autocast():
            return self.model.backends(self.resolution, batch_size)


def restyled(conditions: Conditions, wanted: str | Layout | None) -> Conditions:
    """With `wanted`'s answers in place of each sample's own."""
    if wanted is None:
        return conditions
    wanted, layouts = parse_layout(wanted) if isinstance(wanted, str) else wanted, conditions.layout
    rows = [overlaid(Layout._make(row), wanted) for row in layouts.tolist()]
    return conditions._replace(layout=layouts.new_tensor(rows).view_as(layouts))
