"""A ResBlock and a DiT block at the 1024×512 model's sizes, fused beside the reference, eager and compiled.

The preset is `paper` on a GPU and `small` on a CPU, in the precision that training would use there. The reference
ResBlock runs in its faster memory format.
"""

import functools
import itertools
from dataclasses import dataclass

import pytest
import torch

from benchmarks.modes import by_mode
from mmvto_fast.bench.check import judge, relative_error, require_accuracy
from mmvto_fast.bench.memory import measure_pass
from mmvto_fast.bench.timing import median_seconds
from mmvto_fast.bench.trials import BOTH, PEER_ERROR_LIMIT, compiled, random_tensors, timed_call
from mmvto_fast.environment import default_device
from mmvto_fast.model.config import PRESETS
from mmvto_fast.model.precision import autocast, resolve_precision
from mmvto_fast.model.synthetic import randomize
from mmvto_fast.nn.blocks import Context, DiTBlock, ResBlock
from mmvto_fast.training.comparison import MEMORY_FORMATS

DEVICE = default_device()
ON_GPU = DEVICE.type == "cuda"
CONFIG = PRESETS["paper" if ON_GPU else "small"]
PRECISION = resolve_precision("auto", DEVICE)
DTYPE = torch.bfloat16 if PRECISION == "bf16" else torch.float32
TOKENS = 1024 * 512 // CONFIG.stride**2
CONTENDERS = {
    "ours": {"backend": "auto", "recompute": "cheap"},
    "ours, none": {"backend": "auto", "recompute": "none"},
    "eager": {"backend": "reference", "recompute": "none"},
    "torch.compile": {"backend": "reference", "recompute": "none"},
}


@dataclass(frozen=True)
class ResCase:
    level: int
    op = "ResBlock"
    in_fp32 = (1,)  # the inputs that the model keeps in its weights' precision

    @property
    def shapes(self):
        size = 1024 >> self.level
        return [(1, CONFIG.widths[self.level], size, size // 2), (1, CONFIG.embedding_width)]

    def __str__(self):
        return f"{'×'.join(map(str, self.shapes[0]))} {PRECISION}"

    def block(self):
        return ResBlock(CONFIG.widths[self.level], CONFIG.embedding_width)

    def run(self, block, fused, x, embedding):
        return block(x, embedding)


@dataclass(frozen=True)
class DiTCase:
    garments: int
    op = "DiT block"
    in_fp32 = (1, 2)

    @property
    def shapes(self):
        embedding, features = CONFIG.embedding_width, CONFIG.widths[-1]
        conditions = [(1, embedding), (1, 6, embedding), (1, TOKENS, features), (self.garments, TOKENS, features)]
        return [(1, TOKENS, CONFIG.dit_width), *conditions]

    def __str__(self):
        return f"{'×'.join(map(str, self.shapes[0]))} {PRECISION}, {self.garments} of 3 garments"

    def block(self):
        return DiTBlock(CONFIG.dit_width, CONFIG.heads, CONFIG.embedding_width, CONFIG.widths[-1])

    def run(self, block, fused, x, embedding, tokens, person, garments):
        """The reference takes all three slots, with zeros in the absent ones."""
        if not fused:
            garments = torch.cat([garments, garments.new_zeros(3 - self.garments, *garments.shape[1:])])
        slots = torch.tensor([[slot if slot < self.garments else -1 for slot in range(3)]])
        return block(x, Context(embedding, tokens, person, garments, slots))


def prepare(case, contender, memory_format, in_fp64=False):
    """The contender's function, and what it has gradients for: the inputs, then the parameters."""
    torch.manual_seed(0)
    block = case.block().to(DEVICE)
    randomize(block)
    block.configure(**CONTENDERS[contender])
    inputs = random_tensors(case.shapes, DTYPE, DEVICE)
    inputs = [x.float() if index in case.in_fp32 else x for index, x in enumerate(inputs)]
    if in_fp64:
        block, inputs = block.double(), [x.double() for x in inputs]
    layout = MEMORY_FORMATS[memory_format]
    if not contender.startswith("ours"):
        block.to(memory_format=layout)
    inputs = [(x.contiguous(memory_format=layout) if x.dim() == 4 else x).requires_grad_() for x in inputs]
    module = compiled(block) if contender == "torch.compile" else block

    def function(*_):
        with autocast("fp32" if in_fp64 else PRECISION, DEVICE):
            return case.run(module, contender.startswith("ours"), *inputs)

    return function, inputs, list(block.parameters())


def call_and_results(case, contender, memory_format, in_fp64=False):
    """The results are the output, each input's gradient, and all the parameters' gradients as one vector."""
    function, inputs, parameters = prepare(case, contender, memory_format, in_fp64)
    call = timed_call(function, [*inputs, *parameters], BOTH)
    results = [result.detach() for result in call()]
    count = 1 + len(inputs)
    return function, call, [*results[:count], torch.cat([gradient.flatten() for gradient in results[count:]])]


@functools.lru_cache(maxsize=1)
def baseline(case):
    """The reference's faster memory format, its results in its more accurate one, and the truth."""
    truth = call_and_results(case, "eager", "contiguous", in_fp64=True)[2]
    formats = MEMORY_FORMATS if case.op == "ResBlock" else ["contiguous"]
    eager = {name: call_and_results(case, "eager", name) for name in formats}
    faster = min(eager, key=lambda name: median_seconds(eager[name][1], DEVICE, rounds=1))
    return faster, eager["contiguous"][2], truth


CASES = [*map(ResCase, range(len(CONFIG.widths))), *map(DiTCase, (3, 2, 1))]


def is_quick(case, contender):
    return case in (ResCase(0), DiTCase(2)) and (ON_GPU or contender != "ours, none")


@pytest.mark.parametrize(("case", "contender"), by_mode(itertools.product(CASES, CONTENDERS), is_quick))
def test_block(measure, case, contender):
    faster_format, plain, truth = baseline(case)
    is_ours = contender.startswith("ours")
    memory_format = "channels-last" if is_ours else faster_format
    function, call, results = call_and_results(case, contender, memory_format)
    for index, (got, eager, want) in enumerate(zip(results, plain, truth, strict=True)):
        if is_ours:
            require_accuracy([judge(f"result {index}", got, eager, want, DTYPE, ordinary=False)])
        else:
            assert relative_error(got, want) <= PEER_ERROR_LIMIT

    def loss():
        return function().sum()

    loss().backward()  # so that the gradients' own memory is not counted
    saved, peak = measure_pass(loss, DEVICE)
    facts = {"peak_bytes": peak, "saved_bytes": saved} | (
        {"memory_format": memory_format} if case.op == "ResBlock" else {}
    )
    measure(call, op=case.op, case=str(case), passes=BOTH, contender=contender, warm=True, **facts)
