"""What every rewrite shares: finding a value's source, and putting a fused op's result in the place of the old one."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from mmvto_fast.nn.execution import Execution
from mmvto_fast.ops.torch_internals import is_rebuilt, rebuild_in_backward
from mmvto_fast.patching.compiler import fused
from mmvto_fast.patching.compiler import graph as g
from mmvto_fast.patching.compiler.formulas import Term
from mmvto_fast.patching.explanation import Finding


class Rewriter(g.Graph):
    def __init__(self, graph: fx.Graph, execution: Execution, findings: list[Finding]) -> None:
        super().__init__(graph, findings)
        self.execution, self.settings = execution, {"backend": execution.backend, "quantize": execution.quantize}

    def is_widening(self, node: Any) -> bool:
        """Whether it is its first argument with no digit lost, and neither is ever written to."""
        is_scaled = g.name_of(node) in ("div", "mul") and not node.kwargs and len(node.args) == 2
        is_one = is_scaled and type(factor := g.literal(node.args[1])) in (int, float) and factor == 1
        is_copy = g.is_copy(node) or node.target is fused.laid_out or (is_one and g.are_ordinary(node, node.args[0]))
        if not is_copy or g.writes_in_place(node) or self.is_written((node, node.args[0]), node):
            return False
        narrow, wide = g.example(node.args[0]).dtype, g.example(node).dtype
        return torch.promote_types(narrow, wide) == wide

    def own_copies(self, x: Any, reader: fx.Node) -> list[fx.Node]:
        """Those of x's widening steps that serve only this reader, the earliest first."""
        return [*self.own_copies(x.args[0], x), x] if g.only_reader(x) is reader and self.is_widening(x) else []

    def source(self, node: Any, casts: bool = True) -> fx.Node:
        """The earliest node with the same values. Reading that spares a copy, and saving it may spare memory."""
        while self.is_widening(node) and (casts or g.example(node).dtype == g.example(node.args[0]).dtype):
            node = node.args[0]
        return node

    def rows(self, before: fx.Node, term: Term, like: fx.Node, channel_axis: int) -> Any:
        """A node that computes the term as [N or 1, C]."""
        if isinstance(term, tuple):
            operation, *operands = term
            return self.add(before, operation, *(self.rows(before, each, like, channel_axis) for each in operands))
        return None if term is None else self.add(before, fused.as_rows, term, like, channel_axis)

    def finish(
        self, nodes: Collection[fx.Node], result: fx.Node, x: fx.Node, others: dict[fx.Node, fx.Node] | None = None
    ) -> None:
        """`result` takes the place of the last of `nodes`, with its dtype and its order in memory. x has their size."""
        last = max(nodes, key=self.place)
        results = {}
        for old, new in {last: result, **(others or {})}.items():
            cast = self.add(last, fused.cast, new, g.example(old).dtype)
            cast.meta["example_value"] = g.example(old)
            results[old] = self.add(last, fused.laid_out, cast, g.example(old).dim_order())
            for node in (cast, results[old]) if is_rebuilt(new) else ():
                rebuild_in_backward(node)
        self.replace(nodes, results, x)
