"""Works out what each value after a norm is, by algebra and not by its spelling.

With n for the norm's result, every step that is linear in n and constant over a channel folds into `n * gain + offset`.
So FiLM may be `n * (1 + s) + b`, `n + n * s + b` or `addcmul`, in any number of steps, with casts anywhere.
"""

import heapq
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from mmvto_fast.patching.compiler import graph as g

Term = Any  # a number, a node with a value for each channel, or (operator, term, term)


class Formula(NamedTuple):
    """`function(n * gain + offset)`."""

    gain: Term = 1
    offset: Term = 0
    function: str = "identity"  # or "silu"; on the way to it "sigmoid", "exp" or "1 + exp"

    def of(self, function: str) -> "Formula":
        return self._replace(function=function)

    def mapped(self, operation: Any, term: Term) -> "Formula":
        return Formula(_combined(operation, self.gain, term), _combined(operation, self.offset, term))


class Chain(NamedTuple):
    nodes: list[fx.Node]  # the norm first, and the node that has the formula last
    formula: Formula


def chains(graph: g.Graph, norm: fx.Node, channel_axis: int, start: Formula) -> Iterator[Chain]:
    """Every value after the norm that an op of ours could give, the furthest first."""
    known, waiting = {norm: Chain([norm], start)}, [(graph.place(user), user) for user in norm.users]
    heapq.heapify(waiting)
    while waiting:
        _, node = heapq.heappop(waiting)
        if node in known or not (formula := _formula(node, known, g.example(norm).shape, channel_axis)):
            continue
        operands = [node.args[0]] if g.is_copy(node) else node.all_input_nodes
        before = {each for operand in operands if operand in known for each in known[operand].nodes}  # type: ignore[index]
        known[node] = Chain([*sorted(before, key=graph.place), node], formula)
        for user in node.users:
            heapq.heappush(waiting, (graph.place(user), user))
    return (chain for chain in reversed(known.values()) if chain.formula.function in ("identity", "silu"))


def is_per_channel(value: object, shape: Any, channel_axis: int) -> bool:
    """Whether it has one value for each channel, or for each sample's, when it is broadcast to `shape`."""
    if not isinstance(value, fx.Node) or not g.are_ordinary(value) or g.example(value).dim() > len(shape):
        return False
    sizes = g.example(value).shape
    return all(
        g.same_sizes([size], [1]) or (axis in (0, channel_axis) and g.same_sizes([size], [shape[axis]]))
        for axis, size in enumerate(sizes, len(shape) - len(sizes))
    )


def nodes_in(term: Term) -> list[fx.Node]:
    return (
        [term]
        if isinstance(term, fx.Node)
        else [n for t in term for n in nodes_in(t)]
        if isinstance(term, tuple)
        else []
    )


def _formula(node: fx.Node, known: dict[fx.Node, Chain], shape: Any, channel_axis: int) -> Formula | None:
    if not (node.args and g.are_ordinary(node) and g.same_sizes(g.example(node).shape, shape)):
        return None
    first = known[node.args[0]].formula if isinstance(node.args[0], fx.Node) and node.args[0] in known else None
    if g.is_copy(node) or (g.writes_in_place(node) and first is None):
        return first
    name = g.name_of(node)
    if name == "silu":
        return first.of("silu") if first and first.function == "identity" else None
    operands: list[Any] = []
    for value in node.args:
        if isinstance(value, fx.Node) and value in known:
            operands.append(known[value].formula)
        elif is_per_channel(value, shape, channel_axis):
            operands.append(value)
        elif type(number := g.literal(value)) in (int, float):
            operands.append(number)
        else:
            return None
    return None if node.kwargs else _applied(name, operands)


def _applied(name: str, operands: list[Any]) -> Any:
    """A formula, or None. An operand is a formula or a term."""
    match name, operands:
        case "sigmoid" | "exp", [Formula(function="identity") as x]:
            return x.of(name)
        case "neg", [x]:
            return _applied("mul", [x, -1])
        case "addcmul", [x, a, b]:
            product = _applied("mul", [a, b])
            return None if product is None else _applied("add", [x, product])
        case "sub", [x, y]:
            negated = _applied("mul", [y, -1])
            return None if negated is None else _applied("add", [x, negated])
        case "add" | "mul", [x, Formula() as y] if not isinstance(x, Formula) or x.function != "identity" == y.function:
            return _applied(name, [y, x])
        case "add", [Formula(function="exp") as x, 1]:
            return x.of("1 + exp")
        case "add", [Formula(function="identity") as x, Formula(function="identity") as y]:
            return Formula(_combined(operator.add, x.gain, y.gain), _combined(operator.add, x.offset, y.offset))
        case "mul", [Formula(function="identity") as x, Formula(function="sigmoid") as y]:
            return x.of("silu") if y.of("identity") == x else None
        case "div", [Formula(function="identity") as x, Formula(function="1 + exp") as y]:
            return x.of("silu") if y.of("identity") == x.mapped(operator.mul, -1) else None
        case _, [_, Formula()]:
            return None
        case "add", [Formula(function="identity") as x, term]:
            return x._replace(offset=_combined(operator.add, x.offset, term))
        case "mul" | "div", [Formula(function="identity") as x, term] if not (name == "div" and term == 0):
            return x.mapped(operator.mul if name == "mul" else operator.truediv, term)
        case "mul", [x, y] if not isinstance(x, Formula):
            return _combined(operator.mul, x, y)
    return None


def _combined(operation: Any, left: Term, right: Term) -> Term:
    if isinstance(left, int | float) and isinstance(right, int | float):
        return operation(left, right)
    if operation is operator.add:
        return right if left == 0 else (operation, left, right)
    return left if left == 0 else right if left == 1 and operation is operator.mul else (operation, left, right)
