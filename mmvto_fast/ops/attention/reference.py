"""The plain formula: the whole score matrix, every garment slot, and PyTorch's own autograd. Takes fp64 too."""

import torch
from torch import Tensor

from mmvto_fast.ops.attention.spans import check_slots, scale_or_default, unpack, zero_where_absent
from mmvto_fast.ops.dispatch import private_op


def reference_attention(
    q: Tensor, k: Tensor, v: Tensor, selection: Tensor | None = None, zeros: bool = False, scale: float | None = None
) -> Tensor:
    """Attention over the key spans that `selection` names; see `spans`."""
    present = None
    if selection is not None:
        if selection.dtype == torch.bool:
            present = selection.to(q.device)
        else:
            slots = (_checked_slots(selection, k.shape[0]) if selection.is_cpu else selection).to(q.device)
            present, k, v = slots >= 0, unpack(k, slots), unpack(v, slots)
        k, v = zero_where_absent(k, present), zero_where_absent(v, present)
        present = present[:, :, None].expand(k.shape[:3]).flatten(1)[:, None, None]
    k, v = k.flatten(1, -3), v.flatten(1, -3)

    logits = torch.einsum("bqhd,bkhd->bhqk", q * scale_or_default(scale, q), k)
    if present is not None and not zeros:
        # A sample with no garment stays unmasked: its softmax is finite and its values are all 0.
        logits = logits.masked_fill(~present & present.any(-1, keepdim=True), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v)


@private_op(fake=lambda slots, pool_size: torch.empty_like(slots))
def _checked_slots(slots: Tensor, pool_size: int) -> Tensor:
    """An op, so that the check on the values survives tracing."""
    check_slots(slots.tolist(), pool_size)
    return slots.clone()
