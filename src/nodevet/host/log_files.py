"""Reads on in a text log, through rotation and truncation. It runs in a probe child, so it imports nothing of ours.

A place is an inode, an offset, and the bytes before that offset, by which a rewritten or copied file is told. At
offset 0 there are none. The time of the file's last change stands in, with the last bytes of the file before it.
"""

import os
import time

CHUNK = 128 * 1024
MARK = 256
PACKERS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}
PACKED_CHUNK = 8 << 20  # each read unpacks the file from its start
UNPACK_FOR = 3.0  # seconds, after which the lines in a compressed file count as lost
Place = tuple[int, int, bytes]


def read_on(path: str, place: Place | None, backlog: int) -> tuple[bytes, Place, bool, bool]:
    """Whole lines, the place after them, whether more may follow, and whether lines may have been lost.

    With no place, it begins at most `backlog` bytes before the end.
    """
    for tries_left in (3, 2, 1, 0):
        try:
            data, (inode, offset, mark), more, lost = _read_on(path, place, backlog, time.monotonic() + UNPACK_FOR)
            break
        except FileNotFoundError:  # a rotation is under way
            if not tries_left:
                raise
            time.sleep(0.01)
    if place and not offset:
        mark += b" " + (place[2] if place[1] else place[2].partition(b" ")[2])
    return data, (inode, offset, mark), more, lost


def _read_on(path: str, place: Place | None, backlog: int, deadline: float) -> tuple[bytes, Place, bool, bool]:
    if place is None:
        return *_lines(path, max(0, os.stat(path).st_size - backlog), deadline, skip_first=True)[:3], False
    inode, offset, mark = place
    changed, _, tail = mark.partition(b" ")
    if not offset and changed:  # it may have been written to and rotated, all since we looked
        for file in _rotated(path):
            info = os.stat(file)
            if info.st_size and info.st_mtime_ns > int(changed):
                if not (unseen := _start_of(file, tail, deadline)):
                    return *_lines(path, 0, deadline)[:3], True
                if unseen[0]:
                    return *unseen, True, False
    if os.path.exists(path) and (found := _from(path, place, deadline)) and found[1][0] == inode:
        return *found, False
    # Sized before the old file is drained: once the writer is at the new one, the old one is complete.
    begun, rotated = os.path.exists(path) and os.stat(path).st_size, _rotated(path)
    for file, successor in reversed(list(zip(rotated, [*rotated[1:], path], strict=False))):
        if not (offset or os.stat(file).st_ino == inode) or not (found := _from(file, place, deadline)):
            continue
        data, after, _ = found
        still_open = successor == path and not begun and after[0] == inode and not _packer(file)  # by its writer
        if data or still_open:
            return data, after, bool(data), False
        return b"", (os.stat(successor).st_ino, 0, b""), True, False
    return *_lines(path, 0, deadline)[:3], bool(offset)


def _from(path: str, place: Place, deadline: float) -> tuple[bytes, Place, bool] | None:
    """The lines after the place, if this file holds what came before it."""
    try:
        data, after, more, before = _lines(path, place[1], deadline)
    except ValueError:
        return None
    return (data, after, more) if not place[1] or before == place[2] else None


def _start_of(path: str, tail: bytes, deadline: float) -> tuple[bytes, Place] | None:
    """The first lines of a rotated file; none if it is the one that was read last. None if it can't be read."""
    try:
        data, after, more, _ = _lines(path, 0, deadline)
    except ValueError:
        return None
    return (b"" if tail and not more and data.endswith(tail) else data), after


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


def _lines(path: str, offset: int, deadline: float, skip_first: bool = False) -> tuple[bytes, Place, bool, bytes]:
    """Also the bytes before `offset`. One read gives both, as the file may be cut or renamed at any moment."""
    start, chunk = max(0, offset - MARK), PACKED_CHUNK if _packer(path) else CHUNK
    with open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        if _packer(path):
            block = _unpacked(path, start, offset - start + chunk, deadline)
        else:
            block = os.pread(file.fileno(), offset - start + chunk, start)
    before, data = block[: offset - start], block[offset - start :]
    more = len(data) == chunk
    data = data[: data.rfind(b"\n") + 1] or (data if more else b"")
    after = info.st_ino, offset + len(data), (before + data)[-MARK:] or b"%d" % info.st_mtime_ns
    return data.partition(b"\n")[2] if skip_first and offset else data, after, more, before


def _packer(path: str) -> str:
    """The end of the name of a compressed file, or ""."""
    end = os.path.splitext(path)[1]
    return end if end in (*PACKERS, ".zst", ".lz4", ".Z") else ""


def _unpacked(path: str, start: int, size: int, deadline: float) -> bytes:
    """Raises `ValueError` if the file is damaged, packed in another way, or too long."""
    try:
        with __import__(PACKERS[_packer(path)]).open(path) as file:
            for step in range(0, start, PACKED_CHUNK):
                if time.monotonic() > deadline or file.seek(step) < step:
                    raise EOFError
            file.seek(start)
            return bytes(file.read(size))
    except FileNotFoundError:
        raise
    except Exception as error:  # each module has errors of its own
        raise ValueError(error) from None


def _rotated(path: str) -> list[str]:
    """The earlier generations, oldest first: `kern.log.2.gz`, `kern.log.1`, `messages-20260302`."""
    folder, name = os.path.split(path)
    ends = {other[len(name) :] for other in os.listdir(folder) if other.startswith(name) and other != name}
    stems = {end: end.removesuffix(_packer(name + end)) for end in ends}
    numbers = {end: stem.replace(".", "").replace("-", "").replace("_", "") for end, stem in stems.items()}
    # While a file is being compressed, both are there.
    ours = [e for e in ends if (numbers[e].isdigit() or stems[e] == ".old") and (stems[e] == e or stems[e] not in ends)]
    if all(numbers[end].isdigit() and len(numbers[end]) < 4 for end in ours):  # compressing may have changed the time
        return [path + end for end in sorted(ours, key=lambda end: -int(numbers[end]))]
    return sorted((path + end for end in sorted(ours, reverse=True)), key=lambda file: os.stat(file).st_mtime_ns)
