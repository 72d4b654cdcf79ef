"""The CUDA attention kernels. Lengths and tables are run-time arguments, so these are all that there are."""

import re

from benchmarks.static.built_cuda import built_kernels
from benchmarks.static.machine_code import MachineCode
from benchmarks.static.offline_triton import SHARED_MEMORY_LIMITS
from benchmarks.static.report import Row
from mmvto_fast import _C


def rows(arch: int) -> list[Row]:
    return [_row(arch, code) for code in built_kernels(arch, "mmvto::attention::cuda::")]


def _row(arch: int, code: MachineCode) -> Row:
    tiling = re.search(r"\w+Tiling<.*?>", code.kernel)  # the kernels that only move memory have none
    return Row(
        arch,
        "cuda",
        "any lengths",
        code,
        _C.ATTENTION_SHARED_BYTES[tiling.group()] if tiling else 0,
        needs_matrix_instructions=tiling is not None,
        needs_warpgroups_on_hopper=False,
        most_shared_bytes=min(SHARED_MEMORY_LIMITS.values()),
    )
