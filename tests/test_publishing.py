import errno
import fcntl
import os
import signal
import time
from multiprocessing import get_context

import pytest

from mmvto_fast import locking
from mmvto_fast.publishing import claimed_file, claimed_folder, held_folder, write_file, write_together

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FORK = get_context("fork")


@pytest.fixture(params=["local", "no locks or links"], autouse=True)
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.05)
    if request.param != "local":
        monkeypatch.setattr(fcntl, "lockf", unsupported)
        monkeypatch.setattr(os, "link", unsupported)
    return request.param


def text(content):
    return lambda draft: draft.write_text(content)


def folder_of(content):
    return lambda draft: (draft.mkdir(), (draft / "a").write_text(content))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_is_new_or_an_earlier_output(tmp_path):
    out = tmp_path / "new" / "a.json"
    with claimed_file(out) as output:
        output.publish(text("first"))
    for is_ours in (None, lambda path: False, lambda path: int(path.read_text())):
        with pytest.raises(ValueError, match="exists already"), claimed_file(out, is_ours):
            pass
    out.chmod(0o640)
    (tmp_path / "link").symlink_to(out)
    with claimed_file(tmp_path / "link", lambda path: path.read_text() == "first") as output:
        output.publish(text("second"))
    assert (out.read_text(), out.stat().st_mode & 0o777, names(out.parent)) == ("second", 0o640, ["a.json"])


def test_a_path_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "file" / "below", tmp_path / "pipe", tmp_path / ("x" * 300)):
        for claim in (claimed_file, claimed_folder, lambda path: held_folder(path, set)):
            with pytest.raises((OSError, ValueError), match=path.name), claim(path):
                pass
    assert names(tmp_path) == ["file", "pipe"]


@pytest.mark.parametrize("earlier", [False, True])
def test_what_appears_meanwhile_stays_and_so_does_the_work(tmp_path, earlier):
    out = tmp_path / "a.txt"
    (tmp_path / "a-1.txt").write_text("older")
    if earlier:
        out.write_text("earlier")
    with claimed_file(out, lambda _: True) as output:
        out.write_text("theirs")
        with pytest.raises(ValueError, match=r"result is in .*a-2\.txt"):
            output.publish(text("ours"))
    assert [(tmp_path / name).read_text() for name in names(tmp_path)] == ["older", "ours", "theirs"]


def test_a_folder_appears_whole_and_replaces_only_an_empty_one(tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("empty", "new"):
        with claimed_folder(tmp_path / name) as output:
            output.publish(folder_of("ours"))
        with pytest.raises(ValueError, match="exists already"), claimed_folder(tmp_path / name):
            pass
    with claimed_folder(tmp_path / "raced") as output:
        folder_of("theirs")(tmp_path / "raced")
        with pytest.raises(ValueError, match="raced-1"):
            output.publish(folder_of("ours"))
    assert [(tmp_path / name / "a").read_text() for name in names(tmp_path)] == ["ours", "ours", "theirs", "ours"]


def test_a_failure_leaves_the_old_files_and_nothing_else(tmp_path):
    def full_disk(draft):
        draft.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match=r"cannot write .*No space"):
        write_together(tmp_path, {"a": text("new"), "b": full_disk})
    with pytest.raises(OSError, match="No space"), claimed_file(tmp_path / "x" / "y" / "z") as output:
        output.publish(full_disk)
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


def test_a_second_job_is_refused_until_the_first_is_killed(tmp_path):
    def first_job():
        with held_folder(tmp_path, set):
            write_file(tmp_path / "a", lambda draft: (draft.touch(), started.set(), time.sleep(60)))

    started, job = FORK.Event(), FORK.Process(target=first_job)
    job.start()
    try:
        assert started.wait(30)
        with pytest.raises(OSError, match="another job is using"), held_folder(tmp_path, set):
            pass
    finally:
        os.kill(job.pid, signal.SIGKILL)
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)  # dead, and not yet reaped
    found = []
    with held_folder(tmp_path, found.append):
        with pytest.raises(OSError, match="another job is using"), held_folder(tmp_path, set):
            pass
        write_file(tmp_path / "a", text("whole"))
    job.join()
    assert (found, names(tmp_path)) == ([set()], ["a"])


def test_jobs_that_race_never_hold_a_folder_together(tmp_path):
    def add_ten():
        added = 0
        while added < 10:
            try:
                with locking.locked(tmp_path / ".lock"):
                    total = int(counter.read_text())
                    time.sleep(0.001)
                    counter.write_text(str(total + 1))
                    added += 1
            except BlockingIOError:
                time.sleep(0.001)

    counter = tmp_path / "counter"
    counter.write_text("0")
    jobs = [FORK.Process(target=add_ten) for _ in range(3)]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    assert (counter.read_text(), names(tmp_path)) == ("30", ["counter"])


@pytest.mark.parametrize("file_system", ["no locks or links"], indirect=True)
def test_a_job_on_another_machine_holds_a_folder_while_its_heart_beats(tmp_path, monkeypatch):
    theirs = tmp_path / ".lock.0123456789ab-7-7"
    with locking._beating(theirs), pytest.raises(OSError, match="another job"), held_folder(tmp_path, set):
        pass
    theirs.touch()
    monkeypatch.setattr(locking, "SILENT_SECONDS", 0.1)
    with held_folder(tmp_path, set):
        assert not theirs.exists()
