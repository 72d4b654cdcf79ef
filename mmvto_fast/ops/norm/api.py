"""GroupNorm, FiLM and SiLU in one op: its checks, its autograd Function and the private ops that launch a backend."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.costs import nbytes
from mmvto_fast.ops.dispatch import Family, distinct, first_derivative_only, private_op
from mmvto_fast.ops.norm import native, triton
from mmvto_fast.ops.norm.reference import film_group_norm_formula
from mmvto_fast.ops.tensors import check_tensor, dense_map, in_format_of, unit_strides

# A backend has `forward` and `backward`, with the signatures of those in `native`, and `add` or None.
NORM: Family[Any] = Family("norm", {"triton": triton, "cuda": native.CUDA, "cpu": native.CPU})
_COEFFICIENT_ROWS = 5  # see csrc/norm/math.h


class Norm(NamedTuple):
    groups: int
    eps: float
    backend: str
    silu: bool = True


class NormParameters(NamedTuple):
    """Each is [C], [1, C], [N, C] or None. The same fields hold their gradients, or whether those are needed."""

    weight: Any = None
    bias: Any = None
    scale: Any = None
    shift: Any = None
    pre_bias: Any = None


def film_group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    pre_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: Literal["silu"] | None = "silu",
    backend: str = "auto",
) -> Tensor:
    """`activation(group_norm(x + pre_bias, num_groups, weight, bias, eps) * (1 + scale) + shift)`.

    The result has x's dtype and memory format, under autocast too. Only x and [N, C] statistics are saved for backward.

    Args:
        x: [N, C, *spatial] in fp32, bf16 or fp16. Channels-last and contiguous maps are read in place.
        weight, bias: [C], in any of those dtypes.
        scale, shift, pre_bias: [N, C], [1, C] or [C], with or without trailing 1s.
        backend: "auto", "reference", "triton", "cuda" or "cpu".
    """
    check_tensor("x", x)
    if x.dim() < 2 or x.shape[1] == 0:
        raise ValueError(f"x must have shape [N, C, *spatial] with C of 1 or more, got {list(x.shape)}")
    check_activation(activation)
    given = checked_parameters(x, x.shape[1], num_groups, eps, NormParameters(weight, bias, scale, shift, pre_bias))
    backend = NORM.select(backend, x)
    if backend != "reference":
        return FiLMGroupNorm.apply(x, *distinct(given), Norm(num_groups, eps, backend, activation == "silu"))
    # In fp32, because a rounded `x + pre_bias` would lose digits that the kernels keep; and contiguous, because
    # PyTorch's channels-last CPU kernel loses the variance of data far from 0.
    operands = x.float().contiguous(), num_groups, weight, bias, scale, shift
    y = film_group_norm_formula(*operands, pre_bias=pre_bias, eps=eps, activation=activation)
    return in_format_of(y, dense_map(x)[0])


def check_activation(activation: object) -> None:
    if activation not in ("silu", None):
        raise ValueError(f"activation must be 'silu' or None, got {activation!r}")


def checked_parameters(x: Tensor, channels: int, groups: int, eps: float, given: NormParameters) -> NormParameters:
    """For a norm of x's samples with this many channels. Trailing 1s are dropped."""
    if not isinstance(groups, int | torch.SymInt) or groups < 1 or channels % groups:
        raise ValueError(f"num_groups must be a positive integer that divides x's {channels} channels, got {groups!r}")
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    samples, device = x.shape[0], x.device
    for name, affine in (("weight", given.weight), ("bias", given.bias)):
        if affine is not None:
            check_tensor(name, affine, (channels,), device=device)

    def per_sample(name: str, value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        check_tensor(name, value, device=device)
        shape = tuple(value.shape)
        for leading in ((samples, channels), (1, channels), (channels,)):
            if len(shape) >= len(leading) and shape == leading + (1,) * (len(shape) - len(leading)):
                return value if len(shape) == len(leading) else value.view(leading)
        raise ValueError(
            f"{name} must have shape [{samples}, {channels}], [1, {channels}] or [{channels}], "
            f"with or without trailing 1s, got {list(shape)}"
        )

    film = per_sample("scale", given.scale), per_sample("shift", given.shift)
    return NormParameters(given.weight, given.bias, *film, per_sample("pre_bias", given.pre_bias))


class FiLMGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any, pre_bias: Any, norm: Norm
    ) -> Tensor:
        y, coefficients = norm_forward(x, weight, bias, scale, shift, pre_bias, None, *norm, True)
        ctx.save_for_backward(x, coefficients, weight, bias, scale, shift, pre_bias)
        ctx.norm = norm
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("film_group_norm")
        x, coefficients, *parameters = ctx.saved_tensors
        needs_x, *needs, _ = ctx.needs_input_grad
        grad_x, grads, _ = norm_gradients(ctx.norm, x, parameters, coefficients, grad_y, needs_x, needs)
        return grad_x, *grads, None


def norm_gradients(
    norm: Norm,
    x: Tensor,
    parameters: Sequence[Any],
    coefficients: Tensor,
    grad_y: Tensor,
    needs_x: bool,
    needs: Sequence[bool],
    *,
    grad_residual: Tensor | None = None,
    sums: Tensor | None = None,
    rebuild: bool = False,
) -> tuple[Tensor | None, NormParameters, Tensor | None]:
    """The gradients of x and of the parameters, and y again if told to `rebuild`; None for each that is not needed.

    `grad_residual` is added to x's gradient. If a conv has gathered the [N, 2, C] `sums`, `grad_y` is that conv's dz,
    the gradient before the SiLU. x's gradient then takes its place, and y cannot be rebuilt.
    """
    operands: Any = x, *parameters, coefficients, grad_y, grad_residual
    if sums is None:
        wanted = [rebuild, needs_x, *needs]
        results = iter(norm_backward(*operands, norm.groups, norm.backend, norm.silu, wanted))  # type: ignore[call-arg]
        y, grad_x, *grads = (next(results) if want else None for want in wanted)
        return grad_x, NormParameters(*grads), y
    five = norm_backward_from_sums(*operands, sums, norm.groups, norm.backend, [needs_x, *needs])  # type: ignore[call-arg]
    grads = [grad if need else None for grad, need in zip(five, needs, strict=True)]
    return grad_y if needs_x else None, NormParameters(*grads), None


def add_with_moments(x: Tensor, other: Tensor, bias: Tensor | None, backend: str) -> tuple[Tensor, Tensor | None]:
    """`x + other + bias` in x's dtype and format, and the sum's moments where the backend can gather them meanwhile."""
    if backend != "reference" and NORM.backends[backend].add is not None:
        return add_forward(x, other, bias, backend)
    total = x + other
    return total if bias is None else total.add_(bias[:, None, None]), None


def new_statistics(x: Tensor, rows: int) -> Tensor:
    """fp32 [rows, N, C]: each channel's coefficients, or its mean and variance."""
    return x.new_empty((rows, x.shape[0], x.shape[1]), dtype=torch.float32)


def _forward_results(x: Tensor, writes_y: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x) if writes_y else x.new_empty(0), new_statistics(x, _COEFFICIENT_ROWS)


@private_op(
    fake=lambda x, *rest: _forward_results(dense_map(x)[0], rest[-1]),
    traffic=lambda call: nbytes(call.x) * ((call.moments is None) + 2 * call.writes_y),
)
def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    pre_bias: Tensor | None,
    moments: Tensor | None,
    groups: int,
    eps: float,
    backend: str,
    silu: bool,
    writes_y: bool,
) -> tuple[Tensor, Tensor]:
    """y, and the coefficients that give y from x. Known `moments` of x spare a pass over it."""
    x, channels_last = dense_map(x)
    y, coefficients = _forward_results(x, writes_y)
    if x.numel() == 0:
        return y, coefficients.zero_()
    parameters, out = unit_strides(weight, bias, scale, shift, pre_bias), y if writes_y else None
    NORM.backends[backend].forward(x, channels_last, groups, parameters, silu, eps, moments, out, coefficients)
    return y, coefficients


def _fake_gradients(parameters: Sequence[Any], needs: Sequence[bool]) -> list[Tensor]:
    return [parameter.new_empty(parameter.shape) for parameter, need in zip(parameters, needs, strict=True) if need]


def _fake_backward(x: Tensor, *rest: Any) -> list[Tensor]:
    parameters, (rebuilds, needs_x, *needs) = rest[:5], rest[-1]
    return [torch.empty_like(dense_map(x)[0]) for _ in range(rebuilds + needs_x)] + _fake_gradients(parameters, needs)


def _input_gradient_traffic(call: Any) -> int:
    return nbytes(call.x) * (3 + (call.grad_residual is not None))


@private_op(
    fake=_fake_backward,
    traffic=lambda call: nbytes(call.x) * (2 + call.wanted[0]) + call.wanted[1] * _input_gradient_traffic(call),
)
def norm_backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    pre_bias: Tensor | None,
    coefficients: Tensor,
    grad_y: Tensor,
    grad_residual: Tensor | None,
    groups: int,
    backend: str,
    silu: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """Of y, x's gradient and the five parameters' gradients, those that are `wanted`."""
    x, (rebuilds, needs_x, *needs) = dense_map(x)[0], wanted
    y, grad_x = (torch.empty_like(x) if want else None for want in (rebuilds, needs_x))
    norm, parameters = Norm(groups, 0, backend, silu), (weight, bias, scale, shift, pre_bias)
    grads = _launch_backward(norm, x, parameters, needs, coefficients, grad_y, grad_residual, None, grad_x, y)
    return [tensor for tensor in (y, grad_x) if tensor is not None] + grads


def _padded(grads: list[Tensor], needs: Sequence[bool], like: Tensor) -> Any:
    """With an empty tensor for each that is not needed. The compiler takes no list from an op that mutates."""
    return tuple(grads.pop(0) if need else like.new_empty(0) for need in needs)


@private_op(
    fake=lambda x, *rest: _padded(_fake_gradients(rest[:5], rest[-1][1:]), rest[-1][1:], x),
    traffic=lambda call: call.wanted[0] * _input_gradient_traffic(call),
    mutates=("dz",),
)
def norm_backward_from_sums(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    pre_bias: Tensor | None,
    coefficients: Tensor,
    dz: Tensor,
    grad_residual: Tensor | None,
    sums: Tensor,
    groups: int,
    backend: str,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Of the gradients that are `wanted`, x's is written over the dense `dz`, and the parameters' are returned."""
    norm, parameters = Norm(groups, 0, backend, False), (weight, bias, scale, shift, pre_bias)
    x, grad_x, needs = in_format_of(x, dz), dz if wanted[0] else None, wanted[1:]
    grads = _launch_backward(norm, x, parameters, needs, coefficients, dz, grad_residual, sums, grad_x, None)
    return _padded(grads, needs, x)


def _launch_backward(
    norm: Norm,
    x: Tensor,
    parameters: Sequence[Any],
    needs: Sequence[bool],
    coefficients: Tensor,
    grad_y: Tensor,
    grad_residual: Tensor | None,
    sums: Tensor | None,
    grad_x: Tensor | None,
    y: Tensor | None,
) -> list[Tensor]:
    parameters = unit_strides(*parameters)
    rows = [_new_gradient_rows(p, x) if need else None for p, need in zip(parameters, needs, strict=True)]
    if x.numel() > 0:
        grad_residual = None if grad_residual is None or grad_x is None else in_format_of(grad_residual, x)
        maps = in_format_of(grad_y, x), grad_residual, sums, grad_x, y
        launch = NORM.backends[norm.backend].backward
        launch(x, dense_map(x)[1], norm.groups, parameters, norm.silu, coefficients, *maps, rows)
    return [
        row if row.shape == p.shape else row.sum_to_size(p.shape).to(p.dtype)
        for row, p in zip(rows, parameters, strict=True)
        if row is not None
    ]


def _new_gradient_rows(parameter: Tensor, x: Tensor) -> Tensor:
    """Room for one row of gradient for each sample: the gradient itself, unless several samples share the parameter."""
    samples, channels = x.shape[:2]
    if x.numel() == 0:
        return parameter.new_zeros(parameter.shape)
    if parameter.numel() == samples * channels:
        return parameter.new_empty(parameter.shape)
    return parameter.new_empty((samples, channels), dtype=torch.float32)


@private_op(fake=lambda x, *_: (torch.empty_like(dense_map(x)[0]), new_statistics(x, 2)))
def add_forward(x: Tensor, other: Tensor, bias: Tensor | None, backend: str) -> tuple[Tensor, Tensor]:
    x, channels_last = dense_map(x)
    total, moments = torch.empty_like(x), new_statistics(x, 2)
    if x.numel() == 0:
        return total, moments.zero_()
    NORM.backends[backend].add(x, channels_last, in_format_of(other, x), *unit_strides(bias), total, moments)
    return total, moments
