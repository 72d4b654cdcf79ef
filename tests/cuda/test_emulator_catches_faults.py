"""Faults planted in a copy of the sources, to show that a pass on the emulator means something."""

import contextlib
import shutil

import pytest
import torch

from mmvto_fast import film_group_norm
from tests.cuda.emulated_attention import EmulatedAttention
from tests.cuda.emulated_conv import EmulatedConv
from tests.cuda.emulated_norm import BACKEND, EmulatedNorm
from tests.cuda.emulator.build import CSRC, compiled, link
from tests.cuda.emulator.client import Client, SanitizerError
from tests.ops.attention_cases import assert_attention_right, qkv
from tests.ops.conv_cases import assert_norm_conv_right, norm_conv_inputs
from tests.support.devices import HAS_GPU, first_always

pytestmark = pytest.mark.xdist_group("cuda_emulator")


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Puts in place a build with `right` replaced by `wrong` in one file, as one of the op's sources sees it."""
    with contextlib.ExitStack() as clients:

        def plant(op, sanitizer, source, file, right, wrong):
            emulated = {"norm": EmulatedNorm, "conv": EmulatedConv, "attention": EmulatedAttention}[op]
            csrc = shutil.copytree(CSRC, tmp_path / "csrc")
            text = (csrc / op / file).read_text()
            assert text.count(right) == 1
            (csrc / op / file).write_text(text.replace(right, wrong))
            sound = [compiled(other, sanitizer) for other in emulated.SOURCES if other != CSRC / op / source]
            # First, so that the linker keeps its copies of inline functions.
            program = link([compiled(csrc / op / source, sanitizer, csrc), *sound], sanitizer)
            return emulated(monkeypatch, {clients.enter_context(contextlib.closing(Client(program))): "ascending"})

        yield plant


FORWARD, BACKWARD = "cuda_forward.cu", "cuda_backward.cu"
NORM_FAULTS = {
    "an iteration past the end": (
        "address", FORWARD, "cuda_reduce.cuh", "count - row - 1", "count - row", "heap-buffer-overflow"
    ),
    "a wide load at an odd address": (
        "address", "cuda_tiling.cpp", "cuda_tiling.cpp", "% kVectorBytes == 0; }", "!= 0; }", "misaligned"
    ),
    "no barrier after the warps' sums": ("thread", FORWARD, "cuda_reduce.cuh", "__syncthreads();", "", "data race"),
    "a block that leaves its cluster early": (
        "thread", FORWARD, "cuda_kernels.cuh", "gpu::sync_cluster();  // also", "__syncthreads();  //", "data race"
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", first_always(NORM_FAULTS))
def test_a_sanitizer_reports(plant, fault):
    *change, report = NORM_FAULTS[fault]
    plant("norm", *change)
    x = torch.randn(1 + 8 * 1000)[int("odd address" in fault) :][: 8 * 1000].view(1, 8, 1000)
    with pytest.raises(SanitizerError, match=report):
        film_group_norm(x, 1, backend=BACKEND)


def test_blocks_that_write_to_one_place_show_in_another_order(plant):
    emulated = plant(
        "norm", "address", FORWARD, "cuda_kernels.cuh", "tile.sample * tiling.splits + tile.split", "tile.split"
    )
    x = torch.randn(2, 1, 5001)
    film_group_norm(x, 1, backend=BACKEND)  # no sanitizer objects
    with emulated.also_run("descending"), pytest.raises(AssertionError, match="depends on the order of the blocks"):
        film_group_norm(x, 1, backend=BACKEND)


ATTENTION_FAULTS = {
    "no wait for the values": (
        "address", FORWARD, "cuda_spans.cuh", "finish_copies();  // the second", "__syncthreads();  //", "error nan"
    ),
    "no barrier before grad_q's matmul": (
        "thread", BACKWARD, "cuda_key_gradient.cuh", "__syncthreads();  // grad_logits", "//", "data race"
    ),
    "a swizzle that the offsets forget": (
        "address", FORWARD, "cuda_tile.cuh", "(bytes_ ^ 2 * (column % 64))", "(bytes_ | 2 * (column % 64))",
        "error .*, limit",
    ),
    "a wait with no barrier": (
        "thread", FORWARD, "cuda_spans.cuh", "finish_copies();  // the first", "gpu::wait_for_copies();  //",
        "data race",
    ),
    "a copy past the last token": (
        "address", FORWARD, "cuda_tile.cuh", "row < left - sweep.row", "row <= left - sweep.row",
        "heap-buffer-overflow",
    ),
    "a copy that nothing waits for": (
        "address", BACKWARD, "cuda_key_gradient.cuh", "if (left > kQueries) q.start", "q.start", "copy in flight"
    ),
    "no mask on the ragged tile": ("address", FORWARD, FORWARD, "mask_ragged(logits, keys);", "", "error .*, limit"),
    "a barrier that one warp skips": (
        "address", FORWARD, "cuda_spans.cuh", "use_first();", "use_first(); if (warp()) finish_copies();",
        "deadlock",
    ),
}  # fmt: skip
_ALWAYS_PLANTED = 3  # each costs a compilation


def run_attention(source):
    """The backward pass runs only if it has the fault too: the two share inline functions."""
    inputs = qkv((1, 70), (1, 70), 1, 128, torch.float16)
    assert_attention_right("cuda", {name: x.requires_grad_(source == BACKWARD) for name, x in inputs.items()})


@pytest.mark.skipif(HAS_GPU, reason="the cases' tensors would be on the GPU")
class TestAttention:
    @pytest.mark.parametrize(
        "fault",
        [
            pytest.param(name, marks=[pytest.mark.large] * (index >= _ALWAYS_PLANTED))
            for index, name in enumerate(ATTENTION_FAULTS)
        ],
    )
    def test_a_sanitizer_or_the_oracle_reports(self, plant, fault):
        sanitizer, source, *change, report = ATTENTION_FAULTS[fault]
        plant("attention", sanitizer, source, *change)
        with pytest.raises((SanitizerError, AssertionError), match=report):
            run_attention(source)

    def test_without_the_swizzle_the_result_is_right_and_the_banks_conflict(self, plant):
        emulated = plant("attention", "address", FORWARD, "cuda_tile.cuh", "(column ^ row % 8 * kVector)", "column")
        run_attention(FORWARD)
        [forward] = emulated.launches
        assert forward.bank_conflicts > 10 * forward.shared_accesses


MAPS, WEIGHTS, WRONG = "cuda_maps.cu", "cuda_weight_gradient.cu", "error .*, limit|deadlock|changed|more arrivals"
CONV_FAULTS = {
    "no wait for the weights": (MAPS, "shared.weight_landed[tap].wait(warpgroup);", ""),
    "no turns": (MAPS, "  sync_named(kTurnBarrier + warpgroup,", "  arrive_named(kTurnBarrier + warpgroup,"),
    "a weight freed under its matmul": (MAPS, "sums.wait_for_all_but_last_group();", ""),
    "a tile overwritten while it is stored": (MAPS, "        wait_for_stored_tiles();\n", ""),
    "padding that is activated": (MAPS, "activated, exists);", "activated, pixel < Tiles::kHaloPixels || exists);"),
    "taps a row apart": (WEIGHTS, "kHaloRowBytes, kRowBytes)", "kHaloRowBytes, kHaloRowBytes)"),
}


@pytest.mark.large
@pytest.mark.parametrize("fault", CONV_FAULTS)
def test_a_fault_in_the_hopper_convs_is_reported(plant, fault):
    source, right, wrong = CONV_FAULTS[fault]
    plant("conv", "address", source, source, right, wrong)
    with pytest.raises((SanitizerError, AssertionError), match=WRONG):
        assert_norm_conv_right(BACKEND, 2, norm_conv_inputs(BACKEND, 3, 1, 72, 72, 33, 17, torch.bfloat16))
