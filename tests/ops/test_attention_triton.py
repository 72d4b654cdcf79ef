"""What is particular to the Triton attention kernels: tiles, the selection on the device, and odd shapes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.errors import OutOfResources

from mmvto_fast.kernels.attention import launch as attention
from mmvto_fast.kernels.attention.tiles import KERNELS, Tiles, candidates, tiles_for
from mmvto_fast.kernels.device import architecture
from tests.ops.attention_cases import assert_attention_right, overriding, qkv, with_cond
from tests.support.devices import DEVICE, HAS_GPU

pytestmark = pytest.mark.usefixtures("poisoned_outputs")


@pytest.mark.parametrize("arch", [80, 90, 100, 120])
def test_every_architectures_tiles(arch):
    tiles = {kernel: list(tiles_for(kernel, arch, 128, element_size=2)) for kernel in KERNELS}
    inputs = qkv((2, 150), (2, 140), heads=1, head_size=128, dtype=torch.bfloat16)
    with overriding({"tiles": {"128": tiles}}):
        try:
            assert_attention_right("triton", inputs, torch.tensor([[0, 1], [1, -1]]), "zeros")
        except OutOfResources:
            assert architecture(DEVICE) != arch
            pytest.skip("these tiles need a larger GPU")


def test_the_auto_tables_tiles_reach_the_launch(monkeypatch):
    launches = []
    monkeypatch.setattr(attention, "_tile_count", lambda size, tile: launches.append(tile) or -(-size // tile))
    tiles = {"forward": [16, 32, 4, 2], "query_gradient": [32, 16, 4, 1], "key_gradient": [64, 16, 4, 2]}
    with overriding({"tiles": {"16": tiles}}):
        assert_attention_right("triton", qkv((1, 70), (1, 70), dtype=torch.float16))
    assert launches == [16, attention.ROW_TERMS_MULTIPLE.value, 32, 64]


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 103, 110, 120, 121])
@pytest.mark.parametrize("kernel", KERNELS)
def test_tuning_starts_from_the_default_and_asks_for_the_tma_only_where_there_is_one(arch, kernel):
    tried = candidates(kernel, arch, 128)
    assert tried[0] == tiles_for(kernel, arch, 128, element_size=2)
    assert len(set(tried)) == len(tried) > 4
    assert {tiles.descriptors for tiles in tried} == ({False, True} if arch >= 90 else {False})
    assert min(min(tiles.owned, tiles.streamed) for tiles in tried) >= 16


@pytest.mark.parametrize("queries", [256, 300])
def test_conditioning_gradients_are_summed_over_shares_of_the_queries(monkeypatch, queries):
    monkeypatch.setattr(attention, "multiprocessors", lambda device: 3)
    assert_attention_right("triton", with_cond(qkv((1, queries), (1, 8), heads=1, dtype=torch.float16), 6))


def test_a_selection_longer_than_one_chunk():
    slots = torch.full((2, 70), -1)
    slots[0, 3], slots[1, 57], slots[1, 58], slots[1, 69] = 1, 0, 1, 1
    assert_attention_right("triton", qkv((2, 8), (2, 8), heads=1, dtype=torch.float16), slots)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("slot", [-2, 2, 2**32])
def test_a_bad_slot_that_the_host_never_sees_gives_nan_and_reads_nothing(zeros, slot):
    q, k, v = (x.detach() for x in qkv((3, 8), (2, 8)).values())
    slots = torch.tensor([[0, 1], [0, slot], [slot, -1]], device=DEVICE)
    out, lse = torch.zeros_like(q), q.new_zeros(3, 2, 8)
    attention.forward(attention.Problem(q, k, v, None, None, slots, 0.25), out, lse, zeros)
    assert out[0].isfinite().all()
    assert out[1:].isnan().all()


@pytest.mark.parametrize(("allowed", "precision"), [(False, "ieee"), (True, "tf32")])
def test_fp32_is_true_fp32_unless_tf32_is_allowed(request, allowed, precision):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = allowed
    problem = attention.Problem(*qkv((1, 8), (1, 8)).values(), None, None, None, 0.25)
    assert attention._constants(problem, Tiles(16, 16, 4, 1), 8)["PRECISION"] == precision


@pytest.mark.skipif(HAS_GPU, reason="on a GPU the other tests compile these shapes")
def test_odd_shapes_compile():
    """Only the compiler turns a length of 1 into a constant, or narrows loads for a stride such as 40."""
    script = """
import torch
from benchmarks.static.attention_kernels import launch_rows
from mmvto_fast.kernels.attention.launch import Problem

def tokens(*shape):
    return torch.empty(*shape, 1, 40, dtype=torch.float16, device="meta")

one, slot = tokens(1, 1), torch.empty(1, 1, dtype=torch.int32, device="meta")
assert len(launch_rows(90, "", Problem(one, one, one, None, None, slot, 1.0))) == 4
many = tokens(2, 128)
assert [row.faults() for row in launch_rows(80, "", Problem(many, many, many, None, None, None, 1.0))] == [[]] * 3
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=Path(__file__).parents[2])
