"""Reads on in a text log, through rotation and truncation. It runs in a probe child, so it imports nothing of ours.

A place is an inode, an offset, and the bytes before that offset, by which a rewritten or copied file is told. At
offset 0 there are none, and the time of its last change stands in.
"""

import os
import time

CHUNK = 128 * 1024
MARK = 256
Place = tuple[int, int, bytes]


def read_on(path: str, place: Place | None, backlog: int) -> tuple[bytes, Place, bool, bool]:
    """Whole lines, the place after them, whether more may follow, and whether the old place was lost.

    With no place, it begins at most `backlog` bytes before the end.
    """
    for _ in range(3):
        try:
            return _read_on(path, place, backlog)
        except FileNotFoundError:  # a rotation is under way
            time.sleep(0.01)
    return _read_on(path, place, backlog)


def _read_on(path: str, place: Place | None, backlog: int) -> tuple[bytes, Place, bool, bool]:
    if place is None:
        return *_lines(path, max(0, os.stat(path).st_size - backlog), skip_first=True)[:3], False
    inode, offset, mark = place
    current = os.stat(path) if os.path.exists(path) else None
    if current and not offset and current.st_ino == inode:
        for copy in (file for file in _rotated(path) if os.stat(file).st_mtime_ns > int(mark or 2**63)):
            return *_lines(copy, 0)[:2], True, False  # it was written to, copied and cut, all since we looked
    if current and (found := _from(path, place)) and found[1][0] == inode:
        return *found, False
    # Sized before the old file is drained: once the writer is at the new one, the old one is complete.
    begun, rotated = os.path.exists(path) and os.stat(path).st_size, _rotated(path)
    for file, successor in reversed(list(zip(rotated, [*rotated[1:], path], strict=False))):
        if not (found := _from(file, place)) or not (offset or found[1][0] == inode):
            continue
        data, after, _ = found
        if data or (successor == path and not begun and after[0] == inode):  # its writer may still have it open
            return data, after, bool(data), False
        return b"", (os.stat(successor).st_ino, 0, b""), True, False
    return *_lines(path, 0)[:3], True


def _from(path: str, place: Place) -> tuple[bytes, Place, bool] | None:
    """The lines after the place, if this file holds what came before it."""
    data, after, more, before = _lines(path, place[1])
    return (data, after, more) if not place[1] or before == place[2] else None


def last_lines(path: str, size: int = 2 << 20) -> bytes:
    """The end of a text log, or of what /dev/kmsg holds."""
    file, data = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), bytearray()
    try:
        if (length := os.fstat(file).st_size) > size:
            os.lseek(file, length - size, os.SEEK_SET)
        while chunk := os.read(file, CHUNK):
            data += chunk
            del data[:-size]
    except (BlockingIOError, BrokenPipeError):
        pass
    finally:
        os.close(file)
    return bytes(data)


def _lines(path: str, offset: int, skip_first: bool = False) -> tuple[bytes, Place, bool, bytes]:
    """Also the bytes before `offset`. One read gives both, as the file may be cut or renamed at any moment."""
    with open(path, "rb", buffering=0) as file:
        info, start = os.fstat(file.fileno()), max(0, offset - MARK)
        block = os.pread(file.fileno(), offset - start + CHUNK, start)
    before, data = block[: offset - start], block[offset - start :]
    more = len(data) == CHUNK
    data = data[: data.rfind(b"\n") + 1] or (data if more else b"")
    after = info.st_ino, offset + len(data), (before + data)[-MARK:] or b"%d" % info.st_mtime_ns
    return data.partition(b"\n")[2] if skip_first and offset else data, after, more, before


def _rotated(path: str) -> list[str]:
    """The earlier generations that are not compressed, oldest first: `kern.log.1`, `messages-20260302`."""
    folder, name = os.path.split(path)
    ends = [other[len(name) :] for other in os.listdir(folder) if other.startswith(name) and other != name]
    ours = [end for end in ends if end == ".old" or end.replace(".", "").replace("-", "").replace("_", "").isdigit()]
    return sorted((path + end for end in sorted(ours, reverse=True)), key=lambda file: os.stat(file).st_mtime_ns)
