"""Signals ask a run to save and stop at the end of its step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """A list to which each stop signal is added as it arrives. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def starting_workers() -> Iterator[None]:
    """A process forked in here never receives a stop signal, unless it waits for one as `obey_only_parent` does."""
    mask, on_child = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS), signal.getsignal(signal.SIGCHLD)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # A DataLoader's handler raises wherever the run is when a worker dies, even half way through an update.
        # Without it, the loader raises when it next waits for that worker.
        signal.signal(signal.SIGCHLD, on_child)


def obey_only_parent(_worker: int) -> None:
    """For a loader's workers. Slurm, torchrun and Ctrl-C signal them too, and their death would abort the last step."""

    def wait() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            continue
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
