"""A ResBlock and a DiT block at the 1024×512 sizes of `paper` on a GPU, and of `small` on a CPU."""

from dataclasses import dataclass

import torch

from benchmarks.model_case import ModelCase, compiled_for, precision_for, training_pass
from benchmarks.suite import DEVICE, DTYPE, ON_GPU, PRECISION, level_shapes, suite
from mmvto_fast.bench.case import ORACLE
from mmvto_fast.bench.check import BOTH
from mmvto_fast.bench.rows import is_ours
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.precision import autocast
from mmvto_fast.nn.blocks import Context, DiTBlock, ResBlock

PRESET = "paper" if ON_GPU else "small"
CONFIG = PRESETS[PRESET]
TOKENS, EMBEDDING, FEATURES = 1024 * 512 // CONFIG.stride**2, CONFIG.embedding_width, CONFIG.widths[-1]


class BlockCase(ModelCase):
    names = ("ours", "ours, none", "eager", "torch.compile")

    def run(self, block, contender, passes, memory_format):
        """The model keeps the embedding and the conditioning tokens in its weights' precision."""
        torch.manual_seed(0)
        inputs, weight = {}, next(block.parameters())
        for name, shape in self.shapes().items():
            x = torch.randn(shape, device=DEVICE).to(DTYPE)
            x = x.to(weight.dtype) if contender == ORACLE or name in ("embedding", "tokens") else x
            inputs[name] = (x.contiguous(memory_format=memory_format) if x.dim() == 4 else x).requires_grad_()
        arguments = self.arguments(is_ours(contender), **inputs)
        in_precision = autocast(precision_for(contender), DEVICE)
        return training_pass(compiled_for(contender, block), in_precision(lambda: block(*arguments)), inputs)


@dataclass(frozen=True)
class ResCase(BlockCase):
    op, our_formats = "ResBlock", ("channels-last",)

    shape: tuple[int, ...]

    def __str__(self):
        return f"{'×'.join(map(str, self.shape))} {PRECISION}"

    def architecture(self):
        return ResBlock, self.shape[1], EMBEDDING

    def shapes(self):
        return {"x": self.shape, "embedding": (1, EMBEDDING)}

    def arguments(self, fused, x, embedding):
        return x, embedding


@dataclass(frozen=True)
class DiTCase(BlockCase):
    op = "DiT block"

    garments: int

    def __str__(self):
        return f"1×{TOKENS}×{CONFIG.dit_width} {PRECISION}, {self.garments} of 3 garments"

    def architecture(self):
        return DiTBlock, CONFIG.dit_width, CONFIG.heads, EMBEDDING, FEATURES

    def shapes(self):
        features = {"person": (1, TOKENS, FEATURES), "garments": (self.garments, TOKENS, FEATURES)}
        return {
            "x": (1, TOKENS, CONFIG.dit_width),
            "embedding": (1, EMBEDDING),
            "tokens": (1, 6, EMBEDDING),
            **features,
        }

    def arguments(self, fused, x, **conditions):
        context = Context(**conditions, slots=torch.tensor([[s if s < self.garments else -1 for s in range(3)]]))
        padded = torch.nn.functional.pad(context.garments, (0, 0, 0, 0, 0, 3 - self.garments))  # its backward is a view
        return x, context if fused else context._replace(garments=padded)


CASES = [*map(ResCase, level_shapes(PRESET, 1024)), *map(DiTCase, (3, 2, 1))]
test_block = suite(
    CASES, [BOTH], lambda case, name, passes: case in (CASES[0], DiTCase(2)) and (ON_GPU or name != "ours, none")
)
