"""How much arithmetic a training pass is, and how much a GPU could do."""

import math
import re
from itertools import pairwise

import torch

from mmvto_fast.model.conditions import LAYOUT_ANSWER_COUNTS, NUM_KEYPOINTS
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.nn.blocks import MLP_RATIO

# Dense bf16 TFLOP/s with fp32 sums, from NVIDIA's data sheets, by the first of these that a GPU's name holds.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250,
    "A100": 312, "L40S": 362, "RTX 5090": 209.5, "RTX 4090": 165.2,
}  # fmt: skip
_TOKENS = 1 + len(LAYOUT_ANSWER_COUNTS)


def peak_tflops(device: torch.device, precision: str) -> float | None:
    if device.type != "cuda" or precision != "bf16" or "Laptop" in (name := torch.cuda.get_device_name(device)):
        return None
    return next(
        (peak for model, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b", name) and "MIG" not in name), None
    )


def training_flops(config: UDiTConfig, resolution: tuple[int, int], samples: int, garments: int) -> int:
    """In the convs, matmuls and attention of a forward and backward pass, for this many garments in all.

    Absent garments and recomputed blocks do not count. Attention's backward pass counts as five matmuls.
    """
    widths, width, embedding = config.widths, config.dit_width, config.embedding_width
    pixels = [math.prod(resolution) // 4**level for level in range(len(widths))]
    tokens, features = pixels[-1], widths[-1]
    # Multiplications of the forward pass. Most are made three times; a layer that reads data has no input gradient.
    blocks = sum(count * 2 * 9 * c * c * n for count, c, n in zip(config.blocks, widths, pixels, strict=True))
    resampling = sum(4 * fine * coarse * n for (fine, coarse), n in zip(pairwise(widths), pixels[1:], strict=True))
    unet_half = 3 * (blocks + resampling)
    stem_channel = 9 * widths[0] * pixels[0]
    condition_encoder = unet_half + 2 * (3 + NUM_KEYPOINTS) * stem_channel
    film = sum(count * 2 * c * embedding for count, c in zip(config.blocks, widths, strict=True))
    block = tokens * width * (6 * width + MLP_RATIO * (2 * width + features)) + (9 + 2 * _TOKENS) * embedding * width
    dit = config.dit_depth * block + 2 * width * (tokens * features + embedding)
    attention_key = 7 * config.dit_depth * tokens * width
    sample = condition_encoder + 2 * unet_half + (2 + 3) * 3 * stem_channel + 3 * (2 * film + dit)
    sample += attention_key * (tokens + _TOKENS) + 2 * _TOKENS * embedding**2
    garment = condition_encoder + tokens * (attention_key + 3 * config.dit_depth * 2 * width * features)
    return 2 * (samples * sample + garments * garment)
