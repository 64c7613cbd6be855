"""Reads on in a text log, through rotation and truncation. It runs in a probe child, so it imports nothing of ours.

A place is an inode, an offset, and the bytes before that offset, by which a rewritten or copied file is told. At
offset 0 there are none, and the time of its last change stands in.
"""

import os

CHUNK = 128 * 1024
MARK = 256
Place = tuple[int, int, bytes]


def read_on(path: str, place: Place | None, backlog: int) -> tuple[bytes, Place, bool, bool]:
    """Whole lines, the place after them, whether more may follow, and whether the old place was lost.

    With no place, it begins at most `backlog` bytes before the end.
    """
    if place is None:
        return *_lines(path, max(0, os.stat(path).st_size - backlog), skip_first=True), False
    if not place[1] and os.path.exists(path) and os.stat(path).st_ino == place[0]:
        for copy in (file for file in _rotated(path) if os.stat(file).st_mtime_ns > int(place[2] or 2**63)):
            return *_lines(copy, 0)[:2], True, False  # it was written to, copied and cut, all since we looked
    if _holds(path, place) and os.stat(path).st_ino == place[0]:
        return *_lines(path, place[1]), False
    rotated = _rotated(path)
    same = [file for file in rotated if _holds(file, place) and (place[1] or os.stat(file).st_ino == place[0])]
    if not same:
        return *_lines(path, 0), True
    data, after, more = _lines(same[-1], place[1])
    if data:
        return data, after, True, False
    successor = [*rotated, path][rotated.index(same[-1]) + 1]
    if successor == path and after[0] == place[0] and not (os.path.exists(path) and os.stat(path).st_size):
        return b"", after, more, False  # its writer may still have the old file open
    return b"", (os.stat(successor).st_ino, 0, b""), True, False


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


def _lines(path: str, offset: int, skip_first: bool = False) -> tuple[bytes, Place, bool]:
    with open(path, "rb") as file:
        file.seek(offset)
        if skip_first and offset:
            offset += len(file.readline(CHUNK))
        data = file.read(CHUNK)
        more = len(data) == CHUNK
        data = data[: data.rfind(b"\n") + 1] or (data if more else b"")
        end = offset + len(data)
        info = os.fstat(file.fileno())
        return data, (info.st_ino, end, _before(file.fileno(), end) or b"%d" % info.st_mtime_ns), more


def _before(file: int, offset: int) -> bytes:
    return os.pread(file, min(offset, MARK), max(0, offset - MARK))


def _holds(path: str, place: Place) -> bool:
    try:
        with open(path, "rb") as file:
            return not place[1] or _before(file.fileno(), place[1]) == place[2]
    except FileNotFoundError:
        return False


def _rotated(path: str) -> list[str]:
    """The earlier generations that are not compressed, oldest first: `kern.log.1`, `messages-20260302`."""
    folder, name = os.path.split(path)
    ends = [other[len(name) :] for other in os.listdir(folder) if other.startswith(name) and other != name]
    ours = [end for end in ends if end == ".old" or end.replace(".", "").replace("-", "").replace("_", "").isdigit()]
    return sorted((path + end for end in sorted(ours, reverse=True)), key=lambda file: os.stat(file).st_mtime_ns)
