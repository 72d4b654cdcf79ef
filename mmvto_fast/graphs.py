"""CUDA graphs, because a pass at batch 1 is thousands of launches, and Python takes longer over them than the GPU."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from mmvto_fast.ops.torch_internals import end_broken_capture, tree_leaves, tree_map_only


class Recorder:
    """A stream and a memory pool, which all its graphs share. So each replay may overwrite any graph's results."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # the default stream cannot be captured
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()

    def launch[T](self, function: Callable[[], T]) -> T:
        """Run it plainly, which compiles its kernels, in the graphs' own memory: a pass then needs no room twice."""
        with self._on_stream(), torch.cuda.use_mem_pool(self._pool, self._device):
            return function()

    def capture[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """For a function that has been launched. It must read no tensor's values, and copy none from the host."""
        graph = torch.cuda.CUDAGraph()
        with self._on_stream():
            # A loader's pinning thread and NCCL's watchdog may call CUDA meanwhile.
            graph.capture_begin(self._pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                with _refusing_syncs():
                    result = function()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:
                    end_broken_capture(self._device, self._pool)
                    raise

        def replay() -> T:
            graph.replay()
            return result

        return replay

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """The pool serves one thread, so the backward pass stays on this one."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.stream(self._stream),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            caller.wait_stream(self._stream)


@contextlib.contextmanager
def _refusing_syncs() -> Iterator[None]:
    """PyTorch then raises before CUDA would, which leaves the capture whole and the error readable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not see every sync
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def signature(inputs: Any, device: torch.device) -> Hashable:
    """Equal for nested inputs that one graph can serve. It keeps whatever was on the host when it was captured."""

    def of(leaf: Any) -> Hashable:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf.shape, leaf.dtype, None if leaf.device == device else tuple(leaf.flatten().tolist())

    return tuple(map(of, tree_leaves(inputs)))


def own_copy[T](inputs: T) -> T:
    """Of nested inputs, for a graph to read."""
    return tree_map_only(Tensor, Tensor.clone, inputs)


def refill[T](own: T, inputs: T) -> None:
    for target, source in zip(tree_leaves(own), tree_leaves(inputs), strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
