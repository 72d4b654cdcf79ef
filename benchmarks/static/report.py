"""The rows of the static report, and what makes one a failure."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.static.machine_code import MachineCode, read_cubin
from benchmarks.static.offline_triton import SHARED_MEMORY_LIMITS, compile_launches

ARCHITECTURES = tuple(SHARED_MEMORY_LIMITS)
# The rest may be per-row scalars, such as attention's log-sum-exp.
_LEAST_WIDE_LOAD_SHARE = 0.8


@dataclass(frozen=True)
class Row:
    arch: int
    backend: str
    case: str
    code: MachineCode
    dynamic_shared_bytes: int
    needs_matrix_instructions: bool = False
    least_wide_load_share: float = _LEAST_WIDE_LOAD_SHARE
    needs_warpgroups_on_hopper: bool = True  # it reaches its peak only through them
    most_shared_bytes: int | None = None  # the card's own limit by default

    @property
    def shared_bytes(self) -> int:
        return self.code.static_shared_bytes + self.dynamic_shared_bytes

    def faults(self) -> list[str]:
        code = self.code
        # Kernels named `finalize` fold a few kilobytes of partial sums; their loads are not the traffic.
        streams = "finalize" not in code.kernel
        warpgroups = self.arch == 90 and self.needs_warpgroups_on_hopper
        has_matrix = code.matrix_instruction.endswith("GMMA") if warpgroups else bool(code.matrix_instruction)
        checks = {
            "spills": code.spill_bytes > 0,
            "narrow loads": streams and code.wide_load_share < self.least_wide_load_share,
            "fp64 arithmetic": code.fp64_instructions > 0,
            "too much shared memory": self.shared_bytes > (self.most_shared_bytes or SHARED_MEMORY_LIMITS[self.arch]),
            "serialised products": code.serialised_products,
            "no tensor cores": self.needs_matrix_instructions and not has_matrix,
        }
        return [fault for fault, found in checks.items() if found]


def triton_rows(arch: int, case: str, launch: Callable[[], object]) -> list[Row]:
    """One row for each kernel that `launch()` starts. A kernel with a `tl.dot` must use the tensor cores."""
    return [
        Row(arch, "triton", case, code, kernel.metadata.shared, "tt.dot" in kernel.asm["ttir"])
        for kernel in compile_launches(launch, arch)
        for code in read_cubin(kernel.asm["cubin"])
    ]
