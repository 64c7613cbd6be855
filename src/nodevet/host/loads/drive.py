"""Reads a drive past the page cache, or else writes an unnamed file on it and reads that back.

It never opens a device for writing, and the file has no name, so nothing is left even after SIGKILL.
"""

import errno
import itertools
import json
import mmap
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from nodevet.host.loads.workers import report

BLOCK = 1 << 20
FILE_BYTES = 256 << 20  # at most
LEFT_FREE = 1 << 30  # bytes that must be free besides
_READERS = 8
_SECTOR = 4096
_PROBES = 2048
_ENOUGH_WRITTEN = 32  # blocks
_OTHERS_SHARE = 0.05  # of our own bytes, that others may move before the speed says little
# What the block layer makes of a drive's errors.
_IO_ERRORS = {errno.EIO, errno.ENODATA, errno.EILSEQ, errno.EREMOTEIO, errno.ETIMEDOUT, errno.ENOLINK}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

Result = Mapping[str, object]


def _count_bytes(statistics: str) -> int:
    """What the device has read and written for everyone."""
    try:
        with open(statistics) as file:
            fields = file.read().split()
        return (int(fields[2]) + int(fields[6])) * 512
    except (OSError, IndexError, ValueError):
        return 0


def _find_written(device: int, blocks: int, until: float) -> list[int]:
    """Some blocks that hold data. An SSD answers for the others without touching its flash, and so faster."""
    sector, written = mmap.mmap(-1, _SECTOR), []
    for block in random.sample(range(blocks), min(blocks, _PROBES)):
        os.preadv(device, [sector], block * BLOCK)
        if sector[:].strip(sector[:1]):
            written.append(block)
        if time.monotonic() > until:
            break
    return written


def _read_blocks(device: int, blocks: Iterator[int], until: float) -> int:
    buffer, total = mmap.mmap(-1, BLOCK), 0
    while not total or time.monotonic() < until:
        if not (count := os.preadv(device, [buffer], next(blocks) * BLOCK)):
            raise OSError(errno.EIO, "the device ended before its last block")
        total += count
    return total


def _read_device(device: int, rotational: bool, statistics: str, seconds: float) -> Result:
    if not (blocks := os.lseek(device, 0, os.SEEK_END) // BLOCK):
        return {"skip": "it is empty"}
    order: Sequence[int]
    if rotational:  # near the rim, where the speed is even, and each time elsewhere, so that no cache helps
        order, readers, method = range(random.randint(0, blocks // 20), blocks), 1, "in sequence"
    elif len(written := _find_written(device, blocks, time.monotonic() + seconds / 3)) >= _ENOUGH_WRITTEN:
        order, readers, method = written, _READERS, "written blocks"
    else:
        order, readers, method = random.sample(range(blocks), min(blocks, _PROBES)), _READERS, "blank blocks"
    queue = itertools.cycle(order)
    _read_blocks(device, queue, 0)  # which wakes it
    before, began = _count_bytes(statistics), time.monotonic()
    with ThreadPoolExecutor(readers) as pool:
        total = sum(pool.map(lambda _: _read_blocks(device, queue, began + seconds * 2 / 3), range(readers)))
    speeds = {"drive_read": total / (time.monotonic() - began) / 1e6}
    return {"speeds": speeds, "method": f"device, {method}", **_remark_on_others(statistics, before, total)}


def _remark_on_others(statistics: str, before: int, own: int) -> Result:
    return (
        {"remark": "it was busy with other work"}
        if _count_bytes(statistics) - before > own * (1 + _OTHERS_SHARE)
        else {}
    )


def _make_block(noise: bytes, number: int) -> bytes:
    """Data that differs for each block, and that a drive can neither compress nor deduplicate."""
    return noise[number * 13 : number * 13 + BLOCK]


def _write_and_read(file: int, statistics: str, seconds: float) -> Result:
    noise, buffer = os.urandom(2 * BLOCK), mmap.mmap(-1, BLOCK)
    before, began, count = _count_bytes(statistics), time.monotonic(), 0
    while not count or (count < FILE_BYTES // BLOCK and time.monotonic() < began + seconds / 2):
        buffer[:] = _make_block(noise, count)
        if os.pwrite(file, buffer, count * BLOCK) < BLOCK:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        count += 1
    os.fdatasync(file)
    writing, reading = time.monotonic() - began, 0.0
    for number in range(count):
        began = time.monotonic()
        size = os.preadv(file, [buffer], number * BLOCK)
        reading += time.monotonic() - began
        if buffer[:size] != _make_block(noise, number):
            return {"wrong": f"MiB {number} of a file is not what was written"}
    speeds = {"drive_read": count * BLOCK / reading / 1e6, "drive_write": count * BLOCK / writing / 1e6}
    return {"speeds": speeds, "method": "file", **_remark_on_others(statistics, before, 2 * count * BLOCK)}


def _open_unnamed(mount: str, folder: str) -> int:
    """Makes the file in a folder below a mount point. It follows no link, which could lead to another file system."""
    current = os.open(mount, os.O_PATH | os.O_DIRECTORY)
    try:
        for name in filter(None, folder.split("/")):
            inner = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=current)
            os.close(current)
            current = inner
        space = os.statvfs(current)
        if space.f_bavail * space.f_frsize < FILE_BYTES + LEFT_FREE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return os.open(".", os.O_TMPFILE | os.O_EXCL | os.O_RDWR | os.O_DIRECT, 0o600, dir_fd=current)
    finally:
        os.close(current)


def _test(path: str, rotational: bool, statistics: str, folders: list[list[str]], seconds: float) -> Result:
    why = "its device is not ours to read, and we may write to no file system on it"
    if path:
        try:
            device = os.open(path, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno in _IO_ERRORS:
                raise
        else:
            return _read_device(device, rotational, statistics, seconds)
    for mount, folder in folders:
        try:
            return _write_and_read(_open_unnamed(mount, folder), statistics, seconds)
        except OSError as error:
            if error.errno in _IO_ERRORS:
                raise
            if error.errno in _FULL:
                why = "its file system has too little room for a test file"
    return {"skip": why}


def main(plan: str, seconds: str) -> None:
    """`plan` has the device's path, whether it rotates, its file `stat`, and the mounts and folders to try."""
    path, rotational, statistics, folders = json.loads(plan)
    report(0, started=True)
    try:
        report(0, done=True, **_test(path, rotational, statistics, folders, float(seconds)))
    except OSError as error:
        if error.errno in _IO_ERRORS:
            report(0, done=True, io_error=error.strerror)
        else:
            report(0, error=error.strerror)
