"""Keeping what the backward pass needs in 8 bits."""
