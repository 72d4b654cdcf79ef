"""From a model's velocity and seeds to images."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmvto_fast.diffusion.guidance import Velocity
from mmvto_fast.diffusion.samplers import MAX_STEPS, SAMPLERS, Level, noise_levels
from mmvto_fast.formats import brief, check_count

MAX_GUIDANCE = 1000
SEED_LIMIT = 2**32  # PyTorch's CPU generator drops any higher bits


@dataclass(frozen=True)
class Sampling:
    """How to sample. The default is the paper's.

    Attributes:
        sampler: "ancestral", "ddim" or "dpm++".
        steps: calls of the guided model. By default 256, 50 and 20 for those three.
        guidance: 1 is the conditional model alone, and is about 60% of the work. More follows the conditions harder.
    """

    sampler: str = "ancestral"
    steps: int | None = None
    guidance: float = 2.0

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS:
            raise ValueError(f"sampler must be one of {', '.join(SAMPLERS)}, got {brief(self.sampler)}")
        if self.steps is not None:
            check_count("steps", self.steps, MAX_STEPS)
        if not 0 <= self.guidance <= MAX_GUIDANCE:
            raise ValueError(f"guidance must be a finite number from 0 to {MAX_GUIDANCE}, got {brief(self.guidance)}")

    @property
    def step_count(self) -> int:
        return self.steps or SAMPLERS[self.sampler].default_steps


def check_seeds(seeds: Sequence[int]) -> None:
    for seed in seeds:
        if not (type(seed) is int and 0 <= seed < SEED_LIMIT):
            raise ValueError(f"a seed must be a whole number from 0 to under 2^32, got {brief(seed)}")


def sample_images(
    velocity: Velocity, seeds: Sequence[int], resolution: tuple[int, int], device: torch.device, sampling: Sampling
) -> Tensor:
    """[B, 3, H, W] fp32 in [-1, 1]. Each sample has a generator of its own, so its noise is the same in any batch."""
    check_seeds(seeds)
    generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def noise() -> Tensor:
        drawn = torch.empty(len(seeds), 3, *resolution, dtype=torch.float32, device=device)
        for image, generator in zip(drawn, generators, strict=True):
            image.normal_(generator=generator)
        return drawn

    def denoise(z_t: Tensor, level: Level) -> Tensor:
        v = velocity(z_t, z_t.new_full((len(z_t),), level.t))
        # Guidance pushes the estimate out of the pictures' range, where the model was never trained.
        return (z_t * level.alpha).sub_(v, alpha=level.sigma).clamp_(-1, 1)

    return SAMPLERS[sampling.sampler].run(denoise, noise_levels(sampling.step_count, resolution), noise)
