"""Keeping what the backward pass needs in 8 bits, and finding the ranges of an INT8 matmul's operands."""
