"""Makes Triton's interpreter fit to judge kernels.

As shipped it holds bf16 as raw uint16, so casts truncate and arithmetic is garbage; it lets accesses run out of
bounds; masked loads give 0 where a card gives anything; and 3.6 cannot take a runtime loop bound with numpy 2.4.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

_argument_extents = []


def repair():
    _repair_bfloat16()
    _repair_loop_bounds()
    _check_memory_accesses()
    _skip_idle_work()
    np.seterr(all="ignore")  # a card overflows silently too


def _wraps(owner, name):
    """Replace `owner.name` by the decorated function, which receives the original first."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))

    return install


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widened(handle):
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded_to_bfloat16(values):
    rounded = torch.tensor(np.asarray(values, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _repair_bfloat16():
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded_to_bfloat16([value])

    @_wraps(InterpreterBuilder, "cast_impl")
    def cast(original, builder, source, target):
        if target.scalar == tl.bfloat16:
            return _rounded_to_bfloat16(_widened(source).data)
        return original(builder, _widened(source), target)

    @_wraps(InterpreterBuilder, "create_dot")
    def dot(original, builder, left, right, *rest):
        return original(builder, _widened(left), _widened(right), *rest)

    @_wraps(InterpreterBuilder, "binary_op")
    def binary(original, builder, left, right, operation):
        result = original(builder, _widened(left), _widened(right), operation)
        return _rounded_to_bfloat16(result.data) if _is_bfloat16(left) and result.data.dtype != bool else result

    @_wraps(InterpreterBuilder, "unary_op")
    def unary(original, builder, operand, operation):
        result = original(builder, _widened(operand), operation)
        return _rounded_to_bfloat16(result.data) if _is_bfloat16(operand) else result


def _repair_loop_bounds():
    @_wraps(interpreter, "_patch_lang_tensor")
    def patch(original, tensor_class, scope):
        original(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda tensor: int(tensor.handle.data.item()))


def _skip_idle_work():
    """Half of the time went on overflow checks that nothing reads, and on patching the language at each nested call."""
    builder, patched = interpreter.interpreter_builder, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    @_wraps(GridExecutor, "__call__")
    def launch(original, *args, **kwargs):
        patched.clear()
        return original(*args, **kwargs)

    @_wraps(interpreter, "_patch_lang")
    def patch_once_a_module(original, function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return original(function)


def _extent(tensor):
    """The addresses from a tensor's first element to just past its last."""
    if tensor.numel() == 0:
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _require_in_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size == 0:
        return
    lowest, highest = int(addresses.min()), int(addresses.max())
    if not any(start <= lowest and highest < end for start, end in _argument_extents):
        raise IndexError("a kernel reached outside its arguments")


def _check_memory_accesses():
    @_wraps(GridExecutor, "_init_args_hst")
    def record_arguments(original, executor, args, kwargs):
        host_arguments = original(executor, args, kwargs)
        leaves = [
            leaf if torch.is_tensor(leaf) else getattr(leaf, "base", None)  # a descriptor holds its tensor as `base`
            for leaf in tree_leaves(host_arguments)
        ]
        _argument_extents[:] = [_extent(leaf) for leaf in leaves if torch.is_tensor(leaf)]
        return host_arguments

    @_wraps(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, other, *rest, **options):
        _require_in_bounds(pointers, mask)
        if other is None and (element := pointers.get_element_ty()).is_floating():
            other = builder.cast_impl(
                TensorHandle(np.full(pointers.data.shape, np.nan, np.float32), tl.float32), element
            )
        return original(builder, pointers, mask, other, *rest, **options)

    @_wraps(InterpreterBuilder, "create_masked_store")
    def store(original, builder, pointers, value, mask, *rest):
        _require_in_bounds(pointers, mask)
        return original(builder, pointers, value, mask, *rest)

    @_wraps(InterpreterBuilder, "create_atomic_rmw")
    def atomic(original, builder, operation, pointers, value, mask, *rest):
        _require_in_bounds(pointers, mask)
        return original(builder, operation, pointers, value, mask, *rest)
