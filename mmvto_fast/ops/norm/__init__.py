"""GroupNorm, FiLM and SiLU."""
