"""Makes a suite of cases into a test for each contender, so that `-k` selects among both."""

import re
from collections.abc import Callable, Iterable

import pytest
import torch

from mmvto_fast.bench.case import Case
from mmvto_fast.bench.rows import work_done
from mmvto_fast.environment import default_device
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.precision import resolve_precision

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
PRECISION = resolve_precision("auto", DEVICE)
DTYPE = torch.bfloat16 if PRECISION == "bf16" else torch.float32


def level_shapes(preset: str, height: int, batch: int = 1) -> list[tuple[int, ...]]:
    """The map at each level, for pictures half as wide as they are high."""
    return [(batch, width, height >> level, height >> level + 1) for level, width in enumerate(PRESETS[preset].widths)]


def work_of(case: Case, contender: str, passes: str) -> tuple[str, ...]:
    return work_done({"op": case.op, "case": str(case), "passes": passes, "contender": contender})


def suite(cases: Iterable[Case], passes: Iterable[str], is_quick: Callable[[Case, str, str], bool]) -> Callable:
    """`is_quick(case, contender, passes)` names those that run without --full. Ids are as `-k` can spell them."""
    together: dict[tuple[str, ...], list] = {}  # those that share their peers' work are timed in the same rounds
    for case, timed in ((case, timed) for case in dict.fromkeys(cases) for timed in passes):
        for contender in case.contenders(DEVICE):
            name = re.sub(r"[, ]+", "-", f"{case.op} {case} {timed} {contender}").replace("×", "x")
            marks = [] if is_quick(case, contender, timed) else [pytest.mark.full]
            entry = pytest.param(case, contender, timed, id=name, marks=marks)
            together.setdefault(work_of(case, "eager", timed), []).append(entry)

    @pytest.mark.parametrize(("case", "contender", "passes"), [each for group in together.values() for each in group])
    def test(enter, case, contender, passes):
        enter(case, contender, passes)

    return test
