"""Reads registers, spills and the main loop's instructions out of a cubin."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

# CUDA 12.8 prints scheduling notes such as `&wr=0x1 ?trans1` after the operands.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;&?]*)")
_MATRIX = re.compile(r"[HI]GMMA|[HI]MMA|UTC\w*MMA")
_FP64 = re.compile(r"D(ADD|MUL|FMA|SETP)|.*\.F64")
_LOAD_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128, "256": 256}
WIDE_BITS = 128


@dataclass(frozen=True)
class MachineCode:
    """One kernel. "Main loops" are its innermost loops that load global memory, or all of it if there are none."""

    kernel: str
    registers: int
    static_shared_bytes: int
    spill_bytes: int
    load_bits: int  # the widest global load in the main loops
    wide_load_share: float  # of the bytes that a main loop loads, those in 128-bit loads; the worst loop's
    fp64_instructions: int  # in the main loops
    matrix_instruction: str
    serialised_products: bool  # ptxas gave up on overlapping Hopper's products, and waits after every one


def read_cubin(cubin: bytes) -> list[MachineCode]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return read_binary(file.name)


def read_binary(path: str, *options: str) -> list[MachineCode]:
    """The kernels of any file that `cuobjdump` reads."""
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", *options, path]
    return read_listing(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def read_listing(listing: str) -> list[MachineCode]:
    """Parse the output of `cuobjdump -res-usage -sass`."""
    resources = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", listing)
    bodies = dict(re.findall(r"Function : (\S+)\n(.*?)(?=Function : |\Z)", listing, re.DOTALL))
    kernels = []
    for name, registers, stack, shared in resources:
        code = [(int(at, 16), opcode, operands) for at, opcode, operands in _INSTRUCTION.findall(bodies[name])]
        loops = _main_loops(code)
        loads = [[bits for opcode in loop if (bits := _load_bits(opcode))] or [0] for loop in loops]
        waits = ["gsb0" in operands for _, opcode, operands in code if opcode.startswith(("HGMMA", "IGMMA"))]
        kernels.append(
            MachineCode(
                kernel=name,
                registers=int(registers),
                static_shared_bytes=int(shared),
                spill_bytes=int(stack),
                load_bits=max(map(max, loads)),
                wide_load_share=min(sum(b for b in loop if b >= WIDE_BITS) / (sum(loop) or 1) for loop in loads),
                fp64_instructions=sum(bool(_FP64.match(opcode)) for loop in loops for opcode in loop),
                matrix_instruction=next((m.group() for _, opcode, _ in code if (m := _MATRIX.match(opcode))), ""),
                serialised_products=len(waits) > 4 and all(waits),
            )
        )
    return kernels


def _load_bits(opcode: str) -> int:
    base, *modifiers = opcode.split(".")
    if base == "UTMALDG":  # the copy engine moves whole tiles
        return WIDE_BITS
    if base not in ("LDG", "LDGSTS"):
        return 0
    return next((_LOAD_BITS[modifier] for modifier in modifiers if modifier in _LOAD_BITS), 32)


def _main_loops(code: list[tuple[int, str, str]]) -> list[list[str]]:
    """A loop is the range that a backward branch spans. Beside loops that multiply, one that reads a table is minor."""
    loops = {}
    for address, opcode, operands in code:
        target = opcode.startswith("BRA") and re.search(r"0x([0-9a-f]+)\s*$", operands)
        if target and (start := int(target.group(1), 16)) <= address:
            body = [opcode for at, opcode, _ in code if start <= at <= address]
            if any(map(_load_bits, body)):
                loops[start, address] = body
    loops = {span: body for span, body in loops.items() if any(map(_MATRIX.match, body))} or loops
    innermost = [
        body
        for (start, end), body in loops.items()
        if not any(start <= inner[0] and inner[1] <= end and inner != (start, end) for inner in loops)
    ]
    return innermost or [[opcode for _, opcode, _ in code]]
