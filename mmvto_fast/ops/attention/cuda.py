"""The `cuda` backend: passes addresses and strides to the kernels of `csrc/attention`."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.attention.spans import Inputs, check_host_slots
from mmvto_fast.ops.attention.strides import empty_gradients, empty_results, vector_aligned
from mmvto_fast.ops.dispatch import cuda_refusal
from mmvto_fast.ops.native import C
from mmvto_fast.ops.tensors import DTYPE_CODES, dtype_name
from mmvto_fast.ops.torch_internals import current_stream_handle

reads_spans = True
DTYPES = (torch.bfloat16, torch.float16)
HEAD_SIZES = (64, 128)
_MOST_HEADS = 65535  # a grid's y axis
_NO_VIEW = (0, 0, 0, 0, 0)


def refusal(q: Tensor) -> str | None:
    if reason := cuda_refusal(q):
        return reason
    if q.dtype not in DTYPES:
        return f"it needs bfloat16 or float16, got {dtype_name(q.dtype)}"
    if q.shape[-1] not in HEAD_SIZES:
        return f"it needs a head size of 64 or 128, got {q.shape[-1]}"
    if q.shape[-2] > _MOST_HEADS:
        return f"it needs at most {_MOST_HEADS} heads, got {q.shape[-2]}"
    return None


def forward(inputs: Inputs, zeros: bool, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(inputs[0])
    check_host_slots(inputs)
    inputs = _readable(inputs)
    C.attention_forward_cuda((_problem(inputs, scale), zeros, _view(out), lse.data_ptr()), *_queue(out))
    return out, lse


def backward(inputs: Inputs, scale: float, grad_out: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    grads = empty_gradients(inputs)
    inputs, grad_out, out, lse = _readable(inputs), _in_reach(grad_out), _in_reach(out), lse.contiguous()
    deterministic = torch.are_deterministic_algorithms_enabled()
    # The stream owns the workspace and any copies, so they may be freed as soon as the work is enqueued.
    workspace = lse.new_empty(C.attention_workspace_floats(out.shape, deterministic), dtype=torch.float32)
    views = [*map(_view, (grad_out, out, *grads)), *[_NO_VIEW] * (5 - len(grads))]
    problem = _problem(inputs, scale), deterministic, views, lse.data_ptr(), workspace.data_ptr()
    C.attention_backward_cuda(problem, *_queue(out))
    return grads


def _readable(inputs: Inputs) -> Inputs:
    """The inputs, or copies of those that the kernels cannot read in place."""
    q, k, v, k_cond, v_cond, selection = inputs
    if k_cond is not None and v_cond is not None:
        k_cond, v_cond = _in_reach(k_cond), _in_reach(v_cond)
    if selection is not None:
        selection = _selection_in_reach(selection.contiguous(), q.device)
    return _in_reach(q), _in_reach(k), _in_reach(v), k_cond, v_cond, selection


def _in_reach(x: Tensor) -> Tensor:
    return vector_aligned(x if x.stride(-3) <= C.ATTENTION_MOST_TOKEN_STRIDE else x.contiguous())


def _selection_in_reach(selection: Tensor, device: torch.device) -> Tensor:
    """A small selection on the CPU travels among the kernel's parameters, which needs no copy and can be captured."""
    if not selection.is_cpu or selection.numel() <= C.ATTENTION_HOST_SELECTION_ENTRIES:
        return selection
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"backend 'cuda' needs a `present` or `slots` of over {C.ATTENTION_HOST_SELECTION_ENTRIES} entries "
            f"on {device} while a CUDA graph is captured"
        )
    return selection.pin_memory().to(device, non_blocking=True)


def _problem(inputs: Inputs, scale: float) -> tuple[Any, ...]:
    """Spelled out in csrc/attention/arguments.h."""
    q, k, v, k_cond, v_cond, selection = inputs
    if selection is None:
        entries = 0, 0, False, k.shape[1] if k.dim() == 5 else 1, k.shape[0]
    else:
        entries = selection.data_ptr(), selection.element_size(), selection.is_cpu, selection.shape[1], k.shape[0]
    spans = _spans(k, v), _spans(k_cond, v_cond)
    return q.shape, DTYPE_CODES[q.dtype], scale, _view(q), spans, entries


def _spans(k: Tensor | None, v: Tensor | None) -> tuple[Any, ...]:
    return (_NO_VIEW, _NO_VIEW, 0) if k is None or v is None else (_view(k), _view(v), k.shape[-3])


def _view(x: Tensor) -> tuple[int, ...]:
    strides = x.stride()
    return x.data_ptr(), strides[0], strides[1] if len(strides) == 5 else 0, strides[-3], strides[-2]


def _queue(x: Tensor) -> tuple[int, int]:
    device = x.get_device()
    return device, current_stream_handle(device)
