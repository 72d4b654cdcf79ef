"""The `triton` backend: the launchers of `kernels/tokens`."""

from mmvto_fast.ops.dispatch import triton_launcher, triton_refusal

refusal = triton_refusal
adaln_forward = triton_launcher("tokens.adaln", "forward")
adaln_backward = triton_launcher("tokens.adaln", "backward")
gelu = triton_launcher("tokens.gelu", "launch")
head_norm_forward = triton_launcher("tokens.head_norm", "forward")
head_norm_backward = triton_launcher("tokens.head_norm", "backward")
