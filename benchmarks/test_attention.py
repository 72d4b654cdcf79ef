"""The attention ops in bf16 on each of our backends, beside eager attention, each SDPA kernel and the peers that skip.

A GPU runs the model's 16 heads, and a CPU one head for each thread.
"""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.suite import DEVICE, DTYPE, ON_GPU, PRECISION, suite
from mmvto_fast import garment_cross_attention
from mmvto_fast.bench.case import COMPILED
from mmvto_fast.bench.cases.attention import HOLD_EVERY_SCORE, AttentionCase, ConcatCase, GarmentCase
from mmvto_fast.bench.check import BACKWARD, BOTH, PASSES

HEADS = 16 if ON_GPU else torch.get_num_threads()
MIXED = ("110", "001", "111", "101")
LARGE, SMALL = 64 * 32, 32 * 16  # tokens at 1024×512 and at 512×256


def cases(batch, tokens, head_size):
    """Three, two and one garments, then KV-concat attention, then a batch of different outfits."""
    shape = (batch, tokens, HEADS, head_size)
    alike = [GarmentCase(shape, outfits=(outfit,)) for outfit in ("111", "110", "100")]
    return [*alike, ConcatCase(shape), *([GarmentCase(shape, outfits=MIXED[:batch])] if batch > 1 else [])]


MAIN = cases(1, LARGE, 128)
TWO_GARMENTS = MAIN[1]
MIXED_BATCH = cases(4, LARGE if ON_GPU else SMALL, 128)[-1]
HEAD_SIZE_64 = cases(1, LARGE if ON_GPU else SMALL, 64)
EVERY_CASE = [case for sizes in itertools.product((1, 2, 4, 8), (LARGE, SMALL), (128, 64)) for case in cases(*sizes)]
CASES = [*MAIN, MIXED_BATCH, *HEAD_SIZE_64, *EVERY_CASE]  # most valuable first, for a time limit


def is_quick_on_a_gpu(case, contender, passes):
    if contender in COMPILED:
        return contender == "flex" and passes == BOTH and case in (TWO_GARMENTS, MIXED_BATCH)
    if contender in HOLD_EVERY_SCORE:
        return passes == BOTH and case in MAIN
    return case in MAIN or (case == MIXED_BATCH if passes == BOTH else case in HEAD_SIZE_64)


def is_quick_on_a_cpu(case, contender, passes):
    """Everyone runs at the small size. Without bf16 instructions, SDPA in bf16 takes seconds at the large one."""
    if case in HEAD_SIZE_64:
        return contender not in COMPILED and passes != BACKWARD
    finalists = ["ours", "sdpa flash in fp32", *["sdpa flash", "eager"] * (PRECISION == "bf16")]
    return passes == BOTH and case in (*MAIN, MIXED_BATCH) and contender in finalists


test_attention = suite(CASES, PASSES, is_quick_on_a_gpu if ON_GPU else is_quick_on_a_cpu)


@dataclass(frozen=True)
class MaskedCase(AttentionCase):
    """One garment, of whose keys a run of 40% is masked. "eager" is SDPA with that mask."""

    op, form = "masked attention", "garments"

    def shapes(self):
        return dict.fromkeys("qkv", self.shape)

    def contenders(self, device):
        return ["ours", "eager"]

    def attended_keys(self):
        return self.shape[0] * int(self.mask().sum())

    def mask(self, device="cpu"):
        return (torch.arange(self.span, device=device)[None] / self.span - 0.5).abs() > 0.2

    def formula(self, *inputs):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), self.mask(DEVICE)).transpose(1, 2)

    def fused(self, backend, q, k, v):
        return garment_cross_attention(q, [k], [v], key_mask=[self.mask().expand(len(q), -1)], backend=backend)


test_masked = suite(
    [MaskedCase((1, n, HEADS, size), DTYPE) for n, size in ((LARGE, 128), (3072, 64))], [BOTH], lambda *_: True
)
