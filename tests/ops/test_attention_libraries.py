"""How a batch becomes dense library calls, and the calls to the GPU libraries, checked without a GPU."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmvto_fast.ops import dispatch
from mmvto_fast.ops.attention import api, attention_backend, flash_attn, packed_garment_attention, sdpa
from mmvto_fast.ops.attention.runs import batching_for
from tests.ops import attention_stand_ins as stand_ins
from tests.ops.attention_cases import (
    FORMS,
    assert_attention_right,
    both_passes,
    deterministic,
    op_for,
    overriding,
    present_of,
    qkv,
    small_case,
)


@settings(max_examples=300)
@given(st.integers(0, 3).flatmap(lambda g: st.lists(st.tuples(*[st.integers(-1, 7)] * g), min_size=1, max_size=6)))
def test_the_runs_give_every_sample_exactly_its_garments(rows):
    pool = torch.arange(8).view(8, 1, 1, 1)
    batching = batching_for(pool, torch.tensor(rows, dtype=torch.int64))
    got, reads = [], []
    for run in batching.runs:
        keys = [span for piece in run.pieces for span in pool[piece].flatten().tolist()]
        reads += keys
        outfits = torch.tensor(keys).view(run.batch, len(keys) // run.batch).expand(len(rows[run.samples]), -1)
        got += [[-1] * run.absent + outfit for outfit in outfits.tolist()]
    assert got == [sorted(row) for row in rows]
    assert batching.overlaps == (len(set(reads)) < len(reads))
    assert {span for piece in batching.unread for span in pool[piece].flatten().tolist()} == set(range(8)) - set(reads)


@pytest.fixture
def dense_calls(monkeypatch):
    """The (q, k, v) of each forward and each backward call that the `sdpa` backend makes."""
    calls, choose = [], sdpa.choose_kernel
    monkeypatch.setattr(sdpa, "choose_kernel", lambda *inputs: calls.append(inputs[:3]) or choose(*inputs))
    return calls


@pytest.mark.parametrize(
    ("keys", "selection", "shapes"),
    [
        pytest.param((4, 12), [[0, 1, -1], [2, -1, 3]], [(2, 20, 24)], id="packed, equal counts"),
        pytest.param((4, 12), [[0, 1, 2], [-1] * 3, [-1, 3, -1]], [(1, 20, 36), (1, 20, 12)], id="packed, mixed"),
        pytest.param((2, 12), [[0, -1, 1]] * 3, [(1, 60, 24)], id="one outfit for all"),
        pytest.param((2, 3, 12), present_of([[1, 1, 0]] * 2), [(2, 20, 24)], id="dense"),
    ],
)
def test_consecutive_garments_are_neither_copied_nor_padded(dense_calls, keys, selection, shapes):
    inputs = qkv((len(selection), 20), keys)
    both_passes(functools.partial(op_for(inputs, torch.as_tensor(selection), "zeros"), backend="sdpa"), inputs)
    assert [(*q.shape[:2], k.shape[1]) for q, k, _ in dense_calls] == shapes * 2
    storages = [x.untyped_storage().data_ptr() for x in inputs.values()]
    assert all([x.untyped_storage().data_ptr() for x in call] == storages for call in dense_calls)


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.integers(-1, 5)] * 3), min_size=5, max_size=16), st.booleans())
def test_any_mix_of_outfits_takes_at_most_three_calls_each_way(rows, is_packed):
    slots, calls, choose = torch.tensor(rows), [], sdpa.choose_kernel
    inputs = qkv((len(rows), 5), (6, 4) if is_packed else (len(rows), 3, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa, "choose_kernel", lambda *given: calls.append(given) or choose(*given))
        assert_attention_right("sdpa", inputs, slots if is_packed else slots > 1, "zeros")
    assert len(calls) <= 2 * 3


def test_a_cpu_with_16_bit_instructions_computes_in_16_bits(monkeypatch):
    monkeypatch.setattr(sdpa, "_cpu_compute_dtype", lambda dtype: dtype)
    inputs, selection = small_case("packed", torch.bfloat16)
    assert_attention_right("sdpa", {name: x.cpu() for name, x in inputs.items()}, selection, "zeros")


@pytest.fixture(params=[*sdpa.GPU_KERNELS, *flash_attn.KERNELS])
def _gpu_library(request, monkeypatch):
    """Sends the `sdpa` backend's dense calls through one GPU library's adapter, to that library's stand-in."""
    monkeypatch.setattr(sdpa, "_aten", stand_ins.Aten())
    monkeypatch.setattr(flash_attn, "_module", stand_ins.FLASH_ATTENTION.get)
    kernel = (sdpa.GPU_KERNELS | flash_attn.KERNELS)[request.param]
    monkeypatch.setattr(sdpa, "choose_kernel", lambda *_: kernel)


@pytest.mark.usefixtures("_gpu_library", "poisoned_outputs")
class TestAdaptersAgainstStandIns:
    @pytest.mark.parametrize("form", FORMS)
    def test_every_form(self, form):
        assert_attention_right("sdpa", *small_case(form, torch.float16), "zeros", softmax_scale=0.2)

    def test_samples_that_share_an_outfit(self):
        slots = torch.tensor([[0, 1, -1]] * 3)
        assert_attention_right("sdpa", qkv((3, 20), (2, 12), dtype=torch.float16), slots, "zeros")

    @pytest.mark.parametrize("heads_first", ["q", "gradient"])
    def test_strides_that_differ(self, heads_first):
        def laid_out(x, name):
            return x.transpose(1, 2).contiguous().transpose(1, 2) if name == heads_first else x.contiguous()

        inputs, present = small_case("garments", torch.float16)
        inputs["q"] = laid_out(inputs["q"], "q")
        assert_attention_right("sdpa", inputs, present, grad_output=lambda x: laid_out(torch.randn_like(x), "gradient"))


@pytest.fixture
def gpu(monkeypatch):
    """`gpu(90)` gives a maker of fake tensors on such a GPU, with cuDNN 9.19."""

    def insert(arch):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(arch, 10))
        dispatch.architecture_name.cache_clear()
        return lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="cuda:0")

    monkeypatch.setattr(sdpa, "_cudnn_version", lambda: 91900)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with FakeTensorMode():
        yield insert
    dispatch.architecture_name.cache_clear()


@pytest.mark.parametrize("name", sdpa.GPU_KERNELS)
def test_pytorchs_gpu_kernels_take_our_arguments_on_fake_tensors(gpu, name):
    tensor, kernel = gpu(90), sdpa.GPU_KERNELS[name]
    q, (k, v) = tensor(2, 2040, 16, 128), tensor(2, 2054, 2, 16, 128).unbind(2)
    out, lse = kernel.forward(q, k, v, 0.1)
    assert (lse.shape, lse.dtype) == ((2, 16, 2040), torch.float32)
    results = out, *kernel.backward(out, out, lse.contiguous(), q, k, v, 0.1)
    assert [x.shape for x in results] == [x.shape for x in (q, q, k, v)]
    assert all(x.is_cuda and x.is_contiguous() for x in results)  # so none needs a copy


@pytest.mark.parametrize(
    ("arch", "dtype", "head_size", "keys", "kernel"),
    [
        (90, torch.bfloat16, 128, 2054, "cudnn"),
        (100, torch.float16, 64, 4096, "cudnn"),
        (80, torch.bfloat16, 128, 2054, "flash"),
        (89, torch.bfloat16, 128, 2054, "flash"),
        (120, torch.bfloat16, 128, 2054, "flash"),
        (90, torch.bfloat16, 128, 2112, "flash"),  # 64 mod 128
        (90, torch.bfloat16, 128, 1, "flash"),
        (90, torch.bfloat16, 256, 2048, "flash"),
        (89, torch.bfloat16, 256, 2048, "efficient"),
        (90, torch.float32, 128, 2048, "efficient"),
    ],
    ids=str,
)
def test_which_of_pytorchs_kernels_runs(gpu, arch, dtype, head_size, keys, kernel):
    q, k = (gpu(arch)(1, tokens, 16, head_size, dtype=dtype) for tokens in (2048, keys))
    assert attention_backend(q) == "sdpa"
    assert sdpa.kernel_name(q, k, k) == kernel


def test_cudnn_is_used_only_where_it_is_sound(gpu, monkeypatch, request):
    q, k = gpu(90)(2, 2048, 16, 128), gpu(90)(2, 2112, 16, 128)
    assert sdpa.kernel_name(q, q, gpu(90)(1, 2048, 16, 128).expand_as(q)) == "flash"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(ValueError, match=r"cudnn before 9\.26 gives NaN"):
        sdpa.kernel_name(q, k, k)
    monkeypatch.setattr(sdpa, "_cudnn_version", lambda: 92600)
    assert sdpa.kernel_name(q, k, k) == "cudnn"
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert sdpa.kernel_name(q, k, k) == "flash"


def test_the_backward_pass_keeps_to_the_kernels_that_the_forward_pass_could_use(gpu):
    q = gpu(90)(2, 128, 2, 64)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        backend = api.pinned("sdpa", q)
    assert sdpa.kernel_name(q, q, q) == "cudnn"
    assert api.launcher(backend).choose(q, q, q) is sdpa.KERNELS["flash"]


@pytest.mark.parametrize(("keys", "backend"), [(128, "sdpa cudnn"), (64, "triton"), (96, "triton")])
def test_auto_moves_on_when_cudnn_alone_is_enabled_and_an_outfit_would_trip_it(gpu, monkeypatch, keys, backend):
    monkeypatch.setattr(api.SpanAttention, "apply", lambda *arguments: arguments[-1])
    q, k = gpu(90)(2, 8, 2, 64), gpu(90)(3, keys, 2, 64)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        assert packed_garment_attention(q, k, k, torch.empty(2, 3, dtype=torch.int64)) == backend


def test_cudnn_is_passed_over_when_its_log_sum_exp_is_ragged(gpu, monkeypatch):
    monkeypatch.setenv("TORCH_CUDNN_SDPA_AVOID_RECOMPILE", "1")
    assert sdpa.enabled_kernels(gpu(90)(2, 128, 2, 64)) == ("flash", "efficient")


def test_flash_attention_takes_only_what_its_deterministic_backward_pass_does(gpu, monkeypatch):
    monkeypatch.setattr(flash_attn, "_import_problem", lambda version: None)
    with deterministic():
        assert [flash_attn.version_for(gpu(90)(1, 8, 2, size)) for size in (192, 256)] == [3, 2]
        monkeypatch.setattr(flash_attn, "_import_problem", lambda version: None if version == 4 else "missing")
        assert flash_attn.refusal(gpu(120)(1, 8, 2, 64))


def test_auto_moves_on_when_sdpa_refuses(gpu):
    tensor = gpu(90)
    with sdpa_kernel(SDPBackend.MATH):
        assert attention_backend(tensor(1, 8, 2, 64)) == "triton"
    with overriding({"sdpa_kernels": ["flash"]}):
        assert attention_backend(tensor(1, 8, 2, 64, dtype=torch.float32)) == "triton"
    assert attention_backend(tensor(1, 8, 2, 20)) == "reference"


@pytest.mark.parametrize("mode", ["eager", "capture", "trace"])
@pytest.mark.parametrize("selection_device", ["cpu", "cuda:0"])
def test_a_selection_on_the_gpu_is_never_read_by_the_host_under_auto(gpu, monkeypatch, mode, selection_device):
    calls = []
    monkeypatch.setattr(api.SpanAttention, "apply", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: mode == "capture")
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: mode == "trace")
    q, slots = gpu(90)(2, 8, 2, 64), torch.empty(2, 3, dtype=torch.int64, device=selection_device)
    packed_garment_attention(q, q, q, slots)
    *_, selection, _, _, backend = calls[0]
    if selection_device == "cpu":
        assert (backend, selection.device.type) == ("sdpa cudnn flash efficient", "cpu")
        return
    assert (backend, selection.device.type) == ("triton", "cuda")
    if mode != "eager":
        with pytest.raises(ValueError, match="in a traced or captured graph they must be on the CPU"):
            packed_garment_attention(q, q, q, slots, backend="sdpa")


@pytest.mark.parametrize(
    ("arch", "installed", "head_size", "version"),
    [(90, {2, 3, 4}, 128, 3), (90, {2, 4}, 128, 4), (90, {2, 4}, 256, 2), (100, {2, 3, 4}, 64, 4), (80, {2, 4}, 64, 2)],
    ids=str,
)
def test_which_flash_attention_runs(gpu, monkeypatch, arch, installed, head_size, version):
    monkeypatch.setattr(flash_attn, "_import_problem", lambda version: None if version in installed else "missing")
    q = gpu(arch)(1, 8, 2, head_size)
    assert attention_backend(q, "flash_attn") == "flash_attn"
    assert flash_attn.version_for(q) == version


def test_flash_attention_says_why_it_cannot_run(gpu, monkeypatch):
    monkeypatch.setattr(flash_attn, "_import_problem", flash_attn._import_problem.__wrapped__)
    q = gpu(80)(1, 8, 2, 64)
    with pytest.raises(ValueError, match="it needs bfloat16 or float16"):
        attention_backend(q.float(), "flash_attn")
    monkeypatch.setitem(flash_attn.PACKAGES, 2, ("no-such-distribution", "no_such_module"))
    with pytest.raises(ValueError, match="no-such-distribution is not installed"):
        attention_backend(q, "flash_attn")
    monkeypatch.setitem(flash_attn.PACKAGES, 2, ("torch", "no_such_module"))
    with pytest.raises(ValueError, match="does not import: No module named 'no_such_module'"):
        attention_backend(q, "flash_attn")
