"""Inputs and assertions that the attention tests share."""

import contextlib
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmvto_fast.ops.attention import (
    attention_backend,
    garment_cross_attention,
    joined_attention,
    kv_concat_attention,
    packed_garment_attention,
)
from mmvto_fast.ops.attention.reference import reference_attention
from mmvto_fast.ops.dispatch import overriding
from tests.cuda.emulated_attention import EmulatedAttention
from tests.support.accuracy import assert_right
from tests.support.devices import DEVICE, HAS_GPU, backends

# On a GPU, plain `sdpa` runs only the auto table's first choice, so each of PyTorch's kernels is also forced in turn.
_FORCED_KERNELS = {
    "sdpa:cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION],
    "sdpa:flash": [SDPBackend.FLASH_ATTENTION],
    "sdpa:efficient": [SDPBackend.EFFICIENT_ATTENTION],
}
# With no GPU, `running_on` sends `cuda` to the emulator, which is built once for all the tests of its group.
CUDA = backends("cuda")[0] if HAS_GPU else pytest.param("cuda", marks=pytest.mark.xdist_group("cuda_emulator"))
CPU = pytest.param("cpu", marks=pytest.mark.skipif(HAS_GPU, reason="these inputs are made on the GPU"))
FUSED = [
    *backends("triton", "sdpa", "flash_attn"),
    CPU,
    CUDA,
    *(pytest.param(name, marks=pytest.mark.gpu) for name in _FORCED_KERNELS),
]
ALL = ["reference", *FUSED]
ABSENT = ["masked", "zeros"]
EVERY_OUTFIT = [[1, 1, 1], [1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_()


def qkv(queries, keys, heads=2, head_size=16, dtype=torch.float32):
    """`queries` and `keys` are the axes before the heads."""
    shapes = {"q": queries, "k": keys, "v": keys}
    return {name: randn(*shape, heads, head_size, dtype=dtype) for name, shape in shapes.items()}


def head_size_for(backend, wanted=16):
    """`cuda` has two head sizes; the others get the smaller one that a test asks for."""
    return wanted if backend != "cuda" else 64 if wanted <= 64 else 128


def with_cond(inputs, tokens):
    batch, _, heads, head_size = inputs["q"].shape
    return inputs | {n: randn(batch, tokens, heads, head_size, dtype=inputs["q"].dtype) for n in ("k_cond", "v_cond")}


def op_for(inputs, selection=None, absent="masked"):
    """The public function that takes these inputs, with its selection bound."""
    if "k_cond" in inputs:
        return kv_concat_attention
    if inputs["k"].dim() == 5:
        return functools.partial(garment_cross_attention, present=selection, absent=absent)
    if selection is not None:
        return functools.partial(packed_garment_attention, slots=selection, absent=absent)
    return joined_attention


def formula_for(selection=None, absent="masked", softmax_scale=None):
    def formula(q, k, v, k_cond=None, v_cond=None):
        if k_cond is not None:
            k, v = torch.cat([k, k_cond], 1), torch.cat([v, v_cond], 1)
        return reference_attention(q, k, v, selection, absent == "zeros", softmax_scale)

    return formula


@contextlib.contextmanager
def running_on(backend, q):
    """Yields the `backend` argument. Skips if a GPU's library is missing or does not take q, and `cuda` in fp32."""
    name, _, kernel = backend.partition(":")
    with contextlib.ExitStack() as stack:
        if kernel:
            stack.enter_context(sdpa_kernel(_FORCED_KERNELS[backend]))
            # The efficient kernel stands behind cuDNN for the lengths that cuDNN is not given.
            stack.enter_context(overriding({"sdpa_kernels": [kernel, "efficient"]}))
        if name == "cuda" and not HAS_GPU and not EmulatedAttention.is_in_place():
            EmulatedAttention(stack.enter_context(pytest.MonkeyPatch.context()))
        if kernel or name == "flash_attn" or (name == "cuda" and q.dtype == torch.float32):
            try:
                attention_backend(q, name)
            except ValueError as refusal:
                pytest.skip(str(refusal))
        yield name


@contextlib.contextmanager
def deterministic(wanted=True):
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def plant_nan_in_unread_garments(inputs, selection):
    read = (
        selection
        if selection.dtype == torch.bool
        else torch.isin(torch.arange(len(inputs["k"])), selection.cpu().flatten())
    )
    for name in "kv":
        inputs[name].detach()[~read.to(inputs[name].device)] = torch.nan
    return inputs


def assert_attention_right(backend, inputs, selection=None, absent="masked", softmax_scale=None, **options):
    if selection is not None:
        plant_nan_in_unread_garments(inputs, selection)
    with running_on(backend, inputs["q"]) as name:
        candidate = functools.partial(op_for(inputs, selection, absent), softmax_scale=softmax_scale, backend=name)
        assert_right(candidate, formula_for(selection, absent, softmax_scale), inputs, **options)


def both_passes(op, inputs):
    """The result and the gradients, with q standing in as the incoming gradient."""
    out = op(**inputs)
    return out.detach(), *torch.autograd.grad(out, list(inputs.values()), inputs["q"].detach().to(out.dtype))


def present_of(outfits):
    return torch.tensor(outfits, dtype=torch.bool)


def small_case(form, dtype=torch.float32, head_size=16):
    """Inputs and a selection for each of the four public functions."""
    if form == "garments":
        return qkv((3, 20), (3, 3, 12), 2, head_size, dtype), present_of([[1, 0, 1], [0, 0, 0], [1, 1, 0]])
    if form == "packed":
        return qkv((3, 20), (4, 12), 2, head_size, dtype), torch.tensor([[0, 1, -1], [-1, -1, -1], [3, -1, 1]])
    inputs = qkv((3, 20), (3, 12), 2, head_size, dtype)
    return with_cond(inputs, 6) if form == "concat" else inputs, None


FORMS = ["garments", "packed", "concat", "joined"]
