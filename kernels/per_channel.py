"""Per-channel parameters, which may be shared by all samples or be a slice of a wider tensor."""

from torch import Tensor


def sample_stride(table: Tensor | None) -> int:
    """Of a [C], [1, C] or [N, C] parameter whose channels are adjacent."""
    return table.stride(0) if table is not None and table.dim() == 2 and table.shape[0] > 1 else 0
