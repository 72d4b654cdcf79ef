"""The `triton` backend: the launchers of `kernels/norm`."""

from mmvto_fast.ops.dispatch import triton_launcher, triton_refusal

refusal = triton_refusal
forward = triton_launcher("norm.forward", "forward")
backward = triton_launcher("norm.backward", "backward")
add = triton_launcher("norm.moments", "add")
