"""The UDiT's sizes."""

from __future__ import annotations

from dataclasses import dataclass

from mmvto_fast.formats import brief

# Limits, far above real use, so that a slip in a command or a file is refused before it takes the machine's memory.
MAX_SIDE = 8192  # pixels
MAX_LEVELS = 10
MAX_SIZES = {"widths": 8192, "blocks": 32, "dit_depth": 256, "dit_width": 16384, "heads": 256, "embedding_width": 16384}


@dataclass(frozen=True)
class UDiTConfig:
    """At level i, each UNet half has `blocks[i]` ResBlocks of `widths[i]` channels. Each level halves the size."""

    widths: tuple[int, ...]
    blocks: tuple[int, ...]
    dit_depth: int
    dit_width: int
    heads: int
    embedding_width: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        object.__setattr__(self, "blocks", tuple(self.blocks))
        for name, value in vars(self).items():
            sizes = value if name in ("widths", "blocks") else (value,)
            if not sizes or not all(type(size) is int and size > 0 for size in sizes):
                raise ValueError(f"{name} must hold positive integers, got {brief(value)}")
            if max(sizes) > MAX_SIZES[name]:
                raise ValueError(f"{name} must be at most {MAX_SIZES[name]}, got {brief(value)}")
            if len(sizes) > MAX_LEVELS:
                raise ValueError(f"{name} must have at most {MAX_LEVELS} levels, got {len(sizes)}")
        if len(self.widths) != len(self.blocks):
            raise ValueError(f"blocks must have one entry for each of the {len(self.widths)} widths, got {self.blocks}")
        if any(width % (4 if width < 128 else 32) for width in self.widths):
            raise ValueError(f"widths must be multiples of 4, and of 32 from 128 up, got {self.widths}")
        if self.dit_width % (8 * self.heads):
            raise ValueError(f"dit_width must be a multiple of 8 × heads = {8 * self.heads}, got {self.dit_width}")
        if self.embedding_width % 2:
            raise ValueError(f"embedding_width must be even, got {self.embedding_width}")

    @staticmethod
    def preset(name: str) -> UDiTConfig:
        if name not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}, got {brief(name)}")
        return PRESETS[name]

    @property
    def stride(self) -> int:
        """Pixels on each side of a token."""
        return 2 ** (len(self.widths) - 1)

    def check_resolution(self, height: int, width: int, name: str = "resolution") -> None:
        if height > MAX_SIDE or width > MAX_SIDE:
            raise ValueError(
                f"{name} must have a height and width of at most {MAX_SIDE}, got height {height} and width {width}"
            )
        if min(height, width) < 1 or height % self.stride or width % self.stride:
            raise ValueError(
                f"{name} must have a height and width that are positive multiples of {self.stride}, "
                f"got height {height} and width {width}"
            )


# Largest first.
PRESETS = {
    "paper": UDiTConfig((128, 128, 256, 512, 768), (2, 2, 3, 3, 3), 8, 2048, 16, 1024),
    "base": UDiTConfig((64, 64, 128, 256, 512), (2, 2, 2, 2, 2), 8, 1024, 8, 512),
    "small": UDiTConfig((16, 16, 32, 48, 64), (1, 1, 1, 1, 1), 2, 128, 2, 128),
    "tiny": UDiTConfig((16, 32, 64), (1, 1, 1), 2, 96, 3, 64),
}
