"""Host time: a tiny forward call of each op beside its bare kernel call and PyTorch's peer, and `import mmvto_fast`.

The bare call allocates its results and runs the kernel, on operands that are already in the form that the kernel takes.
It checks nothing and records nothing. The tensors are so small that on a GPU, too, the host sets the pace.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import mmvto_fast as mf
from mmvto_fast import _C
from mmvto_fast.bench.check import ERROR_LIMITS, relative_error
from mmvto_fast.ops import norm_native
from mmvto_fast.ops.attention import attention_backend, sdpa
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from mmvto_fast.ops.norm_launch import new_coefficients, norm_backend

DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float32
GROUPS, TOKENS, HEADS, HEAD_SIZE = 4, 8, 2, 16
SCALE = HEAD_SIZE**-0.5


class Calls(NamedTuple):
    backend: str
    ours: Callable[[], Tensor]
    bare: Callable[[], Tensor]  # attention's result is [B, H, L, D]
    pytorch: Callable[[], Tensor]


def norm(leaf):
    x = leaf(1, 32, 4, 4, memory_format=torch.channels_last)
    weight, bias, scale, shift = leaf(32), leaf(32), leaf(1, 32), leaf(1, 32)
    parameters, table, backend = (weight, bias, scale, shift, None), new_coefficients(x), norm_backend(x)
    if backend == "triton":
        from mmvto_fast.kernels.norm.forward import forward as launch
    else:
        launch = partial(norm_native.forward, description=norm_native.describe(x, True, GROUPS, parameters))

    def bare():
        y = torch.empty_like(x)
        launch(x, True, GROUPS, parameters, True, 1e-5, None, y, torch.empty_like(table))
        return y

    return Calls(
        backend,
        lambda: mf.film_group_norm(x, GROUPS, weight, bias, scale, shift),
        bare,
        lambda: film_group_norm_formula(x, GROUPS, weight, bias, scale, shift),
    )


def bare_cpu_attention(like, keys):
    """The native call, with its plan and its workspace made beforehand."""
    shape, code = (1, TOKENS, keys, HEADS, HEAD_SIZE), norm_native.DTYPE_CODES[like.dtype]
    threads, parts, floats = _C.attention_partition_cpu(shape, code, False, torch.get_num_threads())
    workspace, table = torch.empty(floats), torch.empty(1, HEADS, TOKENS)

    def kernel(q, k, v, scale):
        out, lse = torch.empty_like(q), torch.empty_like(table)
        views = [(x.data_ptr(), code, x.stride()) for x in (q, k, v, out)]
        _C.attention_forward_cpu((shape, scale, views, lse.data_ptr(), parts), threads, workspace.data_ptr())
        return out, lse

    return kernel


def attention(ours, q, keys, values):
    """`keys` and `values` are lists of the [1, L, H, D] parts that the call attends to."""
    if (backend := attention_backend(q)) not in ("sdpa", "cpu"):
        pytest.skip(f"the bare call is written for sdpa and cpu, and auto picks {backend}")
    bare_q, *parts = (x.detach().transpose(1, 2) for x in (q, *keys, *values))
    if backend == "cpu":
        kernel = bare_cpu_attention(bare_q, sum(x.shape[1] for x in keys))
    else:
        kernel = sdpa.choose_kernel(q, keys[0], values[0]).heads_first

    def pytorch():
        k, v = (x[0] if len(x) == 1 else torch.cat(x, 1) for x in (keys, values))
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    if len(keys) == 1:
        k, v = parts
        return Calls(backend, ours, lambda: kernel(bare_q, k, v, SCALE)[0], pytorch)
    ks, vs = parts[:2], parts[2:]
    return Calls(backend, ours, lambda: kernel(bare_q, torch.cat(ks, 2), torch.cat(vs, 2), SCALE)[0], pytorch)


def heads(leaf, *leading):
    return leaf(*leading, TOKENS, HEADS, HEAD_SIZE)


def joined(leaf):
    q, k, v = (heads(leaf, 1) for _ in "qkv")
    return attention(lambda: mf.joined_attention(q, k, v), q, [k], [v])


def concat(leaf):
    q, k, v, k_cond, v_cond = (heads(leaf, 1) for _ in range(5))
    return attention(lambda: mf.kv_concat_attention(q, k, v, k_cond, v_cond), q, [k, k_cond], [v, v_cond])


def garments(leaf):
    q, k, v, present = heads(leaf, 1), heads(leaf, 1, 3), heads(leaf, 1, 3), torch.tensor([[True, True, False]])
    worn = ([x[:, :2].flatten(1, 2)] for x in (k, v))
    return attention(lambda: mf.garment_cross_attention(q, k, v, present), q, *worn)


def packed(leaf):
    q, k, v, slots = heads(leaf, 1), heads(leaf, 2), heads(leaf, 2), torch.tensor([[0, 1, -1]])
    return attention(lambda: mf.packed_garment_attention(q, k, v, slots), q, *([x.flatten(0, 1)[None]] for x in (k, v)))


OPS = {
    "film_group_norm": norm,
    "joined_attention": joined,
    "kv_concat_attention": concat,
    "garment_cross_attention": garments,
    "packed_garment_attention": packed,
}
CONTENDERS = {"ours": "ours", "bare kernel": "bare", "eager": "pytorch"}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_a_tiny_forward_call(measure, device, op, requires_grad, contender):
    def leaf(*shape, memory_format=torch.contiguous_format):
        return torch.randn(shape, device=device).to(DTYPE, memory_format=memory_format).requires_grad_(requires_grad)

    torch.manual_seed(0)
    calls = OPS[op](leaf)
    bare = calls.bare() if op == "film_group_norm" else calls.bare().transpose(1, 2)
    assert max(relative_error(got, calls.pytorch()) for got in (calls.ours(), bare)) <= 2 * ERROR_LIMITS[DTYPE]
    measure(
        getattr(calls, CONTENDERS[contender]),
        op="call overhead",
        case=op,
        passes="forward, requires_grad" if requires_grad else "forward",
        contender=contender,
        rounds=15,
        **({} if contender == "eager" else {"backend": calls.backend}),
    )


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
        measure(import_once, op="import", case="mmvto_fast after torch", passes="import", contender="ours")
