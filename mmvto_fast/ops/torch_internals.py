"""Every private or undocumented name of PyTorch that the package uses, each with its reason.

`make test-oldest` checks them on torch 2.11. This module imports nothing that `import torch` has not.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode  # the one way to run a model in no memory
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # the one way to see every op
from torch.utils._pytree import tree_leaves as tree_leaves  # finds the tensors among nested arguments
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

_aten = torch.ops.aten
_CHECKPOINT = "tag_activation_checkpoint"

# What tracing puts in a plain tensor's place. No public name tells these from a subclass with its own meaning.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

# As inside a C++ op: a view is an ordinary tensor, which a caller may change in place.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

# What `nn.Conv2d.forward` calls, and what tools for seamless tiling replace.
CONV_METHOD = "_conv_forward"

# One launch for a list of tensors.
zero_each_, lerp_each_, norm_each = torch._foreach_zero_, torch._foreach_lerp_, torch._foreach_norm

# The public `scaled_dot_product_attention` hides the log-sum-exp, which skipping absent garments needs.
sdpa = SimpleNamespace(
    cudnn=_aten._scaled_dot_product_cudnn_attention.default,
    cudnn_backward=_aten._scaled_dot_product_cudnn_attention_backward.default,
    flash=_aten._scaled_dot_product_flash_attention.default,
    flash_backward=_aten._scaled_dot_product_flash_attention_backward.default,
    efficient=_aten._scaled_dot_product_efficient_attention.default,
    efficient_backward=_aten._scaled_dot_product_efficient_attention_backward.default,
    cpu=torch._scaled_dot_product_flash_attention_for_cpu,
    cpu_backward=_aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)

# The FLOP counter has no formula for these. A flash backward pass computes the scores again.
CPU_SDPA_MATMULS = {_aten._scaled_dot_product_flash_attention_for_cpu: 2, sdpa.cpu_backward.overloadpacket: 5}

# A view that `reshape` makes and does not mark as one.
UNMARKED_VIEW = _aten._unsafe_view


def constant_when_traced[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def true_unless_known(condition: Any) -> bool:
    """While tracing, for a condition on a size that may depend on data."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    return guard_or_true(condition)


def register_for_export(named_tuple: type) -> None:
    """`torch.export.save` must know a named tuple among the inputs by name, and `load` may then build one."""
    name = f"{named_tuple.__module__}.{named_tuple.__name__}"
    torch.utils._pytree._register_namedtuple(named_tuple, serialized_type_name=name)
    torch.serialization.add_safe_globals([named_tuple])


def current_stream_handle(device: int) -> int:
    """The public `torch.cuda.current_stream` builds a Stream object on every call."""
    return torch._C._cuda_getCurrentRawStream(device)


def in_forward_mode_ad() -> bool:
    """`forward_ad` can only be asked about one tensor at a time."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is in force. The fused ops have a rule for neither."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode_ad()


def in_dispatch_mode() -> bool:
    """Whether a mode such as `make_fx` or fake tensors is in force, under which a tensor's values may not be read."""
    return torch._C._len_torch_dispatch_stack() > 0


def runs_more_than_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs hooks of its own or a compiled graph. Hooks can be added, but not listed."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or module._compiled_call_impl is not None


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_gradient_hooks(parameter: Tensor) -> bool:
    """A tensor's hooks cannot be listed either."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is retained, let a long backward pass free each saved tensor as it finishes with it."""
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. No hook runs at its end."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def end_broken_capture(device: torch.device, pool: Any) -> None:
    """When CUDA has given up a capture, PyTorch's allocator and its default generator still take it to be under way."""
    with contextlib.suppress(RuntimeError):  # later versions have done this
        torch._C._cuda_endAllocateToPool(device.index, pool.id)
    generator = torch.cuda.default_generators[device.index]
    generator.graphsafe_set_state(generator.clone_state())


def step_unless(optimizer: torch.optim.Optimizer, skips: Tensor) -> None:
    """The way in which `GradScaler` has a fused optimiser skip a step on the device."""
    optimizer.found_inf = skips.float()  # type: ignore[attr-defined]
    try:
        optimizer.step()
    finally:
        del optimizer.found_inf  # type: ignore[attr-defined]


def configure_dynamo(**settings: Any) -> None:
    """The limit on a function's graphs, and the cutting of graphs under DDP, have no public switch."""
    import torch._dynamo

    for name, value in settings.items():
        setattr(torch._dynamo.config, name, value)


def inductor(module: Any, example_inputs: Any, mode: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
    """What `torch.compile` does by default with a traced graph."""
    import torch._inductor

    patches = {name.replace("-", "_"): value for name, value in options.items()}
    return torch._inductor.compile(
        module, example_inputs, torch._inductor.list_mode_options(mode or "default") | patches
    )


def rebuilding_matmul_inputs() -> contextlib.AbstractContextManager[Any]:
    """Let a compiled backward pass repeat cheap ops even where it must write their results out for a matmul."""
    import torch._functorch.config

    bans = ("materialized_backward", "used_far_apart", "long_fusible_chains")
    return torch._functorch.config.patch({f"ban_recompute_{ban}": False for ban in bans})


def rebuild_in_backward(node: Any) -> None:
    """The mark that `torch.utils.checkpoint` leaves on the nodes of a traced graph, for one node."""
    node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": 0}


def is_rebuilt(node: Any) -> bool:
    return "recompute" in node.meta


def is_opaque_op(target: object) -> bool:
    """Whether a traced call may write to any argument: it holds a graph of its own, or its schema says so."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(is_opaque_op(getattr(target, name)) for name in target.overloads())
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() != _CHECKPOINT
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def checkpointed_bodies(module: Any) -> list[Any]:
    """The graphs that a traced graph calls through `torch.utils.checkpoint`."""
    calls = [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == _CHECKPOINT]
    return [getattr(module, name) for name in dict.fromkeys(call.args[0].target for call in calls)]


def retaining_compiled_graphs(retains: bool) -> contextlib.AbstractContextManager[Any]:
    """A compiled backward pass writes over its saved tensors, and so cannot run twice, unless compiled in here."""
    if not retains:
        return contextlib.nullcontext()
    import torch._functorch.config

    return torch._functorch.config.patch(donated_buffer=False)


@contextlib.contextmanager
def cpu_autocast_as_on_cuda(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Give the CPU's autocast these rules, for the ops that CUDA's has one for. Nothing public asks, or undoes this."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):
            library.impl(name, kernel, "AutocastCPU")
    try:
        yield
    finally:
        library._destroy()


def raw_events(profiler: Any) -> list[Any]:
    """The public events fold each allocation into an op, and lose their order."""
    return profiler.profiler.kineto_results.events()
