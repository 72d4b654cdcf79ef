"""Runs a function in a process of its own, so that a kernel which crashes or hangs costs one result and no more."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

# Torch imports the last one at its first backward pass, which takes a second.
_PRELOADED = ["mmvto_fast.bench.doctor", "triton", "torch.fx.experimental.symbolic_shapes"]


class ChildFailedError(RuntimeError):
    """The child raised, died or ran out of time."""


def call_isolated[R](function: Callable[..., R], *arguments: object, timeout: float) -> R:
    # A fork server imports torch once and never touches CUDA, so each child starts at once with a clean context.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(sender, function, arguments))
    child.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            raise ChildFailedError(f"no result within {timeout:g} s")
        result, problem = receiver.recv()
    except EOFError:
        child.join()
        code = child.exitcode or 0
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        raise ChildFailedError(f"the process {ending}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()
    if problem is not None:
        raise ChildFailedError(problem)
    return result


def _serve(sender: Connection, function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
    os.dup2(2, 1)  # whatever a library prints must stay out of the parent's JSON
    try:
        sender.send((function(*arguments), None))
    except Exception as error:
        sender.send((None, f"{type(error).__name__}: {error}"))
