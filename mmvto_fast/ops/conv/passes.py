"""The forward and backward pass of a conv, alone and after a norm, for the autograd Functions to be made of.

Our own backends are launchers. Each takes contiguous [N, H, W, C] maps, none empty, and a 4-D weight; a linear layer is
a 1×1 conv on one row of pixels. Any map may have its own dtype, and `dtype` is that of the matmul's operands.

    prepare(weight, dtype)
        The weight as the next two like it, in the same shape. It is traced, so it holds PyTorch's ops only.
    forward(form, dtype, x, coefficients, weight, bias, residual, y, moments)
        y = conv(x) + bias + residual, and the [2, N, C] mean and variance of y as it is stored.
    input_gradient(form, dtype, grad_y, weight, x, coefficients, grad, sums, activated)
        With no coefficients, the gradient of the conv's input. With those of a norm of x, the gradient dz before its
        SiLU, the [N, 2, C] sums of dz and dz · (x − center), and the conv's input again.
    weight_gradient(form, dtype, grad_y, x, coefficients, grad_weight, adds)
        Writes or adds to a gradient of any dtype, contiguous or channels-last.

All but x, y, `grad_y`, `grad` and the weight may be None. Only a backend that `applies_norm` is given coefficients in
`forward`, where it activates x as it reads it. One that `rebuilds_input` is asked for `activated`, which its
`weight_gradient` then reads; any other is given coefficients there too.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.conv import int8, library, native, triton
from mmvto_fast.ops.conv.settings import Conv, conv_flops
from mmvto_fast.ops.costs import nbytes
from mmvto_fast.ops.dispatch import Family, private_op
from mmvto_fast.ops.norm.api import Norm, NormParameters, norm_forward, norm_gradients
from mmvto_fast.ops.quantize.api import from_eight_bits, select_quantizer, to_eight_bits
from mmvto_fast.ops.tensors import (
    check_tensor,
    conv_result_shape,
    for_launch,
    forward_results,
    input_gradient_results,
    is_dense,
    new_map,
    unit_strides,
)
from mmvto_fast.ops.torch_internals import has_gradient_hooks

_accumulating: list[None] = []  # not thread-local: a GPU's backward pass runs on a thread of autograd's


class _Own:
    """Gives launchers the interface of `library`, through the private ops below."""

    def __init__(self, launchers: Any) -> None:
        self.launchers, self.refusal = launchers, launchers.refusal
        self.applies_norm, self.rebuilds_input = launchers.applies_norm, launchers.rebuilds_input

    def prepare(self, conv: Conv, weight: Tensor) -> Tensor:
        return self.launchers.prepare(weight, conv.dtype)

    def forward(
        self, conv: Conv, x: Tensor, coefficients: Any, weight: Tensor, bias: Any, residual: Any, wants_moments: bool
    ) -> tuple[Tensor, Tensor | None]:
        y, moments = conv_forward(
            x, coefficients, weight, bias, residual, wants_moments, conv.form, conv.dtype, conv.backend
        )
        return y, moments if wants_moments else None

    def input_gradient(
        self, conv: Conv, grad_y: Tensor, weight: Tensor, x: Any = None, coefficients: Any = None, rebuild: bool = False
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grad, sums, activated = conv_input_gradient(grad_y, weight, x, coefficients, rebuild, conv.form, conv.backend)
        return grad, None if coefficients is None else sums, activated if rebuild else None


CONV: Family[Any] = Family(
    "conv", {"library": library, "triton": _Own(triton), "cuda": _Own(native.Cuda()), "cpu": _Own(native.Cpu())}
)


def table_form(form: str, channels: tuple[int, int]) -> str:
    """As the auto table knows a conv. A `wide` one fills the tiles of our GPU kernels."""
    return "3x3 wide" if form == "3x3" and not (channels[0] % 128 or channels[1] % 128) else form


def select_conv(
    requested: str,
    x: Tensor,
    form: str,
    channels: tuple[int, int],
    dtype: torch.dtype,
    residual: Tensor | None = None,
    insists: bool = True,
) -> str:
    """The backend for a conv on x. Unless the caller `insists`, one that `cuda` was not made for is left on `auto`."""
    misfit = _cuda_misfit(form, channels, {dtype, x.dtype, (x if residual is None else residual).dtype})
    if requested == "cuda" and not insists and (misfit or CONV.backends["cuda"].refusal(x)):
        requested = "auto"
    return CONV.select(requested, x, table_form(form, channels), dtype, {"cuda": misfit} if misfit else None)


def quantized(conv: Conv, quantize: str, requested: str, x: Tensor, weight: Tensor) -> Conv:
    """`conv` under this `quantize` mode, for an input like x. `requested` is the backend that the user named."""
    if quantize == "none":
        return conv
    backend = select_quantizer(requested, x)
    if quantize == "all" and int8.suits(conv.form, weight):
        conv = conv._replace(backend=backend, int8=True, keeps_operands=False, channels_last=True)
    return conv._replace(quantizer=backend) if torch.is_grad_enabled() else conv


def _backend(conv: Conv) -> Any:
    return int8 if conv.int8 else CONV.backends[conv.backend]


def _cuda_misfit(form: str, channels: tuple[int, int], dtypes: set[torch.dtype]) -> str | None:
    """Why `cuda` cannot serve a conv with these channels, and these dtypes among its operands and maps."""
    if form != "3x3" or channels[0] % 8 or channels[1] % 8:
        return f"it takes 3×3 convs whose channels are multiples of 8, got {form} with {channels[0]} and {channels[1]}"
    if dtypes not in ({torch.bfloat16}, {torch.float16}):
        return "it needs x and any residual in the conv's dtype, bfloat16 or float16"
    return None


@contextlib.contextmanager
def accumulating_in_place() -> Iterator[None]:
    """Within this block, our kernels add a weight's gradient straight into a `.grad` that exists and has no hooks.

    Autograd then sees no gradient for that weight, so use it round a plain `loss.backward()` only.
    """
    _accumulating.append(None)
    try:
        yield
    finally:
        _accumulating.pop()


def _gradient_to_add_to(weight: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or not _accumulating or not weight.is_leaf or has_gradient_hooks(weight):
        return None
    return weight.grad if type(weight.grad) is Tensor and is_dense(weight.grad) else None


class Kept(NamedTuple):
    """What a forward pass leaves for the backward pass, beside its arguments. Each may be None."""

    coefficients: Any = None
    activated: Any = None  # the conv's input
    prepared: Any = None  # the weight as the backend took it, or in INT8 the ranges of the conv's input


def convolve(
    conv: Conv,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    wants_moments: bool = False,
    coefficients: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`conv(x) + bias + residual`; its moments if they cost no pass; and the prepared weight if that is to be kept."""
    _check_operands(conv.form, x, weight, bias, residual)
    backend = _backend(conv)
    x, prepared = x.to(conv.dtype) if coefficients is None else x, backend.prepare(conv, weight)
    y, moments = backend.forward(conv, x, coefficients, prepared, bias, residual, wants_moments)
    return y, moments, prepared if conv.keeps_operands else None


def save_for_backward(ctx: Any, conv: Conv | None, large: Sequence[Tensor | None], *exact: Tensor | None) -> None:
    """The `large` maps or tokens are kept in 8 bits if the conv has a quantizer. Nothing else may be keeping them."""
    ctx.quantizer = conv.quantizer if conv is not None and any(ctx.needs_input_grad) else None
    if ctx.quantizer is None:
        ctx.save_for_backward(*large, *exact)
        return
    ctx.dtypes = [None if x is None else x.dtype for x in large]
    codes, grids = zip(*((None, None) if x is None else to_eight_bits(x, ctx.quantizer) for x in large), strict=True)
    ctx.save_for_backward(*codes, *grids, *exact)


def saved_tensors(ctx: Any) -> Sequence[Any]:
    """What `save_for_backward` was given, as one list."""
    saved = ctx.saved_tensors
    if ctx.quantizer is None:
        return saved
    count = len(ctx.dtypes)
    large = [
        None if codes is None else from_eight_bits(codes, grids, dtype, ctx.quantizer)
        for codes, grids, dtype in zip(saved[:count], saved[count : 2 * count], ctx.dtypes, strict=True)
    ]
    return *large, *saved[2 * count :]


def without_gradient(ctx: Any, moments: Tensor | None) -> Tensor | None:
    """Marks a Function's second result. Autograd then makes no zeros for it, nor for an unused first result."""
    ctx.set_materialize_grads(False)
    if moments is not None:
        ctx.mark_non_differentiable(moments)
    return moments


def as_operand(conv: Conv, grad_y: Tensor) -> Tensor:
    """Cast and made dense once, such as a slice from `cat`, and not by each kernel that reads it."""
    is_permuted = conv.channels_last and conv.form != "linear"  # `to` would ask whether a traced batch is empty
    grad_y = grad_y.permute(0, 2, 3, 1) if is_permuted else grad_y
    grad_y = grad_y.to(conv.dtype, memory_format=torch.contiguous_format).contiguous()
    return grad_y.permute(0, 3, 1, 2) if is_permuted else grad_y


def input_gradient(conv: Conv, grad_y: Tensor, weight: Tensor, prepared: Tensor | None = None) -> Tensor:
    backend = _backend(conv)
    grad_x, _, _ = backend.input_gradient(conv, grad_y, backend.prepare(conv, weight) if prepared is None else prepared)
    return grad_x


def weight_gradient(conv: Conv, grad_y: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    return _weight_gradient(conv, grad_y, x.to(conv.dtype), None, weight, _gradient_to_add_to(weight))


def _weight_gradient(
    conv: Conv, grad_y: Any, x: Any, coefficients: Any, weight: Tensor, held: Tensor | None
) -> Tensor | None:
    if conv.backend == "library":
        return library.weight_gradient(conv, grad_y, x, coefficients, weight, held)
    grad = new_weight_gradient(weight) if held is None else held
    if conv.int8:
        int8.weight_gradient(conv, grad_y, x, coefficients, grad, held is not None)
    else:
        conv_weight_gradient(grad_y, x, coefficients, grad, held is not None, conv.form, conv.backend)
    return grad if held is None else None


def new_weight_gradient(weight: Tensor) -> Tensor:
    """Asking for strides in a traced backward pass would make torch.compile make every gradient contiguous."""
    return empty_weight_gradient(weight) if torch.compiler.is_compiling() else _empty_like(weight)


def _empty_like(weight: Tensor) -> Tensor:
    return torch.empty_like(weight) if is_dense(weight) else weight.new_empty(weight.shape)


@private_op(fake=_empty_like)
def empty_weight_gradient(weight: Tensor) -> Tensor:
    return _empty_like(weight)


def bias_gradient(conv: Conv, grad_y: Tensor) -> Tensor:
    return grad_y.flatten(0, -2).sum(0) if conv.form == "linear" else grad_y.sum((0, 2, 3))


class NormThenConv(NamedTuple):
    """`convolve` on the SiLU of a norm."""

    norm: Norm
    parameters: NormParameters
    conv: Conv
    weight: Tensor

    def forward(
        self,
        x: Tensor,
        moments: Tensor | None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        wants_moments: bool = False,
    ) -> tuple[Tensor, Tensor | None, Kept]:
        """x's `moments` may be known."""
        conv, applies_norm = self.conv, _backend(self.conv).applies_norm
        activated, coefficients = norm_forward(x, *self.parameters, moments, *self.norm, not applies_norm)
        if conv.int8:
            _check_operands(conv.form, x, self.weight, bias, residual)
            ranged = int8.ranged(conv, x, coefficients)
            y, y_moments = int8.forward(conv, ranged, coefficients, self.weight, bias, residual, wants_moments)
            return y, y_moments, Kept(coefficients, None, ranged.ranges)
        if applies_norm:
            y, y_moments, prepared = convolve(conv, x, self.weight, bias, residual, wants_moments, coefficients)
            return y, y_moments, Kept(coefficients, None, prepared)
        activated = activated.to(conv.dtype)
        y, y_moments, prepared = convolve(conv, activated, self.weight, bias, residual, wants_moments)
        return y, y_moments, Kept(coefficients, activated if conv.keeps_operands else None, prepared)

    def backward(
        self,
        x: Tensor,
        kept: Kept,
        grad_y: Tensor,
        *,
        needs_x: bool,
        needs: Sequence[bool],
        needs_weight: bool,
        grad_residual: Tensor | None = None,
    ) -> tuple[Any, NormParameters, Tensor | None]:
        """The gradients of x, plus `grad_residual`; of the norm's parameters, as it `needs` them; and of the weight.

        The weight's comes last: a kernel on the way has x in hand, and writes the conv's input again for it.
        """
        conv, weight, coefficients = self.conv, self.weight, kept.coefficients
        backend = _backend(conv)
        rebuild = needs_weight and kept.activated is None and backend.rebuilds_input
        source: Any = x
        operand: Any = grad_y
        if conv.int8:  # each map's ranges serve two passes
            source, operand, prepared = int8.Ranged(x, kept.prepared), int8.ranged(conv, grad_y), weight
        else:
            prepared = backend.prepare(conv, weight) if kept.prepared is None else kept.prepared
        grad, sums, from_conv = backend.input_gradient(conv, operand, prepared, x, coefficients, rebuild)
        operands = self.norm, x, self.parameters, coefficients, grad
        grad_x, grads, from_norm = norm_gradients(
            *operands, needs_x, needs, grad_residual=grad_residual, sums=sums, rebuild=rebuild and from_conv is None
        )
        del operands, grad, prepared
        if not needs_weight:
            return grad_x, grads, None
        if not backend.rebuilds_input:
            held = _gradient_to_add_to(weight)
            return grad_x, grads, _weight_gradient(conv, operand, source, coefficients, weight, held)
        [activated] = [one for one in (kept.activated, from_conv, from_norm) if one is not None]
        return grad_x, grads, weight_gradient(conv, grad_y, activated, weight)


def _check_operands(form: str, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    """A module may have been given parts that do not fit, and a kernel would read past them."""
    inputs, outputs = (weight.shape[0], weight.shape[1]) if form == "up" else (weight.shape[1], weight.shape[0])
    expected = (*x.shape[:-1], inputs) if form == "linear" else ("N", inputs, "H", "W")
    check_tensor("the layer's input", x, expected, device=weight.device)
    if bias is not None:
        check_tensor("the layer's bias", bias, (outputs,), device=weight.device)
    if residual is not None:
        check_tensor("residual", residual, conv_result_shape(form, x, weight), device=weight.device)


@private_op(
    fake=lambda x, _, weight, bias, residual, wants_moments, form, dtype, backend: forward_results(
        form, dtype, x, weight, residual, wants_moments
    ),
    flops=lambda call: conv_flops(call.x, call.out_val[0], call.weight, call.form),
    traffic=lambda call: nbytes(call.residual),
)
def conv_forward(
    x: Tensor,
    coefficients: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    wants_moments: bool,
    form: str,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor]:
    y, moments = forward_results(form, dtype, x, weight, residual, wants_moments)
    if y.numel() == 0:
        return y, moments.zero_()
    form, weight, x, residual, out = for_launch(form, weight, x, residual, y)
    CONV.backends[backend].launchers.forward(
        form, dtype, x, coefficients, weight, *unit_strides(bias), residual, out, moments if wants_moments else None
    )
    return y, moments


def _input_gradient_results(
    grad_y: Tensor, weight: Tensor, x: Tensor | None, _: Any, rebuild: bool, form: str, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    grad, sums = input_gradient_results(form, grad_y, weight, x)
    return grad, sums, new_map(form, grad.shape, grad_y.dtype, grad.device) if rebuild else grad.new_empty(0)


@private_op(
    fake=_input_gradient_results,
    flops=lambda call: conv_flops(call.out_val[0], call.grad_y, call.weight, call.form),
    traffic=lambda call: nbytes(call.x, call.out_val[2]),
)
def conv_input_gradient(
    grad_y: Tensor,
    weight: Tensor,
    x: Tensor | None,
    coefficients: Tensor | None,
    rebuild: bool,
    form: str,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    grad, sums, activated = _input_gradient_results(grad_y, weight, x, coefficients, rebuild, form, backend)
    if grad.numel() == 0:
        return grad, sums.zero_(), activated
    form, weight, grad_y, x, out, rebuilt = for_launch(form, weight, grad_y, x, grad, activated if rebuild else None)
    CONV.backends[backend].launchers.input_gradient(
        form, grad_y.dtype, grad_y, weight, x, coefficients, out, None if x is None else sums, rebuilt
    )
    return grad, sums, activated


@private_op(
    fake=lambda *_: None,
    flops=lambda call: conv_flops(call.x, call.grad_y, call.grad_weight, call.form),
    mutates=("grad_weight",),
)
def conv_weight_gradient(
    grad_y: Tensor, x: Tensor, coefficients: Tensor | None, grad_weight: Tensor, adds: bool, form: str, backend: str
) -> None:
    if grad_y.numel() > 0:
        form, out, grad_y, x = for_launch(form, grad_weight, grad_y, x)
        CONV.backends[backend].launchers.weight_gradient(form, grad_y.dtype, grad_y, x, coefficients, out, adds)
    elif not adds:
        grad_weight.zero_()
