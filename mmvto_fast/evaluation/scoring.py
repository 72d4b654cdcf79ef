"""One pass over the pictures for all metrics, and the record of how they were scored."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mmvto_fast.data.errors import DataError, first_few
from mmvto_fast.data.workers import forked_loader
from mmvto_fast.environment import default_device, environment
from mmvto_fast.evaluation import distances, networks
from mmvto_fast.evaluation.pairs import Pairs
from mmvto_fast.evaluation.weights import ALEXNET, INCEPTION, SQUEEZENET, Published, WeightFile, find_weights
from mmvto_fast.formats import Format, brief, read_json
from mmvto_fast.publishing import Output, claimed_file

SCORES_FORMAT = Format(2)  # version 1 scored the padding too, and had no protocol in its names
SCORES_FILE = "scores.json"
SET_METRICS = ("fid_clean", "kid_clean", "fid_bilinear", "kid_bilinear")
PAIR_METRICS = ("ssim", "lpips_alex", "lpips_squeeze")
METRICS = (*SET_METRICS, *PAIR_METRICS)
DEFAULT_METRICS = ("fid_clean", "kid_clean", "ssim", "lpips_alex")
SHORT_NAMES = {"fid": "fid_bilinear", "kid": "kid_bilinear", "lpips": "lpips_alex"}
LEAST_SIDE = {"ssim": 11, "lpips_alex": 31, "lpips_squeeze": 17}  # SSIM's window, and what the poolings need
LIBRARIES = ("torchmetrics", "torch_fidelity", "torchvision")
CUSTOM = "_custom_weights"  # ends the name of a score that published figures cannot be compared with
_RESIZINGS = {
    "clean": (networks.clean_resized, "to 299x299 as clean-fid does: Pillow's bicubic in fp32, clipped"),
    "bilinear": (networks.bilinear_resized, "to 299x299 as torchmetrics does: bilinear with antialiasing"),
}
_KID = {"kernel": "(x.y / 2048 + 1)^3", "scale": distances.KID_SCALE}
_DEFINITIONS: dict[str, dict[str, Any]] = {
    **{
        f"{metric}_{name}": {"features": "Inception's last pooling, 2048", "resizing": resizing, **more}
        for metric, more in (("fid", {}), ("kid", _KID))
        for name, (_, resizing) in _RESIZINGS.items()
    },
    "ssim": {"window": "Gaussian, 11x11, sigma 1.5, borders reflected", "channels": "RGB", "data_range": 1},
    "lpips_alex": {"backbone": "AlexNet", "linear_layers": "LPIPS 0.1, from torchmetrics"},
    "lpips_squeeze": {"backbone": "SqueezeNet 1.1", "linear_layers": "LPIPS 0.1, from torchmetrics"},
}


def score(
    pairs: Pairs,
    metrics: Collection[str] | None = None,
    *,
    inception_weights: Path | None = None,
    lpips_weights: Path | None = None,
    squeezenet_weights: Path | None = None,
    custom_weights: bool = False,
    seed: int = 0,
    batch_size: int = 8,
    workers: int = 0,
    on_pictures: Callable[[int], object] = lambda _: None,
) -> dict[str, Any]:
    """The `scores`, `notes` on them and their `protocol`. `metrics` is by default those of `DEFAULT_METRICS`
    that the split allows.

    An item whose pictures are missing or cannot be read is left out, and listed under `missing` with the cause.
    """
    if not all(map(find_spec, LIBRARIES)):
        raise ValueError(f"evaluation needs {', '.join(LIBRARIES)}: pip install 'mmvto_fast[torchmetrics]'")
    chosen = _choose(pairs, metrics)
    weights: dict[str, WeightFile] = {}
    if shared := [name for name in chosen if name in SET_METRICS]:
        weights |= dict.fromkeys(shared, find_weights(INCEPTION, inception_weights, custom_weights))
    for name, published, path in (
        ("lpips_alex", ALEXNET, lpips_weights),
        ("lpips_squeeze", SQUEEZENET, squeezenet_weights),
    ):
        if name in chosen:
            weights[name] = find_weights(published, path, custom_weights)

    device = default_device()
    measures = _measures(chosen, weights, device)
    batches = forked_loader(
        _ReadAttempts(pairs, max(LEAST_SIDE.get(name, 1) for name in chosen)),
        workers,
        batch_size=batch_size,
        collate_fn=list,
    )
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
        metrics = [name for name in DEFAULT_METRICS if name in SET_METRICS or not pairs.why_unpaired]
    metrics = [SHORT_NAMES.get(name, name) for name in metrics]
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


# From generated and true pictures, uint8 and of any sizes, to a row for each pair.
Measure = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]


def _measures(chosen: list[str], weights: dict[str, WeightFile], device: torch.device) -> dict[str, Measure]:
    """Inception's features go by the name of their resizing."""
    from torchmetrics.functional.image import structural_similarity_index_measure as ssim

    def features(resize: Callable[[Tensor], Tensor]) -> Measure:
        return lambda *both: torch.stack([inception(torch.stack([*map(resize, side)])) for side in both], 1)

    def by_pair(measure: Callable[[Tensor, Tensor], Tensor]) -> Measure:
        return lambda *both: torch.cat([measure(a[None], b[None]).flatten() for a, b in zip(*both, strict=True)])

    def lpips(name: str, published: Published, backbone: Any) -> Measure:
        network = networks.lpips(weights[name], published, backbone).to(device)
        return by_pair(lambda one, other: network(one / 127.5 - 1, other / 127.5 - 1))

    measures: dict[str, Measure] = {}
    if chosen[0] in SET_METRICS:
        inception = networks.inception(weights[chosen[0]], device)
        resizings = {name.partition("_")[2] for name in chosen if name in SET_METRICS}
        measures |= {name: features(_RESIZINGS[name][0]) for name in resizings}
    if "ssim" in chosen:
        measures["ssim"] = by_pair(lambda one, other: cast(Tensor, ssim(one / 255, other / 255, data_range=1.0)))
    for backbone, published in (("alex", ALEXNET), ("squeeze", SQUEEZENET)):
        if (name := f"lpips_{backbone}") in chosen:
            measures[name] = lpips(name, published, backbone)
    return measures


class _ReadAttempts(Dataset[tuple[int, tuple[Tensor, Tensor] | str]]):
    """Each item's index with its pair of pictures, or with why they cannot be read."""

    def __init__(self, pairs: Pairs, least_side: int) -> None:
        self.pairs, self.least_side = pairs, least_side

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[int, tuple[Tensor, Tensor] | str]:
        try:
            pair = self.pairs[index]
        except DataError as error:
            return index, str(error)
        is_large = min(pair[0].shape[1:]) >= self.least_side
        return index, pair if is_large else f"without its padding it is under {self.least_side} pixels a side"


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
            batch = list(zip(*readable, strict=True))
            for digest, pictures in zip(digests.values(), batch, strict=True):
                digest.update(b"".join(picture.numpy().tobytes() for picture in pictures))
            generated, true = ([picture.to(device) for picture in pictures] for pictures in batch)
            for name, measure in measures.items():
                rows[name].append(measure(generated, true).cpu())
                if not rows[name][-1].isfinite().all():
                    raise ValueError(f"the weights give {name} values that are not finite")
    values = {name: torch.cat(parts) for name, parts in rows.items() if parts}
    return values, {side: digest.hexdigest() for side, digest in digests.items()}, missing


def _reduce(name: str, values: dict[str, Tensor], seed: int) -> tuple[float, dict[str, Any]]:
    if name in PAIR_METRICS:
        return values[name].double().mean().item(), {}
    generated, true = values[name.partition("_")[2]].unbind(1)
    if name.startswith("fid"):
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
