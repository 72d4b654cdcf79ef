"""A lock that one job holds at a time, and that a killed job does not keep.

It is a POSIX lock, which dies with its process, works over NFS and is not inherited by a loader's workers. Where the
file system has none, as on some Lustre mounts, each job makes a file named after its process and keeps touching it.
"""

import errno
import fcntl
import hashlib
import os
import random
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 30.0  # after which a job on another machine counts as dead
PROCESS_NAME = re.compile(r"[0-9a-f]{12}-\d+-\d+")
_NO_POSIX_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
_TIE_BREAKS = 4
# A POSIX lock does not keep out its own process, and closing any descriptor of its file releases it.
_holders: dict[tuple[int, str], object] = {}


@contextmanager
def locked(lock: Path) -> Iterator[None]:
    """Raises `BlockingIOError` if another job or thread holds `lock`, a file that exists only while it is held."""
    key, holder = (os.getpid(), os.path.realpath(lock)), object()
    if _holders.setdefault(key, holder) is not holder:
        raise BlockingIOError
    with ExitStack() as stack:
        stack.callback(_holders.pop, key)
        lock = Path(key[1])
        try:
            stack.enter_context(_posix_lock(lock))
        except OSError as error:
            if error.errno not in _NO_POSIX_LOCKS:
                raise
            lock.unlink(missing_ok=True)
            stack.enter_context(_heartbeat_lock(lock))
        yield


@contextmanager
def _posix_lock(lock: Path) -> Iterator[None]:
    while True:
        with lock.open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except PermissionError as error:  # POSIX allows either error
                raise BlockingIOError from error
            if lock.exists() and os.path.samestat(os.fstat(file.fileno()), lock.stat()):  # else its holder just left
                try:
                    yield
                finally:
                    with suppress(OSError):
                        lock.unlink()
                return


@contextmanager
def _heartbeat_lock(lock: Path) -> Iterator[None]:
    """Each job announces itself before it looks for others, so two cannot both find themselves alone."""
    prefix = f"{lock.name}."
    ours = lock.with_name(prefix + _process_name(os.getpid()))
    for _ in range(_TIE_BREAKS):
        with _beating(ours):
            others = [path for path in lock.parent.iterdir() if path.name.startswith(prefix) and path != ours]
            others = [path for path in others if PROCESS_NAME.fullmatch(path.name.removeprefix(prefix))]
            if not any(map(_is_alive, others)):
                for dead in others:
                    dead.unlink(missing_ok=True)
                yield
                return
        time.sleep(random.SystemRandom().uniform(0, HEARTBEAT_SECONDS / 4))  # the other may have stepped back too
    raise BlockingIOError


@contextmanager
def _beating(path: Path) -> Iterator[None]:
    def beat() -> None:
        while not stopped.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                path.touch()

    path.touch()
    stopped, heart = threading.Event(), threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        stopped.set()
        heart.join()
        with suppress(OSError):
            path.unlink()


def _is_alive(path: Path) -> bool:
    """A process of this machine is looked up. Another's file is watched, so that no two clocks are compared."""
    name = path.suffix[1:]
    machine, pid, _ = name.split("-")
    try:
        if machine == _machine():
            return name == _process_name(int(pid))
        first, deadline = _last_beat(path), time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            if _last_beat(path) != first:
                return True
    except (FileNotFoundError, ProcessLookupError):
        pass
    return False


def _last_beat(path: Path) -> int:
    with path.open() as file:  # opening it makes a network file system ask its server
        return os.fstat(file.fileno()).st_mtime_ns


def _machine() -> str:
    """The same for processes that can look each other up: one boot, one container and one user."""
    facts = Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid"), os.getuid()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _process_name(pid: int) -> str:
    """With its start time, as a pid is used again."""
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    if state == b"Z":
        raise ProcessLookupError
    return f"{_machine()}-{pid}-{int(fields[18])}"
