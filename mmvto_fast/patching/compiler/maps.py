"""Rewrites the group norms and the convs of a graph."""

import operator
from typing import Any

import torch
from torch import fx

from mmvto_fast.nn.fused import conv_form
from mmvto_fast.ops.torch_internals import is_rebuilt, rebuild_in_backward
from mmvto_fast.patching.compiler import fused
from mmvto_fast.patching.compiler import graph as g
from mmvto_fast.patching.compiler.formulas import Chain, Formula, chains, is_per_channel, nodes_in
from mmvto_fast.patching.compiler.rewriter import Rewriter

_CONVS = ("conv1d", "conv2d", "conv3d")


def rewrite_group_norms(graph: Rewriter) -> None:
    for norm in graph.calls("group_norm"):
        call = g.bound(norm, "input", "num_groups", weight=None, bias=None, eps=1e-5, cudnn_enabled=True)
        if call is None or not g.are_ordinary(call.input, call.weight, call.bias):
            graph.report(norm, "GroupNorm", "not fused: fp64 or a tensor subclass")
        elif fused.norm_backend(g.example(call.input), graph.execution) == "reference":
            graph.report(norm, "GroupNorm", "not fused: no kernel for this device")
        elif not any(_rewrite_chain(graph, call, chain) for chain in chains(graph, norm, 1, Formula())):
            graph.report(norm, "GroupNorm", "not fused: its input is changed in place later")


def rewrite_convs(graph: Rewriter) -> None:
    """Those that are left, where our kernels or 8 bits apply. One that carries the whole signal is never in INT8."""
    for conv in graph.calls("conv2d"):
        if not (layer := _layer(conv)) or not graph.can_merge([conv], conv.args):
            continue
        x, execution = graph.source(conv.args[0]), graph.settings
        rebuilt = is_rebuilt(x)
        execution = execution | {"quantize": "saved"} if execution["quantize"] == "all" and not rebuilt else execution
        chosen = fused.conv_for(layer[0], g.example(x), g.example(layer[1]), layer[3], graph.execution)
        if chosen.backend != "library" or execution["quantize"] != "none":
            graph.report(conv, "conv", "ours")
            graph.finish([conv], graph.add(conv, fused.convolution, x, layer, rebuilt, **execution), x)


def _rewrite_chain(graph: Rewriter, call: Any, chain: Chain) -> bool:
    x, pre_bias, before = _input_of(graph, chain.nodes[0], call.input)
    nodes, formula = [*before, *chain.nodes], chain.formula
    saved = x, pre_bias, call.weight, call.bias, nodes_in(formula)
    if not graph.can_merge(nodes, saved):
        return False
    silu, conv = formula.function == "silu", g.only_reader(nodes[-1])
    layer = _layer(conv) if silu and conv and conv.args[:1] == (nodes[-1],) else None
    residual, parts = None, ["GroupNorm", *["FiLM"] * (formula[:2] != (1, 0)), *["SiLU"] * silu]
    if conv and layer and layer[0] != "down" and graph.can_merge([*nodes, conv], (saved, layer)):
        nodes, parts = [*nodes, conv], [*parts, "conv"]
        if (total := _residual_sum(conv)) and graph.can_merge([*nodes, total], (saved, layer)):
            [residual] = [graph.source(value, casts=False) for value in total.args if value is not conv]
            nodes, parts = [*nodes, total], [*parts, "residual"]
    else:
        layer = None
    last = nodes[-1]
    graph.report(chain.nodes[0], " + ".join(parts), "fused" + ("" if layer else _why_no_conv(last, silu)))

    # The kernels round to x's dtype, which must be as wide as what the model went on with.
    wide = torch.promote_types(g.example(x).dtype, layer[3] if layer else g.example(last).dtype)
    gain, offset, pre_bias = (graph.rows(last, term, x, 1) for term in (*formula[:2], pre_bias))
    scale = None if formula.gain == 1 else graph.add(last, operator.sub, gain, 1)
    parameters = call.weight, call.bias, scale, None if formula.offset == 0 else offset, pre_bias
    operands = graph.add(last, fused.cast, x, wide), parameters, g.literal(call.num_groups), g.literal(call.eps)
    if layer:
        graph.finish(nodes, graph.add(last, fused.norm_conv, *operands, layer, residual, **graph.settings), x)
    else:
        result = graph.add(last, fused.group_norm, *operands, silu, **graph.settings)
        rebuild_in_backward(result)  # so whatever reads it need not keep it
        graph.finish(nodes, result, x)
    return True


def _input_of(graph: Rewriter, norm: fx.Node, x: fx.Node) -> tuple[fx.Node, Any, list[fx.Node]]:
    """The map before any casts; a bias for each channel that is added to it first; and the nodes that do that."""
    nodes = graph.own_copies(x, norm)
    total: Any = nodes[0].args[0] if nodes else x
    is_sum = g.name_of(total) == "add" and len(total.args) == 2 and not total.kwargs and not g.writes_in_place(total)
    if is_sum and g.only_reader(total) is [*nodes, norm][0]:
        for values, bias in (total.args, total.args[::-1]):
            shape = g.example(total).shape
            is_whole = (
                isinstance(values, fx.Node) and g.are_ordinary(values) and g.same_sizes(g.example(values).shape, shape)
            )
            if is_whole and is_per_channel(bias, shape, 1) and graph.can_merge([total, *nodes, norm], (values, bias)):
                return graph.source(values), bias, [total, *nodes]
    return graph.source(x), None, []


def _layer(conv: fx.Node) -> tuple[str, Any, Any, torch.dtype] | None:
    """The form, weight, bias and dtype of a conv that our op can stand in for."""
    call = g.bound(conv, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
    if g.name_of(conv) != "conv2d" or not (
        call and conv.args and g.are_ordinary(conv, call.input, call.weight, call.bias)
    ):
        return None
    stride, padding, dilation = (_pair(g.literal(value)) for value in (call.stride, call.padding, call.dilation))
    weight = g.example(call.weight)
    if g.example(conv).dim() != 4 or dilation != (1, 1) or g.literal(call.groups) != 1 or weight.numel() == 0:
        return None
    form = conv_form(False, g.literal(tuple(weight.shape[2:])), stride, padding)
    return None if form is None else (form, call.weight, call.bias, g.example(conv).dtype)


def _pair(value: Any) -> Any:
    return (
        (value, value)
        if isinstance(value, int)
        else value * 2
        if isinstance(value, tuple) and len(value) == 1
        else value
    )


def _residual_sum(conv: fx.Node) -> fx.Node | None:
    total = g.only_reader(conv)
    if total is None or len(conv.users) > 1 or g.name_of(total) != "add" or total.kwargs or len(set(total.args)) != 2:
        return None
    shapes = [g.example(value).shape for value in total.args if isinstance(value, fx.Node) and g.are_ordinary(value)]
    fits = len(shapes) == 2 and g.same_sizes(*shapes)
    return total if fits and (total.args[0] is conv or not g.writes_in_place(total)) else None


def _why_no_conv(last: fx.Node, silu: bool) -> str:
    readers = [g.name_of(user) for user in last.users if not g.asks_size(user)]
    if len(readers) > 1:
        return "; several ops read the result"
    if silu and readers and readers[0] in (*_CONVS, "pad", "cat"):
        return "; the conv is not a plain 2-D 3×3 or 1×1"
    return "; dropout is active" if silu and readers == ["dropout"] else ""
