"""Atomic file replacement and advisory locking.

A killed writer leaves either the old file or the new one, and concurrent writers are serialized.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Literal

HAS_LOCKS = sys.platform != "win32"
TEMPORARY_SUFFIX_BYTES = 6  # random bytes that keep the temporary files of unlocked writers distinct


def open_regular_file(path: str, mode: Literal["rb", "r+b"]) -> BinaryIO:
    """Open `path`, or raise `OSError` if it is not a regular file.

    Opening a named pipe would block indefinitely, and a device file must not be replaced.
    """
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError("it is not a regular file")
    return open(path, mode)


@contextmanager
def lock_file(path: str) -> Iterator[BinaryIO]:
    """Yield the open file under an exclusive `flock`, which the operating system releases if the process is killed."""
    if not HAS_LOCKS:
        raise OSError("this system lacks the file locks that serialize concurrent updates")
    import fcntl

    while True:
        with open_regular_file(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The previous lock holder may have replaced the file. The new inode has a separate lock, so retry on it.
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                yield file
                return


def replace_file(path: str, buffers: Iterable[Any], is_locked: bool) -> None:
    """Write the bytes-like `buffers` to a temporary file, flush it to disk and rename it to `path`.

    If the caller holds the lock, the temporary name is fixed, so that killed writers leave at most one stale file.
    """
    directory, name = os.path.split(path)
    unique_suffix = "" if is_locked else os.urandom(TEMPORARY_SUFFIX_BYTES).hex() + "."
    temporary_path = os.path.join(directory, f".{name}.{unique_suffix}partial")
    with suppress(FileNotFoundError):
        os.unlink(temporary_path)
    try:
        with open(temporary_path, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            file.writelines(buffers)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary_path)
        raise
    with suppress(OSError):  # where a directory can be synced, this makes the rename durable after a power failure
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
