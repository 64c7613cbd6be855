"""Writes a small file so that a reader, or a crash, never leaves half of it."""

import contextlib
import os
from pathlib import Path


def write_atomically(
    path: Path, data: bytes, mode: int = 0o600, *, concurrent: bool = False, sync: bool = True
) -> None:
    """Replaces the file, and syncs it to the disk. It blocks, and raises `OSError`.

    The temporary file has a fixed name, so that kills can't pile them up. With `concurrent` writers, each has its own.
    Without `sync` it doesn't wait for the disk, so a power cut may leave the old file or an empty one.
    """
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex() if concurrent else 'new'}")
    try:
        temporary.unlink(missing_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            with contextlib.suppress(OSError):  # against the umask; some file systems have no modes
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    if sync:
        _sync_folder(path.parent)


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # not every file system can
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
