"""File locks, which keep a second process off a socket or a store."""

import errno
import fcntl
import os
from pathlib import Path

from nodevet.errors import BadInput


def lock_file(path: Path, what: str) -> int:
    """A descriptor that holds the lock until it is closed or the process ends, however it ends."""
    try:
        return _lock(path, os.O_RDONLY, what)  # which a read-only disk allows
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
    return _lock(path, os.O_RDWR, what)  # NFS locks only a file that is open for writing


def _lock(path: Path, access: int, what: str) -> int:
    lock = os.open(path, access | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(lock)
        if isinstance(error, BlockingIOError):
            raise BadInput(f"another agent or hub is already using {what}") from None
        raise
    return lock
