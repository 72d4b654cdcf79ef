"""Per-channel parameters, which may be shared by all samples or be a slice of a wider tensor."""

from torch import Tensor


def sample_stride(parameter: Tensor | None) -> int:
    """Of a [C], [1, C] or [N, C] parameter whose channels are adjacent."""
    return parameter.stride(0) if parameter is not None and parameter.dim() == 2 and parameter.shape[0] > 1 else 0
