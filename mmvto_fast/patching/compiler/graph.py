"""Reads and edits a graph of Dynamo's. Its nodes are PyTorch's functions and methods as the model called them.

So one op has many spellings, and may write in place. Each node has a fake `example` of its value.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mmvto_fast.ops.tensors import is_ordinary
from mmvto_fast.ops.torch_internals import is_opaque_op, tree_leaves
from mmvto_fast.patching.explanation import Finding

CASTS = frozenset({"to", "float", "half", "bfloat16", "type", "type_as"})
_IN_PLACE_OPERATORS = {
    f"i{name}": name for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "matmul")
}
_SYNONYMS = {"multiply": "mul", "subtract": "sub", "negative": "neg", "special_expit": "sigmoid"}
_SYNONYMS |= dict.fromkeys(("truediv", "divide", "true_divide"), "div") | dict.fromkeys(
    ("concat", "concatenate"), "cat"
)
_MODES = re.compile(r"set_grad_enabled|inference_mode|stream")
# Transforms have no rule for our ops. An op that changes a shape in place also changes the examples before it.
_UNREADABLE = re.compile(
    r"_(vmap|grad|jvp)_increment_nesting|_enter_dual_level|(t|transpose|swap\w+|(un)?squeeze|resize\w*|as_strided|set)_"
)


def raw_name(node: object) -> str:
    """Empty unless it calls a method, an operator or a function of PyTorch's."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    home = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return getattr(node.target, "__name__", "") if home in ("torch", "_operator", "builtins") else ""


def name_of(node: object) -> str:
    """The same for every spelling of an op, in place or not."""
    name = raw_name(node).strip("_")
    name = _IN_PLACE_OPERATORS.get(name, name)
    return _SYNONYMS.get(name, name)


def bound(node: fx.Node, *names: str, **defaults: Any) -> Any:
    """Its arguments by name, or None if it has others."""
    order = [*names, *defaults]
    given = dict(zip(order, node.args, strict=False)) | node.kwargs
    fits = len(node.args) <= len(order) and set(names) <= given.keys() <= set(order)
    return SimpleNamespace(**defaults | given) if fits else None


def example(value: object) -> Any:
    return value.meta.get("example_value") if isinstance(value, fx.Node) else value


def literal(value: Any) -> Any:
    """A setting such as eps. If it was traced as a symbol, the graph is specialised to it."""
    if isinstance(value, list | tuple):
        return tuple(map(literal, value))
    value = example(value)
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def are_ordinary(*values: object) -> bool:
    return all(value is None or is_ordinary(example(value)) for value in values)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def writes_in_place(node: fx.Node) -> bool:
    name, flag = raw_name(node), node.kwargs.get("inplace")
    if isinstance(node.target, FunctionType) and "inplace" in (names := node.target.__code__.co_varnames):
        flag = dict(zip(names, node.args, strict=False)).get("inplace", flag)
    is_operator = name.strip("_") in (*_IN_PLACE_OPERATORS, "setitem")
    return is_operator or (name.endswith("_") and not name.endswith("__")) or bool(flag)


def is_copy(node: object) -> bool:
    """Whether its values are its first argument's, but for rounding."""
    if not isinstance(node, fx.Node) or not node.args or not are_ordinary(node, node.args[0]):
        return False
    if (name := name_of(node)) == "dropout":
        call = bound(node, "input", p=0.5, training=True, inplace=False)
        return call is not None and (not call.training or literal(call.p) == 0)
    return name in (*CASTS, "contiguous", "clone") and example(node).device == example(node.args[0]).device


def only_reader(node: fx.Node) -> fx.Node | None:
    readers = [user for user in node.users if not asks_size(user)]
    return readers[0] if len(readers) == 1 else None


def asks_size(node: fx.Node) -> bool:
    return raw_name(node) == "size"


class Graph:
    def __init__(self, graph: fx.Graph, findings: list[Finding]) -> None:
        self.graph, self._findings = graph, findings
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self._mode_changes = [self._places[node] for node in graph.nodes if _MODES.search(raw_name(node))]
        self._writers: dict[object, list[fx.Node]] = defaultdict(list)  # by storage
        self._replaced: set[fx.Node] = set()
        for node in graph.nodes:
            for storage in _storages(_written_by(node)):
                self._writers[storage].append(node)
            if writes_in_place(node) and node.args and example(node) is example(node.args[0]) is not None:
                self._read_after_writing(node)

    @staticmethod
    def unreadable_op(graph: fx.Graph) -> str | None:
        return next((name for name in map(raw_name, graph.nodes) if _UNREADABLE.fullmatch(name)), None)

    def calls(self, *names: str) -> Iterable[fx.Node]:
        """Those that are still in the graph when their turn comes."""
        return (node for node in list(self.graph.nodes) if name_of(node) in names and node not in self._replaced)

    def place(self, node: fx.Node) -> int:
        return self._places[node]

    def is_written(self, values: object, after: fx.Node, ignoring: Collection[fx.Node] = ()) -> bool:
        writers = (writer for storage in _storages(values) for writer in self._writers.get(storage, ()))
        return any(self.place(w) > self.place(after) and w not in ignoring and w not in self._replaced for w in writers)

    def can_merge(self, nodes: Collection[fx.Node], saved: object, results: Collection[fx.Node] = ()) -> bool:
        """Whether one op in the place of the last of `nodes` can do their work, and keep `saved` for the backward pass.

        Only the last and the other `results` may be read from outside.
        """
        first, *_, last = sorted([*nodes, *nodes], key=self.place)
        inner = [node for node in nodes if node is not last and node not in results]
        if any(user not in nodes and not asks_size(user) for node in inner for user in node.users):
            return False
        # The first node's input will answer for their sizes.
        asked = [example(node).shape for node in inner if any(map(asks_size, node.users))]
        if not all(name_of(first) != "cat" and same_sizes(shape, example(first).shape) for shape in asked):
            return False
        if any(self.place(first) < place < self.place(last) for place in self._mode_changes):
            return False
        for writer in filter(writes_in_place, nodes):  # an earlier value may be the same memory, as a no-op cast's is
            earlier = (node for node in nodes if self.place(node) < self.place(writer))
            if any(self.place(user) > self.place(writer) and user in nodes for node in earlier for user in node.users):
                return False
        return not self.is_written(saved, first, nodes)

    def add(self, before: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(function, args, kwargs)
        node.meta = {key: value for key, value in before.meta.items() if key in ("nn_module_stack", "stack_trace")}
        self._places[node] = self._places[before]
        return node

    def replace(self, nodes: Collection[fx.Node], results: dict[fx.Node, fx.Node], sized_like: fx.Node) -> None:
        """Remove `nodes`. The readers of each that is in `results` get its new node."""
        for old, new in results.items():
            new.meta["example_value"] = example(old)
            old.replace_all_uses_with(new, lambda user: user not in nodes)
        for node in sorted(nodes, key=self.place, reverse=True):
            node.replace_all_uses_with(sized_like)  # these ask only for its size
            self.graph.erase_node(node)
            self._replaced.add(node)

    def report(self, node: fx.Node, what: str, outcome: str) -> None:
        path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
        names = [
            name
            for name in re.findall(r"\w+", path)
            if name not in ("L", "self", "fn", "_modules", "__dict__", "getattr")
        ]
        self._findings.append(Finding(what, outcome, ".".join(names) or "the model"))

    def _read_after_writing(self, writer: fx.Node) -> None:
        """After `x.mul_(y)`, later nodes still name x. Naming the result instead leaves each node one value."""
        written: Any = writer.args[0]
        for user in [user for user in written.users if self.place(user) > self.place(writer)]:
            user.replace_input_with(written, writer)


def _written_by(node: fx.Node) -> object:
    if node.op in ("call_function", "call_module") and (not raw_name(node) or is_opaque_op(node.target)):
        return node.args, node.kwargs
    return node.args[:1] or node.kwargs if writes_in_place(node) else node.kwargs.get("out")


def _storages(values: object) -> list[object]:
    tensors = tree_leaves([example(value) for value in tree_leaves(values)])
    return [x.untyped_storage() for x in tensors if isinstance(x, Tensor) and is_ordinary(x)]
