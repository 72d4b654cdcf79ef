"""One pass over the pictures for all metrics, and the record of how they were scored."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mmvto_fast.data.errors import DataError, first_few
from mmvto_fast.data.workers import forked_loader
from mmvto_fast.environment import default_device, environment
from mmvto_fast.evaluation import distances, networks
from mmvto_fast.evaluation.pairs import Pairs
from mmvto_fast.evaluation.weights import ALEXNET, INCEPTION, WeightFile, find_weights
from mmvto_fast.formats import Format, brief, read_json
from mmvto_fast.publishing import Output, claimed_file

SCORES_FORMAT = Format(1)
SCORES_FILE = "scores.json"
SET_METRICS, PAIR_METRICS = ("fid", "kid"), ("ssim", "lpips")
METRICS = (*SET_METRICS, *PAIR_METRICS)
LEAST_SIDE = {"ssim": 11, "lpips": 31}  # SSIM's window, and what AlexNet's two poolings need
LIBRARIES = ("torchmetrics", "torch_fidelity", "torchvision")
CUSTOM = "_custom_weights"  # ends the name of a score that published figures cannot be compared with
_INCEPTION_INPUT = {"features": "Inception's last pooling, 2048", "resizing": "to 299x299, bilinear with antialiasing"}
_DEFINITIONS: dict[str, dict[str, Any]] = {
    "fid": _INCEPTION_INPUT,
    "kid": _INCEPTION_INPUT | {"kernel": "(x.y / 2048 + 1)^3", "scale": distances.KID_SCALE},
    "ssim": {"window": "Gaussian, 11x11, sigma 1.5, borders reflected", "channels": "RGB", "data_range": 1},
    "lpips": {"backbone": "AlexNet", "linear_layers": "LPIPS 0.1, from torchmetrics"},
}


def score(
    pairs: Pairs,
    metrics: Collection[str] | None = None,
    *,
    inception_weights: Path | None = None,
    lpips_weights: Path | None = None,
    custom_weights: bool = False,
    seed: int = 0,
    batch_size: int = 8,
    workers: int = 0,
    on_pictures: Callable[[int], object] = lambda _: None,
) -> dict[str, Any]:
    """The `scores`, `notes` on them and their `protocol`. `metrics` is by default all that the split allows.

    An item whose pictures are missing or cannot be read is left out, and listed under `missing` with the cause.
    """
    if not all(map(find_spec, LIBRARIES)):
        raise ValueError(f"evaluation needs {', '.join(LIBRARIES)}: pip install 'mmvto_fast[torchmetrics]'")
    chosen = _choose(pairs, metrics)
    weights: dict[str, WeightFile] = {}
    if shared := [name for name in chosen if name in SET_METRICS]:
        weights |= dict.fromkeys(shared, find_weights(INCEPTION, inception_weights, custom_weights))
    if "lpips" in chosen:
        weights["lpips"] = find_weights(ALEXNET, lpips_weights, custom_weights)

    device = default_device()
    measures = _measures(chosen, weights, device)
    batches = forked_loader(_ReadAttempts(pairs), workers, batch_size=batch_size, collate_fn=list)
    values, digests, missing = _stream(batches, measures, device, on_pictures)
    count = len(pairs) - len(missing)
    if count < (2 if shared else 1):
        raise DataError(f"only {count} of the {len(pairs):,} items can be scored", next(iter(missing.values())))

    scores, details = {}, {}
    for name in chosen:
        value, facts = _reduce(name, values, seed)
        if file := weights.get(name):
            facts |= {"weights": str(file.path), "weights_sha256": file.sha256}
        shown = name + CUSTOM if file and not file.is_published else name
        scores[shown], details[shown] = value, _DEFINITIONS[name] | facts
    versions = {library: metadata.version(library) for library in (*LIBRARIES, "pillow")}
    protocol = {"count": count, **pairs.protocol(), "pixels_sha256": digests, "metrics": details}
    report = {
        "scores": scores,
        "notes": _notes(pairs, scores, missing),
        "missing": [{"item": item, "cause": cause} for item, cause in missing.items()],
        "protocol": protocol | environment(device) | versions,
    }
    return SCORES_FORMAT.stamp(report)


def claimed_scores(path: Path) -> AbstractContextManager[Output]:
    """Only earlier scores are replaced, and not those of a later release."""

    def holds_scores(path: Path) -> bool:
        stored = read_json(path)
        return bool(SCORES_FORMAT.check(stored)) and stored.keys() >= {"scores", "protocol"}

    return claimed_file(path, holds_scores)


def _choose(pairs: Pairs, metrics: Collection[str] | None) -> list[str]:
    if metrics is None:
        metrics = SET_METRICS if pairs.why_unpaired else METRICS
    if not metrics or not set(metrics) <= set(METRICS):
        raise ValueError(f"metrics must be some of {', '.join(METRICS)}; got {brief(', '.join(metrics))}")
    for name in metrics:
        if name in PAIR_METRICS and pairs.why_unpaired:
            raise ValueError(f"{name} needs a true picture, and {pairs.why_unpaired}")
        if name in SET_METRICS and len(pairs) < 2:
            raise ValueError(f"{name} needs two pictures or more; choose other --metrics")
        if min(pairs.dataset.resolution) < LEAST_SIDE.get(name, 0):
            raise ValueError(f"{name} needs pictures of {LEAST_SIDE[name]} pixels a side or more")
    return [name for name in METRICS if name in metrics]


# From batches of generated and true pictures, uint8, to a row for each pair.
Measure = Callable[[Tensor, Tensor], Tensor]


def _measures(chosen: list[str], weights: dict[str, WeightFile], device: torch.device) -> dict[str, Measure]:
    from torchmetrics.functional.image import structural_similarity_index_measure as ssim

    measures: dict[str, Any] = {}
    if chosen[0] in SET_METRICS:
        inception = networks.inception(weights[chosen[0]]).to(device)
        measures["features"] = lambda *both: torch.stack([inception(pictures) for pictures in both], 1)
    if "ssim" in chosen:
        measures["ssim"] = lambda one, other: ssim(one / 255, other / 255, data_range=1.0, reduction="none")
    if "lpips" in chosen:
        lpips = networks.lpips(weights["lpips"]).to(device)
        measures["lpips"] = lambda one, other: lpips(one / 127.5 - 1, other / 127.5 - 1).flatten()
    return measures


class _ReadAttempts(Dataset[tuple[int, tuple[Tensor, Tensor] | str]]):
    """Each item's index with its pair of pictures, or with why they cannot be read."""

    def __init__(self, pairs: Pairs) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[int, tuple[Tensor, Tensor] | str]:
        try:
            return index, self.pairs[index]
        except DataError as error:
            return index, str(error)


@torch.no_grad()
def _stream(
    batches: DataLoader[Any], measures: dict[str, Measure], device: torch.device, on_pictures: Callable[[int], object]
) -> tuple[dict[str, Tensor], dict[str, str], dict[int, str]]:
    """Each measure's rows, a digest of each side's pixels, and the items left out. No picture outlives its batch."""
    rows: dict[str, list[Tensor]] = {name: [] for name in measures}
    missing: dict[int, str] = {}
    digests = {"generated": hashlib.sha256(), "true": hashlib.sha256()}
    # cuDNN's default would round every convolution's inputs to TF32, and a GPU's scores would not be a CPU's.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for attempts in batches:
            on_pictures(len(attempts))
            missing.update((index, cause) for index, cause in attempts if isinstance(cause, str))
            if not (readable := [pair for index, pair in attempts if index not in missing]):
                continue
            batch = [torch.stack(side) for side in zip(*readable, strict=True)]
            for digest, pictures in zip(digests.values(), batch, strict=True):
                digest.update(pictures.numpy().tobytes())
            generated, true = (pictures.to(device) for pictures in batch)
            for name, measure in measures.items():
                rows[name].append(measure(generated, true).cpu())
                if not rows[name][-1].isfinite().all():
                    raise ValueError(f"the weights give {name} values that are not finite")
    values = {name: torch.cat(parts) for name, parts in rows.items() if parts}
    return values, {side: digest.hexdigest() for side, digest in digests.items()}, missing


def _reduce(name: str, values: dict[str, Tensor], seed: int) -> tuple[float, dict[str, Any]]:
    if name in PAIR_METRICS:
        return values[name].double().mean().item(), {}
    generated, true = values["features"].unbind(1)
    if name == "fid":
        return distances.fid(true, generated), {}
    mean, deviation, subsets, subset_size = distances.kid(true, generated, seed)
    return mean, {"subsets": subsets, "subset_size": subset_size, "seed": seed, "deviation_over_subsets": deviation}


def _notes(pairs: Pairs, scores: Collection[str], missing: Collection[int]) -> list[str]:
    notes = []
    if missing:
        items = first_few([str(item) for item in missing])
        notes.append(f"{len(missing):,} of {len(pairs):,} items are missing, and the scores leave them out: {items}")
    if len(pairs) < len(pairs.dataset):
        notes.append(f"only the first {len(pairs):,} of the split's {len(pairs.dataset):,} items are scored")
    if len(pairs) - len(missing) <= networks.INCEPTION_FEATURES and any(name.startswith("fid") for name in scores):
        notes.append("FID is biased upwards on so few pictures: compare it only at the same count, or use KID")
    if pairs.why_unpaired:
        notes.append(f"no SSIM or LPIPS: {pairs.why_unpaired}")
    if any(name.endswith(CUSTOM) for name in scores):
        notes.append(f"scores named *{CUSTOM} are not from the published weight files, so compare them with no paper's")
    return notes
