"""Fine-tuning on layout captions: low-rank adapters on every linear layer of the language model but its head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from itertools import batched
from random import Random
from typing import Any

import torch
from PIL import Image

from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.environment import environment
from mmvto_fast.formats import check_count
from mmvto_fast.labelling.accuracy import ALL, held_out_accuracy, majority_accuracy
from mmvto_fast.labelling.labeller import MAX_BATCH, Labeller
from mmvto_fast.labelling.samples import OnFault, Sample, Samples, readable

ADAPTER_RANK = 16
WARMUP_SHARE = 0.1  # of the steps; the learning rate then falls linearly
MAX_STEPS = 1_000_000

OnStep = Callable[[int, float], object]  # gets a step's number and loss


@dataclass(frozen=True)
class Settings:
    steps: int = 500
    batch_size: int = 8
    micro_batch: int = 4
    learning_rate: float = 2e-4
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("steps", self.steps, MAX_STEPS)
        check_count("batch_size", self.batch_size, MAX_BATCH)
        check_count("micro_batch", self.micro_batch, MAX_BATCH)
        check_count("seed", self.seed, 2**64 - 1, least=0)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive and finite, got {self.learning_rate}")


def fine_tune_and_judge(
    labeller: Labeller, samples: Samples, settings: Settings, on_step: OnStep, on_fault: OnFault
) -> dict[str, Any]:
    """Fine-tune, and report the held-out accuracy before and after with what it takes to repeat the run.

    The labeller is left as an ordinary model, in fp32 on the CPU. A photo that cannot be read is passed over.
    """
    held_out = partial(readable, samples.held_out, labeller.resolution, on_fault)
    if not (labels := [label for _, label in held_out()]):
        raise ValueError("none of the held-out photos can be read")
    majority = majority_accuracy([sample.label for sample in samples.training], labels)
    labeller.remember_photos()
    before = held_out_accuracy(labeller, held_out())
    adapted = fine_tune(labeller, samples.training, settings, on_step, on_fault)
    counts = {question: sum(bool(getattr(label, question)) for label in labels) for question in Layout._fields}
    report = {
        "accuracy": {"majority": majority, "before": before, "after": held_out_accuracy(labeller, held_out())},
        "held_out_photos": counts | {ALL: len(labels)},
        "training_photos": len(samples.training),
        **asdict(settings),
        "dtype": str(labeller.model.dtype),
        **environment(labeller.model.device),
        **{library: metadata.version(library) for library in ("transformers", "peft")},
    }
    # In bf16 the sum would lose every update under 2^-9 of its weight. The GPU may have no room for fp32.
    labeller.model = adapted.to("cpu", torch.float32).merge_and_unload()
    return report


def fine_tune(
    labeller: Labeller, samples: Sequence[Sample], settings: Settings, on_step: OnStep, on_fault: OnFault
) -> Any:
    """Add adapters to the labeller's model and train them. Returns peft's wrapper, which can merge them in."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(settings.seed)
    rng = Random(settings.seed)
    config = LoraConfig(r=ADAPTER_RANK, lora_alpha=2 * ADAPTER_RANK, target_modules=_adapted_layers(labeller.model))
    adapted = get_peft_model(labeller.model, config)  # changes the model in place, and freezes all but the adapters
    parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    warmup = math.ceil(WARMUP_SHARE * settings.steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warmup, (settings.steps - done) / (settings.steps - warmup + 1))
    )
    batches = batched(_epochs(samples, labeller.resolution, rng, on_fault), settings.batch_size)
    for step, batch in zip(range(1, settings.steps + 1), batches, strict=False):
        total = 0.0
        # Only a caption with an outer top runs on to the last question. Grouping them saves padding.
        for part in batched(sorted(batch, key=lambda pair: pair[1].outer), settings.micro_batch):
            photos, labels = zip(*part, strict=True)
            loss = labeller.losses(photos, labels, rng).sum() / len(batch)
            loss.backward()
            total += loss.item()
        if not math.isfinite(total):
            raise ValueError(f"the loss is {total} at step {step}; try a lower learning rate, or fp32")
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step(step, total)
    return adapted


def _adapted_layers(model: Any) -> list[str]:
    adapted = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and layer in adapted]


def _epochs(
    samples: Sequence[Sample], resolution: tuple[int, int], rng: Random, on_fault: OnFault
) -> Iterator[tuple[Image.Image, Layout]]:
    while True:
        epoch = readable(rng.sample(samples, len(samples)), resolution, on_fault)
        if not (first := next(epoch, None)):
            raise ValueError("none of the training photos can be read")
        yield first
        yield from epoch
