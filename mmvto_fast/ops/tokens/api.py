"""adaLN or GELU with the linear layer after it, and the q/k norms. None keeps its own result for the backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmvto_fast.ops.conv import passes
from mmvto_fast.ops.conv.settings import Conv
from mmvto_fast.ops.costs import nbytes
from mmvto_fast.ops.dispatch import Family, distinct, first_derivative_only, inputs_of, private_op
from mmvto_fast.ops.tensors import check_tensor, unit_stride, unit_strides
from mmvto_fast.ops.tokens import cpu, reference, triton
from mmvto_fast.ops.tokens.reference import EPS, adaln_formula, split_heads_formula

# A backend has the five launchers of `reference`.
TOKENS: Family[Any] = Family("tokens", {"reference": reference, "cpu": cpu, "triton": triton})


def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = EPS,
    backend: str = "auto",
) -> Any:
    """`layer_norm(x) * (1 + scale) + shift`, in x's dtype. Of the tokens, only x is saved for backward.

    With a `branch` and its `gate`, the same pass first makes `stream = x + gate * branch`, and normalises that. It then
    returns `(y, stream)`, and saves the stream and the branch.

    Args:
        x, branch: [B, L, W] in fp32, bf16 or fp16.
        scale, shift, gate: [B, W], [B, 1, W], or either with 1 in place of B, or [W].
        backend: "auto", "reference", "triton" or "cpu".
    """
    check_tensor("x", x, ("B", "L", "W"))
    _check_eps(eps)
    if (branch is None) != (gate is None):
        raise ValueError("give both branch and gate, or neither")
    if branch is not None:
        check_tensor("branch", branch, x.shape, device=x.device)
    gate, scale, shift = _as_rows("gate", gate, x), _as_rows("scale", scale, x), _as_rows("shift", shift, x)
    if (backend := TOKENS.select(backend, x)) == "reference":
        stream = x if branch is None else (x + gate[:, None].float() * branch).to(x.dtype)
        y = adaln_formula(stream.float(), scale.float(), shift.float(), eps).to(x.dtype)
    else:
        y, stream = AdaLNLinear.apply(*distinct((x, branch, gate, scale, shift)), None, None, None, None, backend, eps)
    return y if branch is None else (y, stream)


def qk_norm(x: Tensor, log_gain: Tensor | None = None, *, eps: float = EPS, backend: str = "auto") -> Tensor:
    """`rms_norm(x) * exp(log_gain)` on each head, in x's dtype. It saves its result, which attention keeps anyway.

    Args:
        x: queries or keys, [B, L, H, D]. A view of a fused projection is read in place.
        log_gain: [H], or None for no gain.
        backend: "auto", "reference", "triton" or "cpu".
    """
    check_tensor("x", x, ("B", "L", "H", "D"))
    _check_eps(eps)
    log_gain = x.new_zeros(x.shape[2]) if log_gain is None else log_gain
    check_tensor("log_gain", log_gain, x.shape[2:3], device=x.device)
    if (backend := TOKENS.select(backend, x)) == "reference":
        return split_heads_formula(x.float()[:, :, None], None, log_gain.float(), eps)[0].to(x.dtype)
    return SplitHeads.apply(x[:, :, None], None, log_gain, backend, eps)[0]


def _check_eps(eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")


def _as_rows(name: str, value: Tensor | None, x: Tensor) -> Any:
    if value is None and name == "gate":
        return None
    check_tensor(name, value, device=x.device)
    assert value is not None
    rows = value[None] if value.dim() == 1 else value[:, 0] if value.dim() == 3 and value.shape[1] == 1 else value
    if rows.dim() != 2 or rows.shape[1] != x.shape[2] or (rows.shape[0] != 1 and rows.shape[0] != x.shape[0]):
        samples, _, width = x.shape
        raise ValueError(
            f"{name} must have shape [{samples}, {width}] or [{samples}, 1, {width}], got {list(value.shape)}"
        )
    return rows


class AdaLNLinear(torch.autograd.Function):
    """stream = x + gate * branch
    y      = linear(cat([adaln_formula(stream, scale, shift), appended], 2))

    Returns y and the stream, whose gradient adaLN's backward kernel then adds. `branch` and `gate`, `appended`, and
    the linear layer may be None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        gate: Tensor | None,
        scale: Tensor,
        shift: Tensor,
        appended: Tensor | None,
        weight: Any,
        bias: Tensor | None,
        linear: Conv | None,
        backend: str,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        y, stream = adaln_forward(x, branch, gate, scale, shift, appended, backend, eps)
        stream, normalized, prepared = x if branch is None else stream, None, None
        if linear is not None:
            normalized = y if linear.keeps_operands else None
            y, _, prepared = passes.convolve(linear, y, weight, bias)
        passes.save_for_backward(
            ctx, linear, (stream, branch, normalized), gate, scale, shift, appended, weight, prepared
        )
        ctx.set_materialize_grads(False)
        ctx.linear, ctx.backend, ctx.eps = linear, backend, eps
        return y, stream.view_as(stream)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_stream: Tensor | None) -> tuple[Any, ...]:
        first_derivative_only("the fused model")
        stream, branch, normalized, gate, scale, shift, appended, weight, prepared = passes.saved_tensors(ctx)
        linear, needs, width = ctx.linear, _AdaLNInputs(*ctx.needs_input_grad), stream.shape[2]
        if grad_y is None:
            joined_width = width + (0 if appended is None else appended.shape[2])
            grad_y = stream.new_zeros((*stream.shape[:2], joined_width if linear is None else weight.shape[0]))
        grad_y = grad_y if linear is None else passes.as_operand(linear, grad_y)
        grad = grad_y if linear is None else passes.input_gradient(linear, grad_y, weight, prepared)
        rebuild = needs.weight and normalized is None
        grad_x, grad_branch, grad_modulation, rebuilt = adaln_backward(
            stream, branch, gate, scale, shift, appended, grad, grad_stream, rebuild, ctx.backend, ctx.eps
        )
        grad_gate, grad_scale, grad_shift = grad_modulation.to(scale.dtype).unbind(1)
        grad_appended = grad[..., width:] if needs.appended else None
        del grad
        grads = _AdaLNInputs(
            x=grad_x,
            branch=grad_branch if needs.branch else None,
            gate=grad_gate if needs.gate else None,
            scale=grad_scale,
            shift=grad_shift,
            appended=grad_appended,
            weight=passes.weight_gradient(linear, grad_y, rebuilt if rebuild else normalized, weight)
            if needs.weight
            else None,
            bias=passes.bias_gradient(linear, grad_y) if needs.bias else None,
        )
        return tuple(grads)


_AdaLNInputs = inputs_of(AdaLNLinear)


class GeluLinear(torch.autograd.Function):
    """`linear(gelu(x))`, with the tanh approximation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, linear: Conv, backend: str) -> Tensor:
        activated, _ = gelu(x, None, True, backend)
        y, _, prepared = passes.convolve(linear, activated, weight, bias)
        passes.save_for_backward(ctx, linear, (x, activated if linear.keeps_operands else None), weight, prepared)
        ctx.linear, ctx.backend = linear, backend
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("the fused model")
        (x, activated, weight, prepared), linear = passes.saved_tensors(ctx), ctx.linear
        needs_x, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        grad_y, rebuild = passes.as_operand(linear, grad_y), needs_weight and activated is None
        grad = passes.input_gradient(linear, grad_y, weight, prepared) if needs_x else None
        rebuilt, grad_x = gelu(x, grad, rebuild, ctx.backend)
        del grad
        activated = rebuilt if rebuild else activated
        grad_weight = passes.weight_gradient(linear, grad_y, activated, weight) if needs_weight else None
        grad_bias = passes.bias_gradient(linear, grad_y) if needs_bias else None
        return grad_x if needs_x else None, grad_weight, grad_bias, None, None


class SplitHeads(torch.autograd.Function):
    """`split_heads_formula`. It keeps q and k, which attention keeps anyway, instead of the projection."""

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, extra: Tensor | None, log_gain: Tensor | None, backend: str, eps: float
    ) -> Any:
        heads, v = split_heads(packed, extra, log_gain, backend, eps)
        ctx.save_for_backward(log_gain, *heads)
        ctx.backend = backend
        return tuple(part for part in (heads.q, heads.k, v) if part is not None)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_derivative_only("the fused model")
        log_gain, *heads = ctx.saved_tensors
        _, needs_extra, needs_gain, *_ = ctx.needs_input_grad
        grad_packed, grad_extra, grad_gain = heads_backward(log_gain, *heads, list(grads), ctx.backend)  # type: ignore[call-arg]
        return grad_packed, grad_extra if needs_extra else None, grad_gain if needs_gain else None, None, None


class Heads(NamedTuple):
    """Normalised q and k, and the reciprocal RMS that each row had. Each is None if it is not a part."""

    q: Any
    k: Any
    q_rstd: Any
    k_rstd: Any
    extra_rstd: Any


def split_heads(
    packed: Tensor, extra: Tensor | None, log_gain: Tensor | None, backend: str, eps: float = EPS
) -> tuple[Heads, Any]:
    """The heads, and v, which is a view of `packed` unless there are `extra` tokens."""
    *results, v = heads_forward(packed, extra, log_gain, backend, eps)
    has_q, has_kv, has_extra = log_gain is not None, packed.shape[2] > 1, extra is not None
    heads = Heads(
        *(x if has else None for x, has in zip(results, (has_q, has_kv, has_q, has_kv, has_extra), strict=True))
    )
    return heads, v if has_extra else packed[:, :, -1] if has_kv else None


# The private ops return an empty tensor for a result that is not asked for.


def _new_normalized(x: Tensor, appended: Tensor | None) -> Tensor:
    """Room for adaLN's result, with `appended` already in its place."""
    samples, tokens, width = x.shape
    if appended is None:
        return x.new_empty(x.shape)
    y = x.new_empty((samples, tokens, width + appended.shape[2]))
    y[..., width:] = appended
    return y


def _new_like(x: Tensor, wanted: bool) -> Tensor:
    return x.new_empty(x.shape if wanted else (0,))


def _dense(tensor: Tensor | None, like: Tensor) -> Tensor | None:
    return None if tensor is None else tensor.to(like.dtype).contiguous()


def _adaln_results(
    x: Tensor, branch: Any, gate: Any, scale: Any, shift: Any, appended: Any, *_: Any
) -> tuple[Tensor, Tensor]:
    return _new_normalized(x, appended), _new_like(x, branch is not None)


@private_op(fake=_adaln_results)
def adaln_forward(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    appended: Tensor | None,
    backend: str,
    eps: float,
) -> tuple[Tensor, Tensor]:
    for name, row in (("gate", gate), ("scale", scale), ("shift", shift)):
        if row is not None:  # one row may serve every sample
            check_tensor(f"adaLN's {name}", row, (1 if len(row) == 1 else len(x), x.shape[2]), device=x.device)
    if branch is not None:
        check_tensor("the residual branch", branch, x.shape, device=x.device)
    y, stream = _adaln_results(x, branch, gate, scale, shift, appended, backend)
    if x.numel() > 0:
        operands = x.contiguous(), _dense(branch, x), unit_strides(gate, scale, shift), eps
        TOKENS.backends[backend].adaln_forward(*operands, None if branch is None else stream, y)
    return y, stream


def _adaln_gradients(
    stream: Tensor, branch: Any, appended: Any, rebuild: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_modulation = stream.new_empty((stream.shape[0], 3, stream.shape[2]), dtype=torch.float32)
    y = _new_normalized(stream, appended) if rebuild else stream.new_empty(0)
    return stream.new_empty(stream.shape), _new_like(stream, branch is not None), grad_modulation, y


@private_op(
    fake=lambda stream, branch, gate, scale, shift, appended, grad_y, grad_stream, rebuild, *_: _adaln_gradients(
        stream, branch, appended, rebuild
    )
)
def adaln_backward(
    stream: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    appended: Tensor | None,
    grad_y: Tensor,
    grad_stream: Tensor | None,
    rebuild: bool,
    backend: str,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x and the branch; those of gate, scale and shift as [B, 3, W]; and y again."""
    grad_x, grad_branch, grad_modulation, y = _adaln_gradients(stream, branch, appended, rebuild)
    if stream.numel() == 0:
        return grad_x, grad_branch, grad_modulation.zero_(), y
    operands = stream.contiguous(), _dense(branch, stream), unit_strides(gate, scale, shift), eps
    results = grad_x, None if branch is None else grad_branch, y if rebuild else None
    launch = TOKENS.backends[backend].adaln_backward
    grad_modulation = launch(*operands, _dense(grad_y, stream), _dense(grad_stream, stream), *results)
    return grad_x, grad_branch, grad_modulation, y


def _gelu_results(x: Tensor, grad_y: Tensor | None, writes_y: bool, _: str) -> tuple[Tensor, Tensor]:
    return _new_like(x, writes_y), _new_like(x, grad_y is not None)


@private_op(fake=_gelu_results)
def gelu(x: Tensor, grad_y: Tensor | None, writes_y: bool, backend: str) -> tuple[Tensor, Tensor]:
    """GELU of x, and x's gradient if `grad_y` is given."""
    y, grad_x = _gelu_results(x, grad_y, writes_y, backend)
    if y.numel() + grad_x.numel() > 0:
        results = y if writes_y else None, None if grad_y is None else grad_x
        TOKENS.backends[backend].gelu(x.contiguous(), _dense(grad_y, x), *results)
    return y, grad_x


def _heads_results(packed: Tensor, extra: Tensor | None, log_gain: Tensor | None, *_: Any) -> list[Tensor]:
    samples, tokens, parts, heads, size = packed.shape
    queries, keys, more = (
        0 if log_gain is None else tokens,
        tokens if parts > 1 else 0,
        0 if extra is None else extra.shape[1],
    )
    q, k, v = (
        packed.new_empty((samples, n, heads, size)) for n in (queries, keys + more, 0 if extra is None else keys + more)
    )
    return [q, k, *(packed.new_empty((samples, n, heads), dtype=torch.float32) for n in (queries, keys, more)), v]


@private_op(fake=_heads_results, traffic=lambda call: 2 * nbytes(*call.out_val))
def heads_forward(
    packed: Tensor, extra: Tensor | None, log_gain: Tensor | None, backend: str, eps: float
) -> list[Tensor]:
    """The fields of `Heads`, then v."""
    if log_gain is not None:
        check_tensor("log_gain", log_gain, packed.shape[3:4], device=packed.device)
    if extra is not None:
        check_tensor("the extra tokens", extra, (len(packed), "M", 2, *packed.shape[3:]), [packed.dtype], packed.device)
    q, k, q_rstd, k_rstd, extra_rstd, v = results = _heads_results(packed, extra, log_gain, backend)
    packed, tokens, normalize = unit_stride(packed), packed.shape[1], TOKENS.backends[backend].head_norm_forward
    if log_gain is not None and q.numel() > 0:
        normalize(packed[:, :, 0], log_gain.contiguous(), eps, q, q_rstd)
    if k_rstd.numel() > 0:
        normalize(packed[:, :, -2], None, eps, k[:, :tokens], k_rstd)
    if extra is not None:
        v[:, :tokens], v[:, tokens:] = packed[:, :, -1], extra[:, :, 1]
        if extra.numel() > 0:
            normalize(unit_stride(extra)[:, :, 0], None, eps, k[:, tokens:], extra_rstd)
    return results


def _heads_gradients(
    log_gain: Any, q: Any, k: Any, q_rstd: Any, k_rstd: Any, extra_rstd: Any, grads: list[Tensor], _: str
) -> tuple[Tensor, Tensor, Tensor]:
    like, (samples, tokens, heads) = grads[0], (k_rstd if q is None else q_rstd).shape
    grad_packed = like.new_empty((samples, tokens, len(grads), heads, like.shape[3]))
    grad_extra = like.new_empty((samples, 0 if extra_rstd is None else extra_rstd.shape[1], 2, heads, like.shape[3]))
    return grad_packed, grad_extra, like.new_empty(0) if log_gain is None else log_gain.new_empty(heads)


@private_op(fake=_heads_gradients)
def heads_backward(
    log_gain: Tensor | None,
    q: Tensor | None,
    k: Tensor | None,
    q_rstd: Tensor | None,
    k_rstd: Tensor | None,
    extra_rstd: Tensor | None,
    grads: list[Tensor],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradients of (q), (k, v) or (q, k, v), those of `packed`, `extra` and `log_gain`."""
    grad_packed, grad_extra, grad_gain = _heads_gradients(log_gain, q, k, q_rstd, k_rstd, extra_rstd, grads, backend)
    tokens, differentiate = grad_packed.shape[1], TOKENS.backends[backend].head_norm_backward
    if q_rstd is not None and log_gain is not None:
        dots = torch.empty_like(q_rstd)
        if dots.numel() > 0:
            differentiate(q, q_rstd, log_gain.contiguous(), unit_stride(grads[0]), grad_packed[:, :, 0], dots)
        grad_gain.copy_(dots.sum((0, 1)))
    for span, grad, rstd in ((slice(tokens), grad_packed, k_rstd), (slice(tokens, None), grad_extra, extra_rstd)):
        if k is not None and rstd is not None and rstd.numel() > 0:
            grad_k, grad_v = grads[-2:]
            grad[:, :, -1] = grad_v[:, span]
            differentiate(k[:, span], rstd, None, unit_stride(grad_k)[:, span], grad[:, :, -2], None)
    return grad_packed, grad_extra, grad_gain
