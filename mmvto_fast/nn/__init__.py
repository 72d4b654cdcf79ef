"""Modules with a plain PyTorch pass and a fused one over the same parameters."""

from mmvto_fast.nn.attention import GarmentCrossAttention, KVConcatAttention
from mmvto_fast.nn.blocks import DiTBlock, ResBlock, dit_context
from mmvto_fast.nn.norm import FiLMGroupNorm, NormConv
from mmvto_fast.nn.processor import ReferenceAttnProcessor

__all__ = [
    "DiTBlock",
    "FiLMGroupNorm",
    "GarmentCrossAttention",
    "KVConcatAttention",
    "NormConv",
    "ReferenceAttnProcessor",
    "ResBlock",
    "dit_context",
]
