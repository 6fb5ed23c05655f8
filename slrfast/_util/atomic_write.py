"""Atomic file writes and inter-process file locks."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from typing import BinaryIO
lazy import errno
lazy import fcntl
lazy import msvcrt

# This limit keeps the lock file's name within 255 bytes. Paths with a common prefix of this length
# share a lock.
_MAX_NAME_LENGTH = 60


@contextlib.contextmanager
def add_path_to_errors(path: str | os.PathLike[str], alias: str | None = None) -> Iterator[None]:
    """Re-raise an OSError with the filename `path` if its filename is None or `alias`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, alias):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextlib.contextmanager
def stage_file(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the path of an empty temporary file that replaces `path` if the block succeeds."""
    target_path = os.path.realpath(path)
    temporary_path = os.path.join(
        os.path.dirname(target_path), f".slrfast-{os.urandom(8).hex()}.tmp"
    )
    try:
        with add_path_to_errors(path, temporary_path):
            open(temporary_path, "xb").close()
            mode = stat.S_IMODE(os.stat(path).st_mode) if os.path.exists(path) else None
            if mode is not None:  # Apply the existing file's permissions before any write.
                os.chmod(temporary_path, mode | stat.S_IWUSR)
            yield temporary_path
            if mode is not None:
                os.chmod(temporary_path, mode)
            os.replace(temporary_path, target_path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_path)


@contextlib.contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that is synced to disk and then atomically replaces `path`."""
    if os.path.exists(path) and not os.path.isfile(path):  # Never replace a pipe or a device.
        with add_path_to_errors(path), open(path, "wb") as stream:
            yield stream
        return
    with stage_file(path) as temporary_path, open(temporary_path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def lock_file(path: str) -> Iterator[None]:
    """Block until no other process holds the lock of `path`, and hold it for the `with` block.

    The lock is taken on an empty sibling file, because an atomic write replaces `path` itself. The
    operating system releases it when the process dies, so a leftover lock file blocks nothing.
    """
    directory, name = os.path.split(os.path.realpath(path))
    lock_path = os.path.join(directory, f".{name[:_MAX_NAME_LENGTH]}.lock")
    with contextlib.ExitStack() as stack:
        with add_path_to_errors(lock_path):
            stack.enter_context(_acquire_lock(lock_path))
        yield


if sys.platform == "win32":

    @contextlib.contextmanager
    def _acquire_lock(lock_path: str) -> Iterator[None]:
        """Lock byte 0 of `lock_path`. Never delete the file: a concurrent `open` would fail."""
        with open(os.open(lock_path, os.O_CREAT | os.O_RDWR), "rb", buffering=0) as file:
            while True:
                try:
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    # LK_LOCK reports EDEADLOCK when it times out, after 10 attempts.
                    if error.errno != errno.EDEADLOCK:
                        raise
            try:
                yield
            finally:
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

else:

    @contextlib.contextmanager
    def _acquire_lock(lock_path: str) -> Iterator[None]:
        """Lock the file with flock, and delete it before releasing the lock."""
        while True:
            with open(_open_lock_file(lock_path), "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if not _is_same_inode(file.fileno(), lock_path):
                    continue  # The previous holder deleted this inode: lock the current one.
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(lock_path)
                return

    def _open_lock_file(lock_path: str) -> int:
        """Open `lock_path` with write access if permitted, which an exclusive NFS lock requires."""
        try:
            return os.open(lock_path, os.O_CREAT | os.O_RDWR, 0o666)
        except PermissionError:  # Another user created the lock file.
            return os.open(lock_path, os.O_CREAT | os.O_RDONLY, 0o666)

    def _is_same_inode(descriptor: int, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(path))
        except FileNotFoundError:
            return False
