"""The fused ops, by family. Each has its checks and autograd Functions, a plain formula, and its backends."""

from typing import Any

from mmvto_fast.ops.attention.backends import ATTENTION
from mmvto_fast.ops.conv.passes import CONV
from mmvto_fast.ops.dispatch import Family
from mmvto_fast.ops.norm.api import NORM
from mmvto_fast.ops.quantize.api import QUANTIZE
from mmvto_fast.ops.tokens.api import TOKENS

_FAMILIES: tuple[Family[Any], ...] = (NORM, CONV, TOKENS, ATTENTION, QUANTIZE)
BACKENDS = {family.name: family.names for family in _FAMILIES}
