"""`accelerate`: our kernels in other people's models."""
