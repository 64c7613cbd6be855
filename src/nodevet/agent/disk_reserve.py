"""Takes disk blocks for the store in advance, so that it can still be written when the disk is full."""

import ctypes
import errno
import os
from pathlib import Path

RESERVE = 2 * 1024 * 1024  # bytes, for the database and again for its journal
MIN_RESERVE = 16 * 1024
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE: the blocks lie past the file's end, where SQLite doesn't see them
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def reserve(sizes: dict[Path, int]) -> bool:
    """Makes room for each file to grow past its given size. Returns False if the disk had less than was wanted.

    Unlike a file that is deleted to make room, these blocks can't be taken by whoever is filling the disk.
    """
    disk = os.statvfs(next(iter(sizes)).parent)
    room = wanted = min(RESERVE, disk.f_blocks * disk.f_frsize // 4 or RESERVE)
    while not all(_allocate(path, size + room) for path, size in sizes.items()):
        if (room := room // 2) < MIN_RESERVE:
            break
    return room == wanted


def release(path: Path) -> None:
    """Gives back the blocks past the file's end."""
    os.truncate(path, path.stat().st_size)


def _allocate(path: Path, size: int) -> bool:
    """Allocates blocks up to `size`. Returns False only for lack of room, as some file systems can't do it at all."""
    file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    try:
        return not _fallocate(file, _KEEP_SIZE, 0, size) or ctypes.get_errno() not in (errno.ENOSPC, errno.EDQUOT)
    finally:
        os.close(file)
