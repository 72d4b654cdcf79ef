"""The contract that every attention backend implements.

A span is Lk consecutive keys with their values. The `selection` is the caller's `present` or `slots`. Its dtype and the
shape of `k` say which spans sample b attends to:

    k                   selection       spans of sample b
    [B, Lk, H, D]       None            k[b], then k_cond[b] if given
    [B, G, Lk, H, D]    None            every k[b, g]
    [B, G, Lk, H, D]    [B, G] bool     k[b, g] where selection[b, g]
    [P, Lk, H, D]       [B, G] integer  k[selection[b, g]] where that index is not -1

With `zeros`, each absent span counts as Lk keys and values of 0. Those n keys add n·exp(0) to the softmax's denominator
and nothing to its numerator, so a backend attends to the present spans only and finishes with

    lse' = logaddexp(lse, log n)        out' = out · exp(lse − lse')

The forward pass returns out' and the fp32 [B, H, Lq] lse'. A flash backward pass rebuilds each weight as
exp(logit − lse') and needs only sum(grad_out · out') besides, so it returns the right gradients from those two with no
further change. A sample with no keys at all has out' = 0 and lse' = −inf.

Results and gradients have the strides that `strides.empty_as` gives them.
"""

import itertools
from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor

Absent = Literal["masked", "zeros"]
# q, k, v, k_cond, v_cond, selection
Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]


def counts_as_zeros(absent: str) -> bool:
    if absent not in ("masked", "zeros"):
        raise ValueError(f'absent must be "masked" or "zeros", got {absent!r}')
    return absent == "zeros"


def pack_present(present: Tensor, *slotted: Tensor) -> tuple[Tensor, ...]:
    """The slots, on the CPU; then each [B, G, ...] tensor as a pool, [P, ...], of its present garments in order."""
    pools = [x.flatten(0, 1) for x in slotted]
    if torch.compiler.is_compiling():  # P is then a size that depends on data, and one graph serves them all
        flat = present.cpu().flatten()
        slots, index = torch.where(flat, flat.cumsum(0) - 1, -1), flat.nonzero()[:, 0]
    else:
        worn = [slot for slot, is_present in enumerate(itertools.chain(*present.tolist())) if is_present]
        places = {slot: index for index, slot in enumerate(worn)}
        every = [places.get(slot, -1) for slot in range(present.numel())]
        slots, index = (torch.tensor(values, dtype=torch.int64, device="cpu") for values in (every, worn))
        if len(worn) == present.numel():
            return slots.view(present.shape), *pools
    index = index.to(pools[0].device, non_blocking=True)
    return slots.view(present.shape), *(pool.index_select(0, index) for pool in pools)


def zero_where_absent(garments: Tensor, present: Tensor) -> Tensor:
    """For [B, G, ...] garments. Selected rather than multiplied, because an absent garment may hold NaN."""
    present = present.to(garments.device, non_blocking=True)
    return torch.where(present.view(*present.shape, *[1] * (garments.dim() - 2)), garments, 0)


def unpack(pool: Tensor, slots: Tensor) -> Tensor:
    """[P, ...] to [B, G, ...]. Zeros go first, for slot -1, so an empty pool is no special case."""
    return torch.cat([pool.new_zeros(1, *pool.shape[1:]), pool])[slots.to(pool.device, non_blocking=True) + 1]


def scale_or_default(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


def check_slots(rows: Iterable[Iterable[int]], pool_size: int) -> None:
    for row in rows:
        for slot in row:
            if not -1 <= slot < pool_size:
                raise ValueError(f"slots must hold -1 or the index of one of the {pool_size} garments in k, got {slot}")


def check_host_slots(inputs: Inputs) -> None:
    """For a kernel that reads `slots` itself. Those on the GPU are left unread, since that would synchronise."""
    _, k, _, _, _, selection = inputs
    if selection is not None and selection.is_cpu and selection.dtype != torch.bool:
        check_slots(selection.tolist(), k.shape[0])
