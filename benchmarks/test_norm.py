"""film_group_norm with affine, FiLM and SiLU, at the `paper` model's levels and at other models' shapes."""

import torch

from benchmarks.suite import ON_GPU, level_shapes, suite
from mmvto_fast.bench.cases import NormCase
from mmvto_fast.bench.check import BOTH, FORWARD

LEVELS = [NormCase(shape) for shape in level_shapes("paper", 1024)]
CONTIGUOUS = [NormCase(case.shape, channels_last=False) for case in LEVELS[::2]]
FLOAT32 = [NormCase(case.shape, torch.float32) for case in LEVELS[::2]]
OTHER_MODELS = [(2, 320, 64, 64), (2, 640, 32, 32), (2, 1280, 16, 16), (3, 96, 97, 61), (1, 160, 333, 250)]
EVERY_LEVEL = [shape for height in (1024, 512) for n in (1, 2, 4, 8) for shape in level_shapes("paper", height, n)]
CASES = [*LEVELS, *CONTIGUOUS, *FLOAT32, *map(NormCase, OTHER_MODELS + EVERY_LEVEL)]
HEADLINE = (LEVELS[0], CONTIGUOUS[0])


def is_quick(case, contender, passes):
    if contender == "ours, reference":
        return False
    if ON_GPU:
        return case in LEVELS
    if passes == FORWARD or contender not in ("ours", "eager", "torch.compile"):
        return False
    return case in HEADLINE or (contender != "torch.compile" and (case in LEVELS or case.shape in OTHER_MODELS))


test_film_group_norm = suite(CASES, (FORWARD, BOTH), is_quick)
