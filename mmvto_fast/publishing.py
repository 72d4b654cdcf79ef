"""The one way of writing outputs: checked before the work starts, atomic, and safe against a second job.

    with claimed_file(out, is_ours) as output:      # a result that appears at once; likewise `claimed_folder`
        result = work()
        output.publish(lambda draft: draft.write_text(result))

    with held_folder(out, check):                   # a folder that fills as the job goes on
        write_file(out / "sheet.png", sheet.save)

A killed job leaves only hidden lock and draft files, which the next job ignores or clears.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from mmvto_fast.locking import PROCESS_NAME, locked

LOCK_FILE = ".lock"
_INCOMING = ".mmvto-incoming"
_LOCK_OR_DRAFT = re.compile(rf"\..+\.partial|(\..+)?\.lock(\.{PROCESS_NAME.pattern})?")

Writer = Callable[[Path], object]  # makes a file or a folder at the path that it is given


class Output:
    """A path that this job has claimed. A file that only grows may be appended to at `path`, and never published."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._found = _identity(path)

    def publish(self, write: Writer) -> None:
        """If another program has changed the path since it was claimed, this keeps the work beside it, and raises."""
        with _drafted(self.path, write) as draft:
            if self._found and _identity(self.path) == self._found:
                shutil.copymode(self.path, draft)
                draft.replace(self.path)
            elif not _move_if_free(draft, self.path):
                spares = (self.path.with_stem(f"{self.path.stem}-{number}") for number in count(1))
                kept = next(spare for spare in spares if _move_if_free(draft, spare))
                raise ValueError(
                    f"{self.path} was written by something else meanwhile, and is left as it is; "
                    f"this job's result is in {kept}"
                )
        self._found = _identity(self.path)


@contextmanager
def claimed_file(path: Path, is_ours: Callable[[Path], object] | None = None) -> Iterator[Output]:
    """Claim a file that is new, or that `is_ours` recognises as an earlier output. An error from it means no."""
    with _claimed(path) as output:
        if output.path.exists():
            if not (is_ours and output.path.is_file()):
                raise ValueError(f"{path} exists already; give a new file")
            refusal = f"{path} exists already, and is not this command's to replace; give a new file"
            try:
                recognised = is_ours(output.path)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(refusal) from error
            if not recognised:
                raise ValueError(refusal)
            if not os.access(output.path, os.W_OK):
                raise PermissionError(f"cannot write {path}: it is read-only")
        yield output


@contextmanager
def claimed_folder(folder: Path) -> Iterator[Output]:
    """Claim a new or empty folder, which will appear whole or not at all."""
    with _claimed(folder) as output:
        if output.path.exists() and (not output.path.is_dir() or any(output.path.iterdir())):
            raise ValueError(f"{folder} exists already; give a new or empty folder")
        if output.path.is_mount() or output.path == Path.cwd():
            raise ValueError(f"{folder} cannot be replaced as a whole; give a new folder inside it")
        yield output


@contextmanager
def held_folder(folder: Path, check: Callable[[set[str]], object]) -> Iterator[None]:
    """Hold `folder` for this job alone. `check` gets the names in it, and raises unless the job may write there.

    A folder that this makes is removed again if the job leaves it empty.
    """
    with _holding(folder, folder / LOCK_FILE):
        _move_incoming(folder)
        check({path.name for path in folder.iterdir() if not _LOCK_OR_DRAFT.fullmatch(path.name)})
        yield


def write_file(path: Path, write: Writer) -> None:
    """Make or replace a file in a folder that this job holds. A crash or a full disk leaves the old file whole."""
    with _drafted(path, write) as draft:
        draft.replace(path)


def write_together(folder: Path, writers: Mapping[str, Writer]) -> None:
    """As `write_file`, for files that must match: at any moment `current` gives all the old ones or all the new.

    They appear at once in a hidden folder, and are then moved out of it. The next job finishes that for a killed one.
    """

    def write_all(draft: Path) -> None:
        draft.mkdir()
        for name, write in writers.items():
            write(draft / name)

    _move_incoming(folder)
    with _drafted(folder / _INCOMING, write_all, shown=folder / next(iter(writers))) as draft:
        draft.rename(folder / _INCOMING)
    _move_incoming(folder)


def current(folder: Path, name: str) -> Path:
    """Where to read a file of `write_together`."""
    return incoming if (incoming := folder / _INCOMING / name).exists() else folder / name


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _claimed(path: Path) -> Iterator[Output]:
    target = Path(os.path.realpath(path))  # through a link, not over it
    if target.exists() and not (target.name and (target.is_file() or target.is_dir())):
        raise ValueError(f"cannot write {path}: it is no ordinary file or folder")
    with _holding(path, target.with_name(f".{target.name}{LOCK_FILE}")):
        yield Output(target)


@contextmanager
def _holding(output: Path, lock: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with _writing(output):
            for folder in reversed(lock.parents):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    stack.callback(_remove_if_empty, folder)
            stack.enter_context(locked(lock))
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        raise OSError(f"another job is using {path}") from error
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from error


@contextmanager
def _drafted(path: Path, write: Writer, shown: Path | None = None) -> Iterator[Path]:
    # A folder, so that the next write also clears the temporary file that a killed safetensors leaves beside its own.
    scratch = path.with_name(f".{path.name}.partial")
    draft = scratch / path.name
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        with _writing(shown or path):
            scratch.mkdir(parents=True)
            write(draft)
            for part in (*draft.rglob("*"), draft):
                if part.is_file():  # what the umask allows; safetensors gives the owner alone access
                    with suppress(PermissionError):  # a file system without modes
                        part.chmod(scratch.stat().st_mode & 0o666)
                sync(part)
        yield draft
        sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move_incoming(folder: Path) -> None:
    if (incoming := folder / _INCOMING).exists():
        with _writing(folder):
            for path in list(incoming.iterdir()):
                path.replace(folder / path.name)
            sync(folder)
            incoming.rmdir()


def _move_if_free(draft: Path, path: Path) -> bool:
    try:
        os.link(draft, path)  # unlike a rename, it never replaces
    except OSError:  # the path is taken, or the draft is a folder, or the file system has no hard links
        if os.path.lexists(path):
            return False
        draft.rename(path)
    return True


def _identity(path: Path) -> tuple[int, int, int] | None:
    """Changes when the file, or the folder's list of entries, does."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
