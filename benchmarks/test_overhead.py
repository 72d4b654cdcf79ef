"""Host time: a tiny forward call of each op beside its bare kernel call and PyTorch's peer, and `import mmvto_fast`.

The bare call allocates its results and runs the kernel, on operands that are already in the form that the kernel takes.
It checks nothing and records nothing. The tensors are so small that on a GPU, too, the host sets the pace.
"""

import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks.suite import DEVICE, ON_GPU
from mmvto_fast.bench.case import Trial
from mmvto_fast.bench.cases import ConcatCase, GarmentCase, NormCase
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops.attention import sdpa
from mmvto_fast.ops.native import C
from mmvto_fast.ops.norm import native
from mmvto_fast.ops.norm.api import NORM, new_statistics
from mmvto_fast.ops.tensors import DTYPE_CODES

DTYPE, HEADS = torch.bfloat16 if ON_GPU else torch.float32, (1, 8, 2, 16)
OPS = {
    "film_group_norm": NormCase((1, 32, 4, 4), DTYPE, groups=4),
    "joined_attention": ConcatCase(HEADS, DTYPE, cond_tokens=0, joined=True),
    "kv_concat_attention": ConcatCase(HEADS, DTYPE, cond_tokens=8),
    "garment_cross_attention": GarmentCase(HEADS, DTYPE, absent="masked"),
    "packed_garment_attention": GarmentCase(HEADS, DTYPE, absent="masked", packed=True),
}


def norm_calls(case, backend, x, *parameters):
    """The bare kernel's call, and PyTorch's."""
    given, statistics = [*parameters, None], new_statistics(x, 5)
    shape, described, threads = native._shape(x, True, case.groups), native.per_channel(given), torch.get_num_threads()

    def bare():
        y, coefficients = torch.empty_like(x), torch.empty_like(statistics)
        if backend == "cpu":
            maps = x.data_ptr(), 0, y.data_ptr(), coefficients.data_ptr()
            C.norm_forward_cpu((shape, described, True, 1e-5, maps), threads)
        else:
            NORM.backends[backend].forward(x, True, case.groups, given, True, 1e-5, None, y, coefficients)
        return y

    return bare, partial(case.formula, x, *parameters)


def attention_calls(case, backend, q, k, v, *cond):
    if case.form == "garments":  # the two that are worn
        k, v = ((x if case.packed else x[0, :2]).flatten(0, 1)[None] for x in (k, v))
    scale, code = q.shape[3] ** -0.5, DTYPE_CODES[q.dtype]
    shape = (1, q.shape[1], k.shape[1] + (cond[0].shape[1] if cond else 0), *q.shape[2:])
    threads, parts, floats = C.attention_partition_cpu(shape, code, False, torch.get_num_threads())
    workspace, statistics = torch.empty(floats), torch.empty(1, q.shape[2], q.shape[1])

    def on_cpu(q, k, v):
        out, lse = torch.empty_like(q), torch.empty_like(statistics)
        views = [(x.data_ptr(), code, x.stride()) for x in (q, k, v, out)]
        C.attention_forward_cpu((shape, scale, views, lse.data_ptr(), parts), threads, workspace.data_ptr())
        return out

    def call(attend, axis, q, k, v, *cond):
        return attend(q, torch.cat([k, cond[0]], axis), torch.cat([v, cond[1]], axis)) if cond else attend(q, k, v)

    def pytorch(q, k, v):
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    if backend == "cpu":
        bare = partial(call, on_cpu, 2, *(x.detach().transpose(1, 2) for x in (q, k, v, *cond)))
    elif backend == "sdpa":
        kernel = sdpa.choose_kernel(q, k, v).forward
        bare = partial(call, lambda *operands: kernel(*operands, scale)[0], 1, *(x.detach() for x in (q, k, v, *cond)))
    else:
        pytest.skip(f"the bare call is written for sdpa and cpu, and auto picks {backend}")
    return bare, partial(call, pytorch, 1, q, k, v, *cond)


@pytest.mark.parametrize("passes", ["forward", "forward, requires_grad"])
@pytest.mark.parametrize("op", OPS)
def test_a_tiny_forward_call(measure, op, passes):
    case, trials = OPS[op], []
    inputs = [x.requires_grad_(passes != "forward") for x in case.inputs(DEVICE).values()]
    backend = case.backend_facts("auto", DEVICE)["backend"]
    bare, pytorch = (norm_calls if case.family is NORM else attention_calls)(case, backend, *inputs)
    for name, call in {"ours": partial(case.fused, "auto", *inputs), "bare kernel": bare, "eager": pytorch}.items():
        got = call().transpose(1, 2) if call is bare and backend == "cpu" and case.family is not NORM else call()
        assert relative_error(got, pytorch()) <= 2 * ERROR_LIMITS[DTYPE]
        facts = {"op": "call overhead", "case": op, "passes": passes, "contender": name}
        trials.append(Trial(call, {}, facts | ({} if name == "eager" else {"backend": backend})))
    measure(trials, rounds=15)


# It forks a child for each import, which so starts with torch loaded. A whole process would bury the time in noise.
_IMPORTER = """
import os, sys, torch
while sys.stdin.readline():
    if os.fork() == 0:
        import mmvto_fast
        print(mmvto_fast.__name__, flush=True)
        os._exit(0)
    if os.wait()[1]:
        break
"""


def test_import_time(measure):
    with subprocess.Popen([sys.executable, "-c", _IMPORTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as importer:

        def import_once():
            importer.stdin.write(b"\n")
            importer.stdin.flush()
            assert importer.stdout.readline() == b"mmvto_fast\n"

        import_once()
        facts = {"op": "import", "case": "mmvto_fast after torch", "passes": "import", "contender": "ours"}
        measure([Trial(import_once, {}, facts)])
