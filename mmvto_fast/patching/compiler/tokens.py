"""Rewrites the adaLNs, GELUs, q/k norms, attentions and linear layers of a graph."""

import operator
from typing import Any

import torch
from torch import fx

from mmvto_fast.ops.conv import int8
from mmvto_fast.patching.compiler import fused
from mmvto_fast.patching.compiler import graph as g
from mmvto_fast.patching.compiler.formulas import Chain, Formula, chains, is_per_channel, nodes_in
from mmvto_fast.patching.compiler.rewriter import Rewriter

_BY_INDUCTOR = "Inductor's kernel: "


def rewrite_layer_norms(graph: Rewriter) -> None:
    """An affine LayerNorm is an adaLN whose modulation all samples share."""
    for norm in graph.calls("layer_norm"):
        call = g.bound(norm, "input", "normalized_shape", weight=None, bias=None, eps=1e-5, cudnn_enable=True)
        is_usual = call and g.are_ordinary(call.input, call.weight, call.bias) and g.example(norm).dim() == 3
        if not (is_usual and isinstance(call.normalized_shape, list | tuple) and len(call.normalized_shape) == 1):
            graph.report(norm, "LayerNorm", _BY_INDUCTOR + "it is not on [B, L, W] tokens")
            continue
        start = Formula(1 if call.weight is None else call.weight, 0 if call.bias is None else call.bias)
        if not any(_rewrite_adaln(graph, call, chain) for chain in chains(graph, norm, 2, start)):
            graph.report(norm, "LayerNorm", _BY_INDUCTOR + "not one linear layer alone reads it")


def _rewrite_adaln(graph: Rewriter, call: Any, chain: Chain) -> bool:
    x, linear = graph.source(call.input), g.only_reader(chain.nodes[-1])
    if chain.formula.function != "identity" or not (linear and (layer := _layer(linear, chain.nodes[-1]))):
        return False
    nodes, saved = (
        [*graph.own_copies(call.input, chain.nodes[0]), *chain.nodes, linear],
        (x, nodes_in(chain.formula), layer),
    )
    if not graph.can_merge(nodes, saved) or torch.promote_types(g.example(x).dtype, layer[3]) != g.example(x).dtype:
        return False
    stream, branch, gate, before = x, None, None, []
    if (gated := _gated_sum(graph, x, nodes)) and graph.can_merge([*gated[3], *nodes], (saved, gated[1:3]), [x]):
        x, branch, gate, before = gated
    graph.report(chain.nodes[0], "gate + " * (gate is not None) + "LayerNorm + linear", "fused")
    gate, gain, shift = (graph.rows(linear, term, x, 2) for term in (gate, *chain.formula[:2]))
    modulation = gate, graph.add(linear, operator.sub, gain, 1), shift
    both = graph.add(linear, fused.adaln_linear, x, branch, modulation, g.literal(call.eps), layer, **graph.settings)
    others = {stream: graph.add(linear, operator.getitem, both, 1)} if before else {}
    graph.finish([*before, *nodes], graph.add(linear, operator.getitem, both, 0), x, others)
    return True


def _gated_sum(graph: Rewriter, stream: fx.Node, nodes: list[fx.Node]) -> Any:
    """x, branch and gate of `stream = x + gate * branch`, and its nodes; if only `nodes` read it before they end."""
    is_early = [user not in nodes and graph.place(user) <= graph.place(nodes[-1]) for user in stream.users]
    if not _is_binary(stream, "add") or any(is_early) or graph.is_written((stream, stream.args), stream):
        return None
    shape, dtype = g.example(stream).shape, g.example(stream).dtype
    for x, product in (stream.args, stream.args[::-1]):
        if not _is_binary(product, "mul") or g.example(x).dtype != dtype or not g.same_sizes(g.example(x).shape, shape):
            continue
        for gate, branch in (product.args, product.args[::-1]):  # type: ignore[union-attr]
            is_whole = g.same_sizes(g.example(branch).shape, shape) and g.example(branch).dtype == dtype
            if is_whole and is_per_channel(gate, shape, 2) and x is not product:
                return x, branch, gate, [product, stream]
    return None


def _is_binary(node: Any, name: str) -> bool:
    """On two tensors, and not in place."""
    if g.name_of(node) != name or g.writes_in_place(node) or node.kwargs or len(node.args) != 2:
        return False
    return all(isinstance(value, fx.Node) for value in node.args) and g.are_ordinary(*node.args)


def rewrite_gelus(graph: Rewriter) -> None:
    for gelu in graph.calls("gelu"):
        call, nodes = g.bound(gelu, "input", approximate="none"), _with_copies(gelu)
        linear = g.only_reader(nodes[-1])
        if call is None or call.approximate != "tanh":
            graph.report(gelu, "GELU", _BY_INDUCTOR + "ours is the tanh approximation")
        elif (
            linear
            and (layer := _layer(linear, nodes[-1]))
            and g.are_ordinary(call.input)
            and graph.can_merge([*nodes, linear], (call.input, layer))
        ):
            graph.report(gelu, "GELU + linear", "fused")
            result = graph.add(linear, fused.gelu_linear, call.input, layer, **graph.settings)
            graph.finish([*nodes, linear], result, call.input)
        else:
            graph.report(gelu, "GELU", _BY_INDUCTOR + "not one linear layer alone reads it")


def _with_copies(node: fx.Node) -> list[fx.Node]:
    reader = g.only_reader(node)
    return [node, *_with_copies(reader)] if reader and g.is_copy(reader) and reader.args[0] is node else [node]


def _layer(linear: fx.Node, x: object) -> tuple[str, Any, Any, torch.dtype] | None:
    call = g.bound(linear, "input", "weight", bias=None)
    if g.name_of(linear) != "linear" or not (call and call.input is x and g.are_ordinary(x, call.weight, call.bias)):
        return None
    is_usual = g.example(call.weight).dim() == 2 and g.example(x).dim() == 3 and x not in (call.weight, call.bias)
    is_usual = is_usual and (call.bias is None or g.same_sizes(g.example(call.bias).shape, g.example(linear).shape[2:]))
    return ("linear", call.weight, call.bias, g.example(linear).dtype) if is_usual else None


def rewrite_linears(graph: Rewriter) -> None:
    """Those that are left, where INT8 applies."""
    for linear in graph.calls("linear") if graph.execution.quantize == "all" else ():
        x: Any = linear.args[0] if linear.args else None
        if (
            (layer := _layer(linear, x))
            and int8.suits("linear", g.example(layer[1]))
            and graph.can_merge([linear], linear.args)
        ):
            graph.report(linear, "linear", "ours")
            graph.finish([linear], graph.add(linear, fused.convolution, x, layer, False, **graph.settings), x)


def rewrite_head_norms(graph: Rewriter) -> None:
    for node in graph.calls("rms_norm", "rsqrt"):
        if not (found := _rms_norm(node)) or g.example(found[0]).dim() != 4:
            continue
        x, weight, eps, nodes = found
        x, nodes = graph.source(x), [*nodes[:-1], *_with_copies(nodes[-1])]
        values = g.example(x)
        # Our op keeps its result. Inductor keeps x, which costs nothing if attention reads v from the same memory.
        if not g.same_sizes([values.untyped_storage().nbytes()], [values.numel() * values.element_size()]):
            graph.report(node, "q/k norm", _BY_INDUCTOR + "its projection is kept anyway")
        elif g.example(nodes[-1]).dtype != values.dtype:
            graph.report(node, "q/k norm", _BY_INDUCTOR + "its result is wider than its input")
        elif graph.can_merge(nodes, (x, weight, nodes[-1])):
            graph.report(node, "q/k norm", "fused")
            graph.finish(nodes, graph.add(nodes[-1], fused.head_norm, x, weight, eps, **graph.settings), x)


def _rms_norm(node: fx.Node) -> Any:
    """Its input, weight, eps and nodes: `rms_norm`, or `x * rsqrt(mean(x²) + eps)` over the last axis."""
    if g.name_of(node) == "rms_norm":
        call = g.bound(node, "input", "normalized_shape", weight=None, eps=None)
        if not (call and g.are_ordinary(call.input, call.weight) and isinstance(call.normalized_shape, list | tuple)):
            return None
        eps = torch.finfo(torch.float32).eps if call.eps is None else g.literal(call.eps)
        is_known = len(call.normalized_shape) == 1 and (call.eps is not None or g.example(node).dtype == torch.float32)
        return (call.input, call.weight, eps, [node]) if is_known else None
    total: Any = node.args[0] if node.args else None
    if g.name_of(total) != "add" or total.kwargs or type(eps := g.literal(total.args[1])) is not float or eps < 0:
        return None
    mean = total.args[0]
    call = g.bound(mean, "input", "dim", keepdim=False) if g.name_of(mean) == "mean" else None
    if not (call and call.keepdim and g.literal(call.dim) in (-1, 3, (-1,), (3,))):
        return None
    square, name = call.input, g.name_of(call.input)
    if not (
        name in ("square", "pow", "mul")
        and square.args[1:] == {"square": (), "pow": (2,), "mul": square.args[:1]}[name]
    ):
        return None
    scales = _with_copies(node)
    product, x = g.only_reader(scales[-1]), _before_copies(square.args[0])
    nodes = [square, mean, total, *scales, product]
    if not _is_binary(product, "mul") or any(map(g.writes_in_place, nodes)) or square.kwargs:  # type: ignore[arg-type]
        return None
    [other] = [value for value in product.args if value is not scales[-1]] or [None]  # type: ignore[union-attr]
    return (other, None, eps, nodes) if _before_copies(other) is x and g.are_ordinary(x) else None


def _before_copies(node: Any) -> Any:
    return _before_copies(node.args[0]) if g.is_copy(node) else node


def rewrite_attentions(graph: Rewriter) -> None:
    for attention in graph.calls("scaled_dot_product_attention"):
        call = g.bound(
            attention,
            "query",
            "key",
            "value",
            attn_mask=None,
            dropout_p=0.0,
            is_causal=False,
            scale=None,
            enable_gqa=False,
        )
        if not (call and g.are_ordinary(call.query, call.key, call.value) and g.example(attention).dim() == 4):
            continue
        (ks, k_nodes), (vs, v_nodes) = _joined(call.key), _joined(call.value)
        if not (ks and vs):
            continue
        q, k, v = (g.example(x).shape for x in (call.query, call.key, call.value))
        scale, nodes = g.literal(call.scale), list(dict.fromkeys([*k_nodes, *v_nodes, attention]))
        is_plain = (
            call.attn_mask is None
            and g.literal(call.dropout_p) == 0
            and not call.is_causal
            and (scale is None or scale > 0)
        )
        is_alike = all(g.same_sizes(g.example(a).shape, g.example(b).shape) for a, b in zip(ks, vs, strict=True))
        is_alike = (
            is_alike
            and g.same_sizes(k, v)
            and g.same_sizes(q[:1], k[:1])
            and _is_heads_first(k_nodes) == _is_heads_first(v_nodes)
        )
        if not is_plain:
            graph.report(attention, "cat + attention", "PyTorch's kernel: it has a mask or dropout")
        elif is_alike and graph.can_merge(nodes, (call.query, ks, vs, attention)):
            graph.report(attention, "cat + attention", "fused")
            operands = call.query, ks, vs, _is_heads_first(k_nodes), scale, g.example(attention).dtype
            graph.finish(nodes, graph.add(attention, fused.concat_attention, *operands, **graph.settings), call.query)


def _joined(keys: Any) -> tuple[list[Any], list[fx.Node]]:
    """The two parts of [B, H, L, D] keys or values, and the nodes that join them and split the heads."""
    (batch, heads, length, size), axis = g.example(keys).shape, 2
    nodes: list[fx.Node] = []
    while g.name_of(keys) != "cat":
        name, before = g.name_of(keys), keys.args[0] if keys.args else None
        swaps = (name, g.literal(keys.args[1:])) in _HEAD_SWAPS if name in ("transpose", "permute") else False
        splits = (
            name in ("view", "reshape", "unflatten")
            and axis == 1
            and g.are_ordinary(before)
            and g.same_sizes(g.example(before).shape, (batch, length, heads * size))
        )
        if not (g.is_copy(keys) or splits or (swaps and axis == 2)):
            return [], []
        nodes, keys, axis = [keys, *nodes], before, 1 if swaps else axis
    call = g.bound(keys, "tensors", dim=0)
    if not (
        call and isinstance(call.tensors, list | tuple) and len(call.tensors) == 2 and g.are_ordinary(*call.tensors)
    ):
        return [], []
    rank = g.example(keys).dim()
    fits = g.literal(call.dim) % rank == axis and all(g.example(part).dim() == rank for part in call.tensors)
    return (list(call.tensors), [keys, *nodes]) if fits else ([], [])


def _is_heads_first(nodes: list[fx.Node]) -> bool:
    return not any(g.name_of(node) in ("transpose", "permute") for node in nodes)


_HEAD_SWAPS = [
    *(("transpose", axes) for axes in ((1, 2), (2, 1), (-3, -2), (-2, -3))),
    *(("permute", axes) for axes in ((0, 2, 1, 3), ((0, 2, 1, 3),))),
]
