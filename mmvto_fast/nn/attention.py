"""The attention ops with their projections, as modules."""

import torch
from torch import Tensor, nn

from mmvto_fast.nn.execution import Execution, Switchable
from mmvto_fast.nn.fused import heads_of, linear
from mmvto_fast.ops.attention import garment_cross_attention, kv_concat_attention, packed_garment_attention
from mmvto_fast.ops.attention.spans import Absent, counts_as_zeros, pack_present, zero_where_absent
from mmvto_fast.ops.tensors import check_tensor


class _Attention(Switchable):
    def __init__(self, width: int, heads: int, backend: str) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"heads must be a positive number that divides the width of {width}, got {heads}")
        self.width, self.heads = width, heads
        self.execution = Execution(backend)

    def _heads(self, layer: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
        """Each part of the layer's result, as a [..., H, D] view."""
        return heads_of(linear(layer, x, self.execution), self.heads, self.width).unbind(-3)

    def _project_out(self, attended: Tensor) -> Tensor:
        return linear(self.out, attended.flatten(2), self.execution)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, backend={self.execution.backend!r}"


class GarmentCrossAttention(_Attention):
    """Multi-head attention from tokens to garment features, in which an absent garment is not even projected.

    The K, V and output projections have no bias. So `absent="zeros"` is exactly as if an absent garment's features were
    0, and a sample with no garment gives 0.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        garment_width: int | None = None,
        *,
        absent: Absent = "masked",
        backend: str = "auto",
    ) -> None:
        super().__init__(width, heads, backend)
        counts_as_zeros(absent)
        self.absent: Absent = absent
        self.garment_width = width if garment_width is None else garment_width
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(self.garment_width, 2 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, garments: Tensor, present: Tensor | None = None) -> Tensor:
        """x is [B, L, width], `garments` [B, G, Lk, garment_width], and `present` [B, G] bool, best on the CPU."""
        check_tensor("x", x, ("B", "L", self.width))
        check_tensor("garments", garments, (x.shape[0], "G", "Lk", self.garment_width), device=x.device)
        (q,), backend = self._heads(self.q, x), self.execution.backend_for("attention")
        if present is not None:
            check_tensor("present", present, garments.shape[:2], (torch.bool,))
            # Packing reads `present`, which would sync with a GPU, or tie a compiled graph to the outfits.
            if present.is_cpu and not torch.compiler.is_compiling():
                slots, worn = pack_present(present, garments)
                k, v = self._heads(self.kv, worn)
                return self._project_out(packed_garment_attention(q, k, v, slots, absent=self.absent, backend=backend))
            garments = zero_where_absent(garments, present)
        k, v = self._heads(self.kv, garments)
        return self._project_out(garment_cross_attention(q, k, v, present, absent=self.absent, backend=backend))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, absent={self.absent!r}"


class KVConcatAttention(_Attention):
    """Multi-head self-attention whose keys and values also hold conditioning tokens, which ask no queries."""

    def __init__(self, width: int, heads: int, condition_width: int | None = None, *, backend: str = "auto") -> None:
        super().__init__(width, heads, backend)
        self.condition_width = width if condition_width is None else condition_width
        self.qkv = nn.Linear(width, 3 * width)
        self.condition_kv = nn.Linear(self.condition_width, 2 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, conditions: Tensor) -> Tensor:
        """x is [B, L, width] and `conditions` is [B, M, condition_width]; M may be 0."""
        check_tensor("x", x, ("B", "L", self.width))
        check_tensor("conditions", conditions, (x.shape[0], "M", self.condition_width), device=x.device)
        operands = *self._heads(self.qkv, x), *self._heads(self.condition_kv, conditions)
        return self._project_out(kv_concat_attention(*operands, backend=self.execution.backend_for("attention")))
