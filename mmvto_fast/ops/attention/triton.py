"""The `triton` backend: prepares arguments for `kernels/attention`, which is imported on first use."""

from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.attention.spans import Inputs, check_host_slots
from mmvto_fast.ops.attention.strides import empty_gradients, empty_results, vector_aligned
from mmvto_fast.ops.dispatch import setting, triton_launcher, triton_refusal

reads_spans = True
_forward, _backward, _Problem = (
    triton_launcher("attention.launch", name) for name in ("forward", "backward", "Problem")
)
_LARGEST_HEAD_SIZE = 128


def refusal(q: Tensor) -> str | None:
    if q.shape[-1] % 8 != 0 or q.shape[-1] > _LARGEST_HEAD_SIZE:
        return f"it needs a head size that is a multiple of 8 and at most {_LARGEST_HEAD_SIZE}, got {q.shape[-1]}"
    return triton_refusal(q)


def forward(inputs: Inputs, zeros: bool, scale: float) -> tuple[Tensor, Tensor]:
    check_host_slots(inputs)
    out, lse = empty_results(inputs[0])
    _forward(_problem(inputs, scale), out, lse, zeros)
    return out, lse


def backward(inputs: Inputs, scale: float, grad_out: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
    grads = empty_gradients(inputs)
    _backward(_problem(inputs, scale), vector_aligned(grad_out), vector_aligned(out), lse.contiguous(), grads)
    return grads


def _problem(inputs: Inputs, scale: float) -> Any:
    q, k, v, k_cond, v_cond, selection = inputs
    tiles = setting("tiles", "attention", q)
    if k_cond is not None and v_cond is not None:
        k_cond, v_cond = vector_aligned(k_cond), vector_aligned(v_cond)
    if selection is not None:
        selection = _on_device(selection.contiguous(), q.device)
    return _Problem(vector_aligned(q), vector_aligned(k), vector_aligned(v), k_cond, v_cond, selection, scale, tiles)


def _on_device(selection: Tensor, device: torch.device) -> Tensor:
    if selection.device == device:
        return selection
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(f"backend 'triton' needs `present` or `slots` on {device} while a CUDA graph is captured")
    return selection.pin_memory().to(device, non_blocking=True)  # from pageable memory the copy may wait for the stream
