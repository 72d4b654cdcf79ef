"""The token ops in plain PyTorch: their formulas, and the `reference` backend's launchers, which serve any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def adaln_formula(x: Tensor, scale: Tensor, shift: Tensor, eps: float = EPS) -> Tensor:
    """For [B, L, W] tokens, and a [B, W] scale and shift."""
    return F.layer_norm(x, x.shape[2:], eps=eps) * (1 + scale[:, None]) + shift[:, None]


def split_heads_formula(
    packed: Tensor, extra: Tensor | None, log_gain: Tensor | None, eps: float = EPS
) -> tuple[Tensor, ...]:
    """Unpack [B, L, parts, H, D] into (q), (k, v) or (q, k, v).

    q and k are RMS-normalised, and q is multiplied by `exp(log_gain)`, [H], which is given exactly when q is a part.
    `extra`, [B, M, 2, H, D], holds M more keys and values to put after those of `packed`.
    """
    parts, size, results = packed.unbind(2), packed.shape[4:], []
    if log_gain is not None:
        results.append(F.rms_norm(parts[0], size, eps=eps) * log_gain.exp().to(packed.dtype)[:, None])
    if len(parts) > 1:
        k, v = parts[-2:]
        if extra is not None:
            k, v = (torch.cat(pair, 1) for pair in zip((k, v), extra.unbind(2), strict=True))
        results += [F.rms_norm(k, size, eps=eps), v]
    return tuple(results)


def gelu(x: Tensor, grad_y: Tensor | None, y: Tensor | None, grad_x: Tensor | None) -> None:
    if y is not None:
        torch.ops.aten.gelu.out(x, approximate="tanh", out=y)
    if grad_x is not None:
        torch.ops.aten.gelu_backward.grad_input(grad_y, x, approximate="tanh", grad_input=grad_x)


def _per_token(modulation: list[Tensor | None]) -> list[Tensor]:
    return [row.float()[:, None] for row in modulation if row is not None]


def adaln_forward(
    x: Tensor, branch: Tensor | None, modulation: list[Tensor | None], eps: float, stream: Tensor | None, y: Tensor
) -> None:
    *gate, scale, shift = _per_token(modulation)
    if branch is not None and stream is not None:
        x = torch.addcmul(x, gate[0], branch, out=stream)
    width = x.shape[2]
    torch.addcmul(shift, F.layer_norm(x.float(), (width,), eps=eps), 1 + scale, out=y[..., :width])


def adaln_backward(
    stream: Tensor,
    branch: Tensor | None,
    modulation: list[Tensor | None],
    eps: float,
    grad_y: Tensor,
    grad_stream: Tensor | None,
    grad_x: Tensor,
    grad_branch: Tensor | None,
    y: Tensor | None,
) -> Tensor:
    *gate, scale, shift = _per_token(modulation)
    width = stream.shape[2]
    values, dy = stream.float(), grad_y[..., :width].float()
    normalized, mean, rstd = torch.native_layer_norm(values, (width,), None, None, eps)
    if y is not None:
        torch.addcmul(shift, normalized, 1 + scale, out=y[..., :width])
    dx = torch.ops.aten.native_layer_norm_backward(
        dy * (1 + scale), values, (width,), mean, rstd, None, None, (True, False, False)
    )[0]
    if grad_stream is not None:
        dx += grad_stream
    grad_x.copy_(dx)
    grad_shift = dy.sum(1)
    grad_gate = torch.zeros_like(grad_shift) if branch is None else (dx * branch).sum(1)
    if grad_branch is not None:
        torch.mul(dx, gate[0], out=grad_branch)
    return torch.stack([grad_gate, normalized.mul_(dy).sum(1), grad_shift], 1)


def _gain(log_gain: Tensor | None) -> Tensor | float:
    return 1.0 if log_gain is None else log_gain.float().exp()


def head_norm_forward(x: Tensor, log_gain: Tensor | None, eps: float, out: Tensor, rstds: Tensor) -> None:
    torch.rsqrt(x.float().square().mean(3) + eps, out=rstds)
    torch.mul(x, (rstds * _gain(log_gain))[..., None], out=out)


def head_norm_backward(
    out: Tensor, rstds: Tensor, log_gain: Tensor | None, grad_out: Tensor, grad_x: Tensor, dots: Tensor | None
) -> None:
    gain, grad = _gain(log_gain), grad_out.float()
    dot = (grad * out).sum(3)
    if dots is not None:
        dots.copy_(dot)
    pull = -rstds * dot / (gain * out.shape[3])
    torch.addcmul(grad * (rstds * gain)[..., None], out, pull[..., None], out=grad_x)
