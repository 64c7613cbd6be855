"""Keeps a second agent off a socket or a store."""

import contextlib
import errno
import fcntl
import os
from pathlib import Path

from nodevet.api import gate
from nodevet.errors import BadInput


def make_folder(folder: Path, mode: int) -> None:
    private = str(folder) == gate.user_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o700 if private else mode)  # whatever the umask
    if private and not gate.is_private(str(folder)):
        raise BadInput(f"{folder} is not this user's alone; remove it, or set agent.endpoint and agent.state_dir")


def hold(path: Path, what: str) -> int:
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
