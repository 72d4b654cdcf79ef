"""Tile shapes of the attention kernels, for each architecture and head size.

All of them are starting points, not yet measured on a GPU: they are large tiles that the static report shows to fit a
GPU's registers and shared memory. `mmvto-fast doctor --tune` times `candidates` and writes overrides.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

Kernel = Literal["forward", "query_gradient", "key_gradient"]
# Padded head size, as a string, then kernel, then the fields of `Tiles`: the `tiles` setting of the auto table.
Overrides = Mapping[str, Mapping[str, Sequence[Any]]]

KERNELS: tuple[Kernel, ...] = ("forward", "query_gradient", "key_gradient")
_SMALLEST_TILE = 16  # of a `tl.dot`


class Tiles(NamedTuple):
    owned: int  # tokens whose results one program writes
    streamed: int  # tokens that it reads in one iteration of its loop
    warps: int
    stages: int  # iterations whose loads are in flight at once
    descriptors: bool = False  # stream through the TMA, which Hopper and later GPUs have


# Each entry is in the order of KERNELS. Head sizes up to 64 share one.
_SIXTEEN_BIT = {
    (80, 64): (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3)),
    (80, 128): (Tiles(128, 32, 8, 3), Tiles(64, 32, 4, 2), Tiles(128, 16, 8, 3)),
    (90, 64): (Tiles(128, 128, 8, 3, True), Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True)),
    (90, 128): (Tiles(128, 128, 8, 3, True), Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True)),
    (100, 64): (Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True)),
    (100, 128): (Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True), Tiles(128, 64, 8, 3, True)),
    # sm_120 has a TMA too, but with Triton 3.6 every kernel that uses it spills.
    (120, 64): (Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3), Tiles(128, 32, 8, 3)),
    (120, 128): (Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 3)),
}
# True fp32 runs without tensor cores, where a matmul keeps whole rows of both operands in registers.
_FP32 = Tiles(32, 16, 8, 2)


def padded(size: int) -> int:
    """The smallest tile side that holds `size`."""
    return max(_SMALLEST_TILE, 1 << (size - 1).bit_length())


def tiles_for(kernel: Kernel, arch: int, width: int, element_size: int, overrides: Overrides | None = None) -> Tiles:
    """`width` is the head size, padded to a power of two."""
    if overrides and (fields := overrides.get(str(width), {}).get(kernel)):
        return Tiles(*fields)
    if element_size == 4:
        return _FP32
    # sm_80's entries fit in 99 KB of shared memory, so they serve sm_86, sm_89 and any GPU that is not listed.
    entry = _SIXTEEN_BIT.get((arch // 10 * 10, max(width, 64)), _SIXTEEN_BIT[80, max(width, 64)])
    return entry[KERNELS.index(kernel)]


def candidates(kernel: Kernel, arch: int, width: int) -> list[Tiles]:
    """The 16-bit default, then its neighbours: each differs from it in one respect."""
    default = tiles_for(kernel, arch, width, element_size=2)
    other_size = (64, 4) if default.owned == 128 else (128, 8)
    neighbours = [
        default._replace(owned=other_size[0], warps=other_size[1]),
        default._replace(streamed=max(_SMALLEST_TILE, default.streamed // 2)),
        default._replace(streamed=min(128, default.streamed * 2)),
        default._replace(warps=4 if default.warps == 8 else 8),
        default._replace(stages=3 if default.stages == 2 else 2),
        default._replace(descriptors=arch >= 90 and not default.descriptors),
    ]
    return list(dict.fromkeys([default, *neighbours]))
