import errno
import fcntl
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nanoweather import filesystem
from nanoweather.data import InputError

# Replaces the directory argv[1], and sends itself SIGKILL before the call number argv[2] that changes the file system.
KILLED_WRITER = """
import itertools, os, pathlib, signal, sys
from nanoweather import filesystem

calls = itertools.count()

def kill_at_call(event, arguments):
    if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(calls) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_call)
with filesystem.atomic_path(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.mkdir()
    for name in "ab":
        (temporary_path / name).write_text("new")
"""


def write_directory(path, text):
    with filesystem.atomic_path(path) as temporary_path:
        temporary_path.mkdir()
        for name in "ab":
            (temporary_path / name).write_text(text)


def read_directory(path):
    return [(path / name).read_text() for name in "ab"]


def test_atomic_write_replaces_the_file_only_at_the_end(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with filesystem.atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), r"No space left on device\).*free some space"),
        (RuntimeError("unexpected pos"), "may be full: unexpected pos"),
        (OSError(errno.EACCES, "Permission denied"), r"Permission denied\). Nothing saved is lost$"),
    ],
)
def test_failed_write_keeps_the_file_and_names_the_cause(tmp_path, error, message):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(InputError, match=message), filesystem.atomic_write(path) as file:
        file.write(b"new")
        raise error
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["file"]


def test_second_writer_is_refused_without_affecting_the_first(tmp_path):
    path = tmp_path / "file"
    with filesystem.atomic_write(path) as file:
        file.write(b"first")
        for _ in range(2):
            with pytest.raises(InputError, match="another process is writing"), filesystem.atomic_write(path):
                pass
    assert path.read_text() == "first"


def test_lock_on_a_file_that_was_replaced_after_opening_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "lock"
    path.touch()
    flock = fcntl.flock

    def replace_then_lock(descriptor, operation):
        path.unlink()
        path.touch()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", replace_then_lock)
    with pytest.raises(InputError, match="busy"), filesystem.hold_lock(path, "busy"):
        pass


def test_write_succeeds_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def fail_to_lock(descriptor, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_to_lock)
    write_directory(tmp_path / "directory", "new")
    assert read_directory(tmp_path / "directory") == ["new", "new"]


def test_concurrent_writers_are_mutually_exclusive(tmp_path):
    path = tmp_path / "counter"
    path.write_text("0")

    def increment_counter(_):
        try:
            with filesystem.atomic_path(path) as temporary_path:
                temporary_path.write_text(str(int(path.read_text()) + 1))
        except InputError:
            return 0
        return 1

    with ThreadPoolExecutor(4) as pool:
        success_count = sum(pool.map(increment_counter, range(1000)))
    assert success_count > 1
    assert int(path.read_text()) == success_count


def test_interrupt_between_the_renames_restores_the_directory(tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    path = tmp_path / "directory"
    write_directory(path, "old")
    monkeypatch.setattr(Path, "replace", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_directory(path, "new")
    assert read_directory(path) == ["old", "old"]
    assert os.listdir(tmp_path) == ["directory"]


def test_next_write_rolls_back_a_sigkill_at_any_point(tmp_path):
    path = tmp_path / "directory"
    was_absent = []
    for call_index in range(100):
        write_directory(path, "old")
        command = [sys.executable, "-B", "-c", KILLED_WRITER, path, str(call_index)]
        exit_code = subprocess.run(command, cwd=Path(__file__).parents[1], check=False).returncode
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
        was_absent.append(not path.exists())
        with pytest.raises(KeyboardInterrupt), filesystem.atomic_path(path):
            raise KeyboardInterrupt
        assert read_directory(path) in (["old", "old"], ["new", "new"])
        assert os.listdir(tmp_path) == ["directory"]
    assert sum(was_absent) == 1  # the kill between the two renames
    assert read_directory(path) == ["new", "new"]
