"""Every private or undocumented name of PyTorch that the package uses, each with its reason.

`make test-oldest` checks them on the oldest supported version. This module imports nothing that `import torch` has not.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

_F = TypeVar("_F", bound=Callable[..., Any])
_aten = torch.ops.aten

# What tracing puts in a plain tensor's place. No public name tells these from a subclass with its own meaning.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)

# As inside a C++ op: a view is an ordinary tensor, which a caller may change in place.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView

# What `nn.Conv2d.forward` calls, and what tools for seamless tiling replace.
CONV_METHOD = "_conv_forward"

# One launch for a list of tensors.
zero_each_ = torch._foreach_zero_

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


def constant_when_traced(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would take a second to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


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


def has_gradient_hooks(parameter: Tensor) -> bool:
    """A tensor's hooks cannot be listed either."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is retained, let a long backward pass free each saved tensor as it finishes with it."""
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
