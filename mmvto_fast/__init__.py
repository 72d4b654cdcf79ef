"""Fused kernels, a UDiT and a trainer for M&M VTO."""

from mmvto_fast import nn
from mmvto_fast.diffusion.loss import diffusion_loss
from mmvto_fast.model.conditions import Conditions, Features
from mmvto_fast.model.config import UDiTConfig
from mmvto_fast.model.udit import UDiT
from mmvto_fast.ops.attention import (
    garment_cross_attention,
    joined_attention,
    kv_concat_attention,
    packed_garment_attention,
)
from mmvto_fast.ops.conv.api import norm_conv
from mmvto_fast.ops.norm.api import film_group_norm
from mmvto_fast.ops.tokens.api import adaln, qk_norm
from mmvto_fast.patching.acceleration import accelerate, restore
from mmvto_fast.patching.explanation import explain

__all__ = [
    "Conditions",
    "Features",
    "UDiT",
    "UDiTConfig",
    "accelerate",
    "adaln",
    "diffusion_loss",
    "explain",
    "film_group_norm",
    "garment_cross_attention",
    "joined_attention",
    "kv_concat_attention",
    "nn",
    "norm_conv",
    "packed_garment_attention",
    "qk_norm",
    "restore",
]
