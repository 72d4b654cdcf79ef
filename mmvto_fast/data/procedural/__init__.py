"""Drawn figures, which need no download."""
