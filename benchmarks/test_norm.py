"""film_group_norm with affine, FiLM and SiLU, at the `paper` model's levels and at other models' shapes."""

import pytest
import torch

from benchmarks.modes import by_mode
from mmvto_fast.bench.norm import NormCase
from mmvto_fast.bench.trials import BOTH, FORWARD
from mmvto_fast.environment import default_device
from mmvto_fast.model.config import PRESETS

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"


def levels(batch, height):
    return [(batch, width, height >> level, height >> level + 1) for level, width in enumerate(PRESETS["paper"].widths)]


LEVELS = [NormCase(shape) for shape in levels(1, 1024)]
CONTIGUOUS = [NormCase(case.shape, channels_last=False) for case in LEVELS[::2]]
FLOAT32 = [NormCase(case.shape, torch.float32) for case in LEVELS[::2]]
OTHER_MODELS = [(2, 320, 64, 64), (2, 640, 32, 32), (2, 1280, 16, 16), (3, 96, 97, 61), (1, 160, 333, 250)]
EVERY_LEVEL = [shape for height in (1024, 512) for batch in (1, 2, 4, 8) for shape in levels(batch, height)]
CASES = dict.fromkeys([*LEVELS, *CONTIGUOUS, *FLOAT32, *map(NormCase, OTHER_MODELS + EVERY_LEVEL)])
HEADLINE = (LEVELS[0], CONTIGUOUS[0])


def is_quick(case, passes, contender):
    if contender == "ours, reference":
        return False
    if ON_GPU:
        return case in LEVELS
    if passes == FORWARD or contender not in ("ours", "eager", "torch.compile"):
        return False
    return case in HEADLINE or (contender != "torch.compile" and (case in LEVELS or case.shape in OTHER_MODELS))


TRIALS = [(case, passes, name) for case in CASES for passes in (FORWARD, BOTH) for name in case.contenders(DEVICE)]


@pytest.mark.parametrize(("case", "passes", "contender"), by_mode(TRIALS, is_quick))
def test_film_group_norm(measure_case, case, passes, contender):
    measure_case(case, contender, passes)
