"""The torch.compile backend on random spellings of its patterns, and on near misses of them, against eager."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.nn.compiling import compiled_copy, fused_ops
from tests.nn.twins import FORMATS, assert_twins_agree, randn
from tests.support.devices import DEVICE

EXAMPLES = settings(max_examples=20)


class Formula(nn.Module):
    """`function(parameters, *inputs)`, with random parameters of these shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape, device=DEVICE) / 3))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def one_of(options):
    return st.sampled_from(list(options))


def mutated(h, change):
    change(h)
    return h


BEFORE = {
    "nothing": lambda x, s: x,
    "casts": lambda x, s: x.float().contiguous(),
    "a bias": lambda x, s: x + s,
    "a bias first": lambda x, s: (s + x).to(torch.float32),
}
NORMS = {
    "functional": lambda p, x: F.group_norm(x, 2, p.gain, p.bias, 1e-3),
    "keywords": lambda p, x: F.group_norm(x, num_groups=2, eps=1e-3, weight=p.gain).type_as(x),
    "bare": lambda p, x: torch.group_norm(x, 4),
}
FILMS = {
    "none": lambda h, s, b: h,
    "usual": lambda h, s, b: h * (1 + s) + b,
    "reversed": lambda h, s, b: b + (s + 1) * h,
    "expanded": lambda h, s, b: h + h * s - b,
    "addcmul": lambda h, s, b: torch.addcmul(b, h, s),
    "in place": lambda h, s, b: mutated(h.clone(), lambda h: h.mul_(s).add_(b)),
    "shared and divided": lambda h, s, b: (h - b[:1]) / (2 + s.tanh()) * 3,
    "negated": lambda h, s, b: s[0] - h,
}
SILUS = {
    "functional": F.silu,
    "in place": lambda h: F.silu(h.clone(), True),
    "swish": lambda h: h * torch.sigmoid(h),
    "methods": lambda h: h.sigmoid().mul(h),
    "in fp32": lambda h: (h.float() * F.sigmoid(h.float())).to(h.dtype),
    "by exp": lambda h: h / (1 + torch.exp(-h)),
    "idle dropout": lambda h: F.dropout(F.dropout(F.silu(h), 0.0), 0.5, training=False),
}
CONVS = {
    "padded": lambda p, h: F.conv2d(h, p.kernel, p.bias, padding=1),
    "same": lambda p, h: F.conv2d(h, p.kernel, padding="same"),
    "1×1 of a computed weight": lambda p, h: torch.conv2d(h, p.kernel[:, :, :1, :1] * 2, None, (1, 1), [0]),
}
SUMS = {
    "none": lambda h, x: h,
    "after": lambda h, x: h + x,
    "before": lambda h, x: torch.add(x, h),
    "in place": lambda h, x: mutated(h, lambda h: h.add_(x)),
}
SHAPES = {"gain": 8, "bias": 8, "kernel": (8, 8, 3, 3)}


def map_inputs(memory_format="contiguous"):
    return randn(2, 8, 6, 5, memory_format=memory_format), randn(2, 8, 1, 1), randn(2, 8, 1, 1)


def checked(plain, *inputs, **options):
    compiled = compiled_copy(plain, **options)
    assert_twins_agree(plain, compiled, *inputs)
    return fused_ops(compiled, *(x.requires_grad_() for x in inputs))


@EXAMPLES
@given(names=st.tuples(*map(one_of, (BEFORE, NORMS, FILMS, SILUS, CONVS, SUMS))), memory_format=one_of(FORMATS))
def test_any_spelling_of_a_norm_and_its_conv_is_one_op(names, memory_format):
    before, norm, film, silu, conv, total = (
        table[name] for table, name in zip((BEFORE, NORMS, FILMS, SILUS, CONVS, SUMS), names, strict=True)
    )
    model = Formula(
        lambda p, x, s, b: total(conv(p, silu(film(norm(p, before(x, s)), s, b))), x) + uses(p, s, b), **SHAPES
    )
    [found] = checked(model, *map_inputs(memory_format))
    assert found == "GroupNorm" + " + FiLM" * (names[2] != "none") + " + SiLU + conv" + " + residual" * (
        names[5] != "none"
    )


def uses(p, *inputs):
    """So that each has a gradient."""
    return sum(x.mean() for x in (*p.parameters(), *inputs))


def norm(p, x):
    return F.group_norm(x, 2, p.gain, p.bias)


def conv(p, h):
    return F.conv2d(h, p.kernel, padding=1)


def changed_input(p, x, s, b):
    x = x * 2
    h = F.silu(norm(p, x.clone()))
    x[:, 0] = 0
    return conv(p, h) + x


def changed_scale(p, x, s, b):
    s = s + 1
    h = norm(p, x) + s
    s.relu_()
    return F.silu(h) * s


def changed_alias(p, x, s, b):
    h = norm(p, x) + b
    alias = h.float()
    alias.add_(1)
    return h * torch.sigmoid(alias - 1)


def changed_view(p, x, s, b):
    h = norm(p, x) + b
    h[:, :3].zero_()
    return conv(p, F.silu(h))


def added_into_the_stream(p, x, s, b):
    stream = x * 2
    view = stream[:, :1]
    stream += conv(p, F.silu(norm(p, x)))
    return stream * view


def partly_without_gradients(p, x, s, b):
    h = norm(p, x)
    with torch.no_grad():
        gate = h.sigmoid()
    return h * gate


NEAR_MISSES = {
    "quick GELU": lambda p, x, s, b: conv(p, (h := norm(p, x)) * torch.sigmoid(1.702 * h)),
    "another's sigmoid": lambda p, x, s, b: conv(p, (h := norm(p, x)) * torch.sigmoid(h + b)),
    "the wrong sign": lambda p, x, s, b: conv(p, (h := norm(p, x)) / (1 + h.exp())),
    "a square": lambda p, x, s, b: F.silu((h := norm(p, x)) * h),
    "a reciprocal": lambda p, x, s, b: F.silu(s / (norm(p, x) + 9)),
    "FiLM for each pixel": lambda p, x, s, b: conv(p, F.silu(norm(p, x) * x[:, :1])),
    "FiLM along the width": lambda p, x, s, b: conv(p, F.silu(norm(p, x) * p.gain[:5])),
    "FiLM that widens the batch": lambda p, x, s, b: F.silu(norm(p, x[:1]) * s),
    "FiLM from the result itself": lambda p, x, s, b: F.silu((h := norm(p, x)) * h.mean((2, 3), keepdim=True)),
    "FiLM after the SiLU": lambda p, x, s, b: conv(p, F.silu(norm(p, x)) * s + b),
    "alpha": lambda p, x, s, b: torch.add(conv(p, F.silu(norm(p, x).add(b, alpha=2))), x, alpha=3),
    "a second reader of the norm": lambda p, x, s, b: conv(p, F.silu(h := norm(p, x))) + h,
    "a second reader of the SiLU": lambda p, x, s, b: conv(p, h := F.silu(norm(p, x))) * h,
    "a second reader of the conv": lambda p, x, s, b: ((h := conv(p, F.silu(norm(p, x)))) + x) * h,
    "twice the conv": lambda p, x, s, b: (h := conv(p, F.silu(norm(p, x)))) + h,
    "a broadcast residual": lambda p, x, s, b: conv(p, F.silu(norm(p, x))) + b,
    "a view of the result": lambda p, x, s, b: conv(p, F.silu(norm(p, x))).view(2, -1),
    "strided": lambda p, x, s, b: F.conv2d(F.silu(norm(p, x)), p.kernel, None, 2, 1),
    "dilated": lambda p, x, s, b: F.conv2d(F.silu(norm(p, x)), p.kernel, None, 1, 1, 2),
    "grouped": lambda p, x, s, b: F.conv2d(F.silu(norm(p, x)), p.kernel[:, :4], None, 1, 1, 1, 2),
    "1-D": lambda p, x, s, b: F.conv1d(F.silu(norm(p, x.flatten(2)) * s[..., 0]), p.kernel[..., 0]),
    "3-D": lambda p, x, s, b: F.conv3d(F.silu(norm(p, x[:, :, None]) + b[..., None]), p.kernel[:, :, None]),
    "as the weight": lambda p, x, s, b: F.conv2d(x, F.silu(norm(p, p.kernel)), padding=1),
    "transposed in place": lambda p, x, s, b: (F.silu(norm(p, x)) + 1).transpose_(2, 3),
    "under vmap": lambda p, x, s, b: torch.vmap(lambda x: F.silu(norm(p, x[None])))(x),
} | {
    function.__name__.replace("_", " "): function
    for function in (
        changed_input,
        changed_scale,
        changed_alias,
        changed_view,
        added_into_the_stream,
        partly_without_gradients,
    )
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_gives_eager_s_result(name):
    checked(Formula(lambda p, x, s, b: NEAR_MISSES[name](p, x, s, b) + uses(p, s, b), **SHAPES), *map_inputs())


TOKEN_SHAPES = {"gain": 16, "bias": 16, "weight": (16, 16), "head": 8}
STREAMS = {
    "plain": lambda x, other, gate: x + other,
    "gated": lambda x, other, gate: x + gate * other,
    "gated, reversed": lambda x, other, gate: other * gate[0, 0] + x,
}
LAYER_NORMS = {
    "bare": lambda p, x: F.layer_norm(x, (16,), eps=1e-2),
    "affine": lambda p, x: F.layer_norm(x.float(), [16], p.gain, p.bias).to(x.dtype),
}


def token_inputs():
    return randn(2, 7, 16), randn(2, 7, 16), randn(2, 1, 16), randn(2, 1, 16)


@settings(max_examples=10)
@given(stream=one_of(STREAMS), layer_norm=one_of(LAYER_NORMS), film=one_of(FILMS))
def test_any_spelling_of_an_mlp_is_two_ops(stream, layer_norm, film):
    def mlp(p, x, other, s, b):
        x = STREAMS[stream](x, other, b)
        h = F.linear(FILMS[film](LAYER_NORMS[layer_norm](p, x), s, b), p.weight, p.bias)
        return x + F.linear(F.dropout(F.gelu(h, approximate="tanh"), 0.0), p.weight) + uses(p, s, b)

    found = checked(Formula(mlp, **TOKEN_SHAPES), *token_inputs())
    assert found == sorted(["GELU + linear", "gate + " * (stream != "plain") + "LayerNorm + linear"])


RMS_NORMS = {
    "functional": lambda p, x: F.rms_norm(x, (8,), p.head, 1e-2),
    "default eps": lambda p, x: F.rms_norm(x, [8]),
    "spelled out": lambda p, x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-2) * p.head,
    "by a product": lambda p, x: (torch.mean(x * x, dim=3, keepdim=True) + 1e-3).rsqrt() * x,
}
JOINS = {
    "heads first": lambda a, b: torch.cat([heads(a), heads(b)], dim=-2),
    "tokens first": lambda a, b: torch.cat((a.unflatten(2, (2, 8)), b.unflatten(2, (2, 8))), 1).permute(0, 2, 1, 3),
    "before the heads": lambda a, b: heads(torch.concat([a, b], 1)),
}


def heads(x):
    return x.view(len(x), -1, 2, 8).transpose(1, 2)


@settings(max_examples=8)
@given(rms_norm=one_of(RMS_NORMS), join=one_of(JOINS), scale=st.sampled_from([None, 0.2]))
def test_any_spelling_of_attention_to_joined_keys(rms_norm, join, scale):
    def attention(p, x, other, s, b):
        q = RMS_NORMS[rms_norm](p, heads(F.linear(x, p.weight)))
        out = F.scaled_dot_product_attention(q, JOINS[join](other, s), JOINS[join](x, b), scale=scale)
        return out.transpose(1, 2).reshape(x.shape) + uses(p)

    assert checked(Formula(attention, **TOKEN_SHAPES), *token_inputs()) == ["cat + attention", "q/k norm"]


def attend(x, k, v, **options):
    return F.scaled_dot_product_attention(heads(x), k, v, **options)


JOIN = JOINS["heads first"]
TOKEN_NEAR_MISSES = {
    "exact GELU": lambda p, x, y, s, b: F.linear(F.gelu(x), p.weight),
    "a gate for each token": lambda p, x, y, s, b: F.linear(F.layer_norm(x + y * x[..., :1], [16]), p.weight),
    "a stream that is read first": lambda p, x, y, s, b: (
        (h := x + s * y).sin() * F.linear(F.layer_norm(h, [16]), p.weight)
    ),
    "a scale from the stream": lambda p, x, y, s, b: F.linear(F.layer_norm(h := x + s * y, [16]) * h[:, :1], p.weight),
    "over two axes": lambda p, x, y, s, b: F.linear(F.layer_norm(x, [7, 16]), p.weight),
    "two linear layers": lambda p, x, y, s, b: (
        F.linear(h := F.layer_norm(x, [16]) * s, p.weight) * F.linear(h, p.weight.T)
    ),
    "a mean over tokens": lambda p, x, y, s, b: (h := heads(x)) * (h.pow(2).mean(2, keepdim=True) + 0.1).rsqrt(),
    "fourth powers": lambda p, x, y, s, b: (h := heads(x)) * (h.pow(4).mean(-1, keepdim=True) + 0.1).rsqrt(),
    "another's RMS": lambda p, x, y, s, b: heads(y) * (heads(x).pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    "causal": lambda p, x, y, s, b: attend(x, JOIN(y, s), JOIN(x, b), is_causal=True),
    "masked": lambda p, x, y, s, b: attend(x, JOIN(y, s), JOIN(x, b), attn_mask=y[:, None, :, :8].detach()),
    "joined in two orders": lambda p, x, y, s, b: attend(x, JOIN(y, s), JOIN(b, x)),
    "joined along the batch": lambda p, x, y, s, b: attend(x, *[torch.cat([heads(y[:1]), heads(x[1:])])] * 2),
    "k is v": lambda p, x, y, s, b: attend(x, *[JOIN(y, s)] * 2),
}


@pytest.mark.parametrize("name", TOKEN_NEAR_MISSES)
def test_a_near_miss_on_tokens_gives_eager_s_result(name):
    model = Formula(lambda p, *inputs: TOKEN_NEAR_MISSES[name](p, *inputs) + uses(p, *inputs), **TOKEN_SHAPES)
    checked(model, *token_inputs())
