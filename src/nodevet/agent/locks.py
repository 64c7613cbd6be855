"""Keeps a second agent off a socket or a store."""

import contextlib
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
    lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise BadInput(f"another agent or hub is already using {what}") from None
    return lock
