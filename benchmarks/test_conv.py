"""Each pass of a 3×3 conv beside the library, as a share of the device's peak; and norm_conv with its backward pass."""

import functools

import torch

from benchmarks.suite import DEVICE, DTYPE, ON_GPU, level_shapes, suite
from mmvto_fast.bench.cases import ConvCase, NormConvCase
from mmvto_fast.bench.cases.conv import GRADIENT_PASSES
from mmvto_fast.bench.check import BOTH, FORWARD
from mmvto_fast.bench.timing import median_seconds
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES


@functools.cache
def peak_flops(dtype):
    """A CPU's multiply-add loop that never leaves the registers, or a GPU's large matmul."""
    if not ON_GPU:
        return max(C.matmul_peak_flops(DTYPE_CODES[dtype], torch.get_num_threads()) for _ in range(5))
    square = (30 * torch.randn(8192, 8192, device=DEVICE)).to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    return 2 * len(square) ** 3 / median_seconds(lambda: multiply(square, square.T), DEVICE)


class AgainstPeak:
    def work(self, passes):
        dtype = torch.int8 if getattr(self, "quantize", "none") == "all" else DTYPE
        return super().work(passes) | {"peak_tflop_per_s": peak_flops(dtype) / 1e12}


class PassCase(AgainstPeak, ConvCase): ...


class FusedCase(AgainstPeak, NormConvCase):
    def contenders(self, device):
        return [*super().contenders(device), "ours, all"]


# On a CPU, one level for each width, at about 10 GFLOP.
ON_A_CPU = [level_shapes("small", 1024)[0], level_shapes("base", 512)[0], *level_shapes("paper", 512)[1:4]]
QUICK = level_shapes("paper", 1024) if ON_GPU else [*ON_A_CPU, level_shapes("paper", 1024)[4]]
EVERY_LEVEL = [shape for height in (512, 1024) for name in ("base", "paper") for shape in level_shapes(name, height)]
FUSED_QUICK = level_shapes("paper", 1024 if ON_GPU else 512)


def is_quick(case, contender, passes):
    if contender in ("ours, reference", "ours, library"):
        return False
    if case.op == "conv":
        return case.shape in QUICK and contender != "torch.compile"
    return case.shape in FUSED_QUICK and (ON_GPU or contender != "torch.compile")


CASES = [PassCase(shape, DTYPE, epilogue=False) for shape in QUICK + EVERY_LEVEL]
test_passes = suite(CASES, [FORWARD, *GRADIENT_PASSES], is_quick)
test_fused = suite([FusedCase(shape, DTYPE) for shape in FUSED_QUICK + level_shapes("paper", 1024)], [BOTH], is_quick)
