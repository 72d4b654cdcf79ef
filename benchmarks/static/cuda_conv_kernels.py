"""The Hopper convs. Shapes are run-time arguments, and only sm_90 has these kernels."""

from benchmarks.static.built_cuda import built_kernels
from benchmarks.static.report import Row


def rows(arch: int) -> list[Row]:
    # Their maps come through the TMA. The plain loads in their loops are a few coefficients.
    return [
        Row(arch, "cuda", "any shape", code, 0, "finalize" not in code.kernel, least_wide_load_share=0)
        for code in (built_kernels(arch, "mmvto::conv::cuda::") if arch == 90 else [])
    ]
