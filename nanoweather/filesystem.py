"""Atomic writes and file locks."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nanoweather.data import InputError

NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def hold_lock(path: Path, message: str) -> Iterator[None]:
    """Hold an exclusive lock on an existing file or directory. Raise InputError(message) if another process has it."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_WRONLY)  # NFS locks only writable files
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.path.samestat(os.fstat(descriptor), path.stat())  # its last holder may have removed it
        except BlockingIOError, FileNotFoundError:
            is_locked = False
        except OSError:
            is_locked = True  # some cluster file systems do not support locks
        if not is_locked:
            raise InputError(message)
        yield
    finally:
        os.close(descriptor)


def sync_file(path: Path) -> None:
    """Flush a file to the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def hold_staging_directory(path: Path) -> Iterator[Path]:
    """Create and lock the hidden directory in which the new contents of `path` are written."""
    message = f"another process is writing {path}. Wait for it, or choose another path"
    staging_directory = path.with_name(f".{path.name}.staging")
    lock_path = staging_directory / "lock"
    with contextlib.suppress(FileExistsError):  # exist_ok=True fails if another writer removes it during the call
        staging_directory.mkdir()
    try:
        with contextlib.ExitStack() as stack:
            try:
                lock_path.touch()
                stack.enter_context(hold_lock(lock_path, message))
            except FileNotFoundError:  # another writer has just removed the directory
                raise InputError(message) from None
            stack.callback(lock_path.unlink, missing_ok=True)  # runs while the lock is still held
            yield staging_directory
    finally:
        with contextlib.suppress(OSError):  # it is not empty if another writer has it
            staging_directory.rmdir()


def roll_back_write(path: Path, staging_directory: Path) -> None:
    """Remove the staged files. If a write stopped between its two renames, first restore the directory at `path`."""
    replaced_path = staging_directory / "replaced"
    if os.path.lexists(replaced_path / path.name) and not os.path.lexists(path):
        (replaced_path / path.name).rename(path)
    if replaced_path.exists():  # rename it first, so that a partly deleted directory is never restored
        shutil.rmtree(staging_directory / "obsolete", ignore_errors=True)
        replaced_path.rename(staging_directory / "obsolete")
    for name in "obsolete", "new":
        shutil.rmtree(staging_directory / name, ignore_errors=True)


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and move it to `path` if the block succeeds.

    A failure leaves `path` as it was, and a second writer is refused. After SIGKILL, the next write to `path`
    first rolls back the killed one.
    """
    with hold_staging_directory(path) as staging_directory:
        roll_back_write(path, staging_directory)
        try:
            temporary_path = staging_directory / "new" / path.name
            temporary_path.parent.mkdir()
            yield temporary_path
            for file_path in filter(Path.is_file, temporary_path.parent.rglob("*")):
                sync_file(file_path)
            if path.is_dir() and temporary_path.is_dir():  # rename() cannot replace a directory that has contents
                (staging_directory / "replaced").mkdir()
                path.rename(staging_directory / "replaced" / path.name)
            temporary_path.replace(path)
        finally:
            roll_back_write(path, staging_directory)


@contextlib.contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failed write in the block into an InputError that names `path` and the cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save and netCDF4 report a failed write as a RuntimeError
        if isinstance(error, OSError) and error.errno not in NO_SPACE_ERRORS:
            raise InputError(f"could not write {path} ({error.strerror or error}). Nothing saved is lost") from None
        cause = error.strerror if isinstance(error, OSError) else f"the disk or your quota may be full: {error}"
        raise InputError(
            f"could not write {path} ({cause}). Nothing saved is lost: free some space and rerun"
        ) from None


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` if the block succeeds. A kill or a full disk leaves `path` as it was."""
    with report_write_errors(path), atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        yield file
