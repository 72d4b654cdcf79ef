"""Fine-tuning on layout captions: low-rank adapters on every linear layer of the language model but its head."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from itertools import islice
from random import Random
from typing import Any

import torch

from mmvto_fast.data.layout.questions import Layout
from mmvto_fast.labelling.accuracy import ALL, held_out_accuracy, majority_accuracy
from mmvto_fast.labelling.labeller import Labeller
from mmvto_fast.labelling.samples import Sample, Samples
from mmvto_fast.measure.environment import environment

ADAPTER_RANK = 16
WARMUP_SHARE = 0.1  # of the steps; the learning rate then falls linearly


@dataclass(frozen=True)
class Settings:
    steps: int = 500
    batch_size: int = 8
    micro_batch: int = 4
    learning_rate: float = 2e-4
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("steps", "batch_size", "micro_batch", "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {getattr(self, name)}")


def fine_tune_and_judge(
    labeller: Labeller, samples: Samples, settings: Settings, on_step: Callable[[int, float], object]
) -> dict[str, Any]:
    """Fine-tune, and report the held-out accuracy before and after with what it takes to repeat the run."""
    labels = [sample.label for sample in samples.held_out]
    majority = majority_accuracy([sample.label for sample in samples.training], labels)
    labeller.remember_photos()
    before = held_out_accuracy(labeller, samples.held_out)
    fine_tune(labeller, samples.training, settings, on_step)
    after = held_out_accuracy(labeller, samples.held_out)
    counts = {question: sum(bool(getattr(label, question)) for label in labels) for question in Layout._fields}
    return {
        "accuracy": {"majority": majority, "before": before, "after": after},
        "held_out_photos": counts | {ALL: len(labels)},
        "training_photos": len(samples.training),
        **asdict(settings),
        "dtype": str(labeller.model.dtype),
        **environment(labeller.model.device),
        **{library: metadata.version(library) for library in ("transformers", "peft")},
    }


def fine_tune(
    labeller: Labeller, samples: Sequence[Sample], settings: Settings, on_step: Callable[[int, float], object]
) -> None:
    """Train adapters and merge them in, which leaves an ordinary model. `on_step` gets each step's number and loss."""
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
    stream = _epochs(samples, rng)
    for step in range(1, settings.steps + 1):
        # Only a caption with an outer top runs on to the last question. Grouping them saves padding.
        batch = sorted(islice(stream, settings.batch_size), key=lambda sample: sample.label.outer)
        total = 0.0
        for start in range(0, len(batch), settings.micro_batch):
            part = batch[start : start + settings.micro_batch]
            photos = [sample.photo(labeller.resolution) for sample in part]
            loss = labeller.losses(photos, [sample.label for sample in part], rng).sum() / len(batch)
            loss.backward()
            total += loss.item()
        if not math.isfinite(total):
            raise ValueError(f"the loss is {total} at step {step}; try a lower learning rate, or fp32")
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        on_step(step, total)
    labeller.model = adapted.merge_and_unload()


def _adapted_layers(model: Any) -> list[str]:
    adapted = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and layer in adapted]


def _epochs(samples: Sequence[Sample], rng: Random) -> Iterator[Sample]:
    if not samples:
        raise ValueError("samples must not be empty")
    while True:
        yield from rng.sample(samples, len(samples))
