"""The sample sheets that a run writes as it goes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from mmvto_fast.data import ExampleDataset
from mmvto_fast.data.sheet import result_sheet, to_picture
from mmvto_fast.model.conditions import Conditions
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.udit import UDiT
from mmvto_fast.publishing import write_file
from mmvto_fast.training.loader import Request, load
from mmvto_fast.training.recipe import Recipe, default_micro_batch
from mmvto_fast.tryon import Sampling, TryOnPipeline

SHEET_SAMPLING = Sampling("dpm++")


def write_sheet(
    path: Path,
    config: UDiTConfig,
    weights: Mapping[str, Tensor],
    dataset: ExampleDataset,
    recipe: Recipe,
    device: torch.device,
) -> None:
    """The same samples and noise every time, so that two sheets differ by what was learnt between them."""
    with torch.device("meta"):
        model = UDiT(config, recipe.backend)
    model.load_state_dict(weights, assign=True)
    # One batch is not worth a graph, whose memory pool would come on top of the training's.
    pipeline = TryOnPipeline(model, dataset.resolution, precision=recipe.precision, device=device, cuda_graphs=False)
    rows = min(recipe.sheet_samples, len(dataset))
    requests = [Request(row * len(dataset) // rows, row) for row in range(rows)]
    batch, faults = next(load(dataset, [requests], 0, torch.device("cpu")))
    if batch is None:
        raise ValueError(faults[0])
    images, conditions = batch.to("cpu")
    size = default_micro_batch(dataset.resolution)
    results: list[Image.Image] = []
    for start in range(0, rows, size):
        part = Conditions(*(field[start : start + size] for field in conditions))
        results += map(to_picture, pipeline(part, seed=range(rows)[start : start + size], sampling=SHEET_SAMPLING))
    write_file(path, result_sheet(images, conditions, results).save)
