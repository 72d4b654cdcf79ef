"""The entry point of `torch.compile(model, backend="mmvto_fast", options={"quantize": ..., "backend": ...})`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from mmvto_fast.nn.execution import Execution
from mmvto_fast.ops import torch_internals
from mmvto_fast.patching import explanation
from mmvto_fast.patching.compiler import maps, tokens
from mmvto_fast.patching.compiler.rewriter import Rewriter
from mmvto_fast.patching.explanation import Finding

# In this order, so that a conv or linear layer goes with the op before it if it can.
_REWRITES = (
    maps.rewrite_group_norms,
    tokens.rewrite_layer_norms,
    tokens.rewrite_gelus,
    tokens.rewrite_head_norms,
    tokens.rewrite_attentions,
    maps.rewrite_convs,
    tokens.rewrite_linears,
)
# Their inputs are never larger than their results, but PyTorch's partitioner would not think of repeating them.
_CHEAP_COPIES = ("pad", "cat", "interpolate")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    compiler: Callable[..., Any] = torch_internals.inductor,
) -> Callable[..., Any]:
    """`mode` and any other `options` are Inductor's."""
    options = dict(options or {})
    execution = Execution(options.pop("backend", "auto"), quantize=options.pop("quantize", "none"))
    findings: list[Finding] = []
    if execution.is_fused:
        _rewrite(module, execution, findings)
    with torch_internals.rebuilding_matmul_inputs():
        compiled = compiler(module, example_inputs, mode, options)

    def run(*inputs: Any) -> Any:
        explanation.note(findings)
        return compiled(*inputs)

    return run


def _rewrite(module: fx.GraphModule, execution: Execution, findings: list[Finding]) -> None:
    if name := Rewriter.unreadable_op(module.graph):
        findings.append(Finding("a whole graph", f"not fused: it calls {name}", "the model"))
        return
    graph = Rewriter(module.graph, execution, findings)
    for rewrite in _REWRITES:
        rewrite(graph)
    for node in graph.calls(*_CHEAP_COPIES):
        torch_internals.rebuild_in_backward(node)
    for body in torch_internals.checkpointed_bodies(module):
        _rewrite(body, execution, findings)
    module.graph.lint()
    module.recompile()
