"""Fine-tunes one person's features with the model frozen (the paper's section 3.4).

The garments are encoded once. The features enter at the DiT, so the backward pass covers the DiT and the decoder only:
no encoder keeps anything for it, and no weight's gradient is computed.
"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmvto_fast.annotation.photos import open_person
from mmvto_fast.data import Example, ExampleDataset, Layout, collate
from mmvto_fast.data.batch import to_signed_unit
from mmvto_fast.data.records import PersonFiles, PlainPhoto
from mmvto_fast.data.sources.subjects import Person
from mmvto_fast.diffusion.loss import LossSpace, diffusion_loss
from mmvto_fast.diffusion.sampling import Sampling
from mmvto_fast.formats import check_count
from mmvto_fast.model.conditions import GARMENT_KINDS, Features
from mmvto_fast.model.frozen import is_quantised
from mmvto_fast.model.udit import UDiT
from mmvto_fast.training import draws
from mmvto_fast.training.optimizer import make_optimizer, set_learning_rate
from mmvto_fast.training.recipe import check_setting, default_micro_batch
from mmvto_fast.training.step import accumulate_gradients, update_if_finite
from mmvto_fast.training.synthetic_pairs import synthetic_pairs
from mmvto_fast.tryon import PersonFeatures, TryOnPipeline
from mmvto_fast.tryon.learned import check_kinds, check_layout, learned_kinds
from mmvto_fast.tryon.person_features import thumbnail_of

MAX_PAIRS = 2000  # their features stay on the device: 3 MiB a garment for `paper`
MAX_STEPS = 10**6
MAX_BATCH = 4096
UNKNOWN_LAYOUT = Layout()


@dataclass(frozen=True)
class Tuning:
    """How to fine-tune. The paper gives the number of pairs only; the rest was chosen on `tiny`.

    Attributes:
        dye: how far each pair's garments are blended with a random colour. The paper's method is 0.
        learning_rate: Adam's at the first step, as a share of the features' root mean square. It falls linearly to 0.
        sampling: makes the synthetic pairs.
    """

    pairs: int = 150
    dye: float = 0.8
    steps: int = 100
    batch_size: int = 4
    micro_batch: int | None = None
    learning_rate: float = 0.03
    loss: LossSpace = "v"
    seed: int = 0
    sampling: Sampling = Sampling("dpm++")  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        for name, most in (("pairs", MAX_PAIRS), ("steps", MAX_STEPS), ("batch_size", MAX_BATCH)):
            check_count(name, getattr(self, name), most)
        if not 0 <= self.dye <= 1:
            raise ValueError(f"dye must be from 0 to 1, got {self.dye!r}")
        for name in ("learning_rate", "loss", "seed"):
            check_setting(name, getattr(self, name))
        if self.micro_batch is not None:
            check_setting("micro_batch", self.micro_batch)


DEFAULT_TUNING = Tuning()


def finetune_person(
    pipeline: TryOnPipeline,
    person: Person,
    others: ExampleDataset,
    *,
    kinds: Collection[str] | None = None,
    layout: Layout = UNKNOWN_LAYOUT,
    tuning: Tuning = DEFAULT_TUNING,
    say: Callable[[str], None] = lambda text: None,
) -> PersonFeatures:
    """Learn what the agnostic image hides of a person, such as their build.

    Args:
        others: the people who try the person's garments on.
        kinds: the garments to hide, which later try-ons can replace. By default all that the person wears and
            the model has learned.
        layout: how the person wears them in the photo.
    """
    photo = open_person(person, pipeline.resolution)
    worn = [kind for kind in GARMENT_KINDS if photo.wears(kind)]
    if not worn or (kinds and not set(kinds) <= set(worn)):
        raise ValueError(
            f"fine-tuning needs garments that the person wears; their parse map shows {', '.join(worn) or 'none'}"
            + (f", but {', '.join(kinds)} was asked for" if kinds else "")
        )
    trained_on = pipeline.model.trained_on
    hidden = tuple(kind for kind in worn if kind in (kinds or learned_kinds(trained_on)))
    check_kinds(trained_on, hidden or worn)
    check_layout(trained_on, layout)
    _check_gradients_pass(pipeline.model)
    if not kinds and (staying := [kind for kind in worn if kind not in hidden]):
        say(f"leaving the {' and '.join(staying)} garment on: this model was never trained on that kind")
    pairs = synthetic_pairs(
        pipeline,
        photo,
        hidden,
        layout,
        others,
        own_photo=_photo_path(person),
        count=tuning.pairs,
        batch_size=tuning.micro_batch or default_micro_batch(pipeline.resolution),
        sampling=tuning.sampling,
        dye=tuning.dye,
        seed=tuning.seed,
        say=say,
    )

    tuner = FeatureTuner(pipeline, pairs, tuning)
    for step in range(1, tuning.steps + 1):
        loss = tuner.step(step)
        if step % math.ceil(tuning.steps / 10) == 0:
            say(f"step {step}/{tuning.steps}  loss {loss:.4f}")
    return tuner.result(hidden)


def _photo_path(person: Person) -> str | None:
    path = person.image if isinstance(person, PersonFiles | PlainPhoto) else person
    return os.path.expanduser(path) if isinstance(path, str | os.PathLike) else None


def _check_gradients_pass(model: UDiT) -> None:
    """torchao gives no gradient, and no error, through a layer that quantises its input."""
    for name, weight in (*model.dit.named_parameters("dit"), *model.decoder.named_parameters("decoder")):
        if is_quantised(weight) and weight.dim() == 2:
            x = torch.ones(1, weight.shape[1], dtype=weight.dtype, device=weight.device, requires_grad=True)
            y = F.linear(x, weight).sum()
            if not y.requires_grad or torch.autograd.grad(y, x, allow_unused=True)[0] is None:
                raise ValueError(f"no gradient passes the quantised {name}; fine-tune with weight-only quantisation")


class FeatureTuner:
    """Optimises the person features on pairs that all have the same agnostic image, pose, layout and garment slots."""

    def __init__(self, pipeline: TryOnPipeline, pairs: Iterable[Example], tuning: Tuning) -> None:
        self._pipeline, self._tuning = pipeline, tuning
        self._garments: list[Tensor] = []
        self._targets: list[Tensor] = []  # uint8 on the host
        for pair in pairs:
            self._targets.append(pair.image)
            self._conditions = collate([pair]).to(pipeline.device)[1]
            with torch.no_grad(), pipeline.autocast():
                self._encoded = pipeline.model.encode(self._conditions)
            self._garments.append(self._encoded.garments)
        self.features = nn.Parameter(self._encoded.person[0].to(torch.float32, copy=True).contiguous())
        self._learning_rate = tuning.learning_rate * self.features.detach().square().mean().sqrt().item()
        self._optimizer = make_optimizer([self.features], "adam", self._learning_rate)

    def step(self, step: int) -> float:
        """Steps count from 1. Returns the loss."""
        tuning, positions = self._tuning, range(self._tuning.batch_size)
        size = tuning.micro_batch or default_micro_batch(self._encoded.resolution)
        parts = [positions[start : start + size] for start in positions[::size]]
        losses = [(len(part) / len(positions), partial(self.loss, step, part)) for part in parts]
        loss, norm = accumulate_gradients(
            nn.ParameterList([self.features]), losses, self._pipeline.precision, clip=math.inf
        )
        set_learning_rate(self._optimizer, self._learning_rate * (1 - (step - 1) / tuning.steps))
        if not update_if_finite(self._optimizer, norm.item()):
            raise ValueError(f"the gradient is not finite at step {step}; try a lower --learning-rate")
        return loss.item()

    def loss(self, step: int, positions: range) -> Tensor:
        seed, batch_size, count = self._tuning.seed, self._tuning.batch_size, len(self._garments)
        pairs = [draws.sample_index(seed, (step - 1) * batch_size + position, count) for position in positions]
        images = to_signed_unit(torch.stack([self._targets[pair] for pair in pairs]).to(self._pipeline.device))
        return diffusion_loss(
            self._pipeline.model,
            images,
            self._batch(pairs),
            space=self._tuning.loss,
            t=draws.times(seed, step, positions, batch_size).to(images.device, non_blocking=True),
            noise=draws.noise(seed, step, positions, images),
        )

    def result(self, kinds: tuple[str, ...]) -> PersonFeatures:
        return PersonFeatures(
            self.features.detach().to("cpu", copy=True),
            self._conditions.person_pose[0].cpu(),
            thumbnail_of(self._conditions.agnostic[0]),
            kinds,
            self._encoded.resolution,
            self._pipeline.fingerprint,
        )

    def _batch(self, pairs: Sequence[int]) -> Features:
        one = self._encoded
        first_garments = torch.arange(len(pairs), device="cpu")[:, None] * len(one.garments)
        return one._replace(
            person=self.features.to(one.person.dtype).repeat(len(pairs), 1, 1),
            garments=torch.cat([self._garments[pair] for pair in pairs]),
            slots=torch.where(one.slots < 0, -1, one.slots + first_garments),
            layout=one.layout.repeat(len(pairs), 1),
        )
