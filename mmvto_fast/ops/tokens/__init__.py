"""The DiT's memory-bound ops: adaLN, GELU and the q/k norms."""
