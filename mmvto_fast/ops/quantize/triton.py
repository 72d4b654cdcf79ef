"""The `triton` backend: the launchers of `kernels/quantize`."""

from mmvto_fast.ops.dispatch import triton_launcher, triton_refusal

refusal = triton_refusal
encode = triton_launcher("quantize.eight_bits", "encode")
decode = triton_launcher("quantize.eight_bits", "decode")
column_extremes = triton_launcher("quantize.ranges", "column_extremes")
row_grids = triton_launcher("quantize.ranges", "row_grids")
