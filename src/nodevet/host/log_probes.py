"""Probes that follow a text log through rotation and truncation. They run in the probe child.

A *place* says how far the log has been read. It is an inode, an offset and a mark:

- Past offset 0, the mark is the bytes just before the offset. They identify the file after it was copied or compressed,
  and show whether it was rewritten.
- At offset 0 there are no such bytes, so the mark is `TIME TAIL`: when the empty file last changed, and the mark of the
  file that was read before it.
"""

import os
import time

CHUNK = 128 * 1024
MARK = 256
DECOMPRESSORS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}
COMPRESSED_CHUNK = 8 << 20  # each read decompresses the file from its start
DECOMPRESS_FOR = 3.0  # seconds, after which the lines in a compressed file count as lost
Place = tuple[int, int, bytes]


class _Chunk:
    """Some whole lines of a log, and the place after them."""

    def __init__(self, lines: bytes, end: Place, *, more: bool, before: bytes = b"") -> None:
        self.lines = lines
        self.end = end
        self.more = more  # another read may give more at once
        self.before = before  # the bytes that come before the lines, to compare with a mark
        self.lost = False  # some earlier lines may never have been read


def read_next(path: str, place: Place | None, backlog: int) -> tuple[bytes, Place, bool, bool]:
    """The next whole lines, the place after them, whether more may follow, and whether lines may have been lost.

    If there is no place yet, it begins at most `backlog` bytes before the end.
    """
    for tries_left in (3, 2, 1, 0):
        try:
            chunk = _read_after(path, place, time.monotonic() + DECOMPRESS_FOR) if place else _read_end(path, backlog)
            break
        except FileNotFoundError:  # a rotation is under way
            if not tries_left:
                raise
            time.sleep(0.01)
    inode, offset, mark = chunk.end
    if place and not offset:
        _, old_offset, old_mark = place
        mark += b" " + (old_mark if old_offset else old_mark.partition(b" ")[2])
    return chunk.lines, (inode, offset, mark), chunk.more, chunk.lost


def _read_end(path: str, backlog: int) -> _Chunk:
    offset = max(0, os.stat(path).st_size - backlog)
    chunk = _read_chunk(path, offset, time.monotonic() + DECOMPRESS_FOR)
    if offset:  # it falls in the middle of a line
        chunk.lines = chunk.lines.partition(b"\n")[2]
    return chunk


def _read_after(path: str, place: Place, deadline: float) -> _Chunk:
    inode, offset, mark = place
    if not offset and (chunk := _read_missed_file(path, mark, deadline)):
        return chunk
    if os.path.exists(path) and (chunk := _resume(path, place, deadline)) and chunk.end[0] == inode:
        return chunk  # the usual case: the same file has grown
    return _resume_rotated(path, place, deadline) or _start_again(path, deadline, lost=bool(offset))


def _read_missed_file(path: str, mark: bytes, deadline: float) -> _Chunk | None:
    """The start of a file that was written to and rotated, all since we saw the log empty."""
    seen_at, _, tail = mark.partition(b" ")
    for file in _list_rotated(path) if seen_at else ():
        info = os.stat(file)
        if not info.st_size or info.st_mtime_ns <= int(seen_at):
            continue
        try:
            chunk = _read_chunk(file, 0, deadline)
        except ValueError:
            return _start_again(path, deadline, lost=True)
        was_read = tail and not chunk.more and chunk.lines.endswith(tail)  # compressing it changed its time
        if chunk.lines and not was_read:
            return _Chunk(chunk.lines, chunk.end, more=True)
    return None


def _resume_rotated(path: str, place: Place, deadline: float) -> _Chunk | None:
    """The rest of the rotated file that holds the place. Once that has been read, the start of the next file."""
    inode, offset, _ = place
    # Asked before the old file is drained: once the writer is at the new file, the old one is complete.
    writer_has_moved = os.path.exists(path) and os.stat(path).st_size
    rotated = _list_rotated(path)
    for file, successor in reversed(list(zip(rotated, [*rotated[1:], path], strict=False))):
        if not (offset or os.stat(file).st_ino == inode) or not (chunk := _resume(file, place, deadline)):
            continue
        still_open = successor == path and not writer_has_moved and chunk.end[0] == inode and not _compression(file)
        if chunk.lines or still_open:
            return _Chunk(chunk.lines, chunk.end, more=bool(chunk.lines))
        return _Chunk(b"", (os.stat(successor).st_ino, 0, b""), more=True)
    return None


def _resume(path: str, place: Place, deadline: float) -> _Chunk | None:
    """The lines after the place, if this file holds what came before it."""
    _, offset, mark = place
    try:
        chunk = _read_chunk(path, offset, deadline)
    except ValueError:
        return None
    return chunk if not offset or chunk.before == mark else None


def _start_again(path: str, deadline: float, *, lost: bool) -> _Chunk:
    chunk = _read_chunk(path, 0, deadline)
    chunk.lost = lost
    return chunk


def _read_chunk(path: str, offset: int, deadline: float) -> _Chunk:
    # One read gives the lines and the bytes before them, as the file may be cut or renamed at any moment.
    start, size = max(0, offset - MARK), COMPRESSED_CHUNK if _compression(path) else CHUNK
    with open(path, "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        if _compression(path):
            block = _read_compressed(path, start, offset - start + size, deadline)
        else:
            block = os.pread(file.fileno(), offset - start + size, start)
    before, data = block[: offset - start], block[offset - start :]
    more = len(data) == size
    lines = data[: data.rfind(b"\n") + 1] or (data if more else b"")  # a line longer than a chunk comes in parts
    mark = (before + lines)[-MARK:] or b"%d" % info.st_mtime_ns
    return _Chunk(lines, (info.st_ino, offset + len(lines), mark), more=more, before=before)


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


def _compression(path: str) -> str:
    """The ending of a compressed file's name, such as `.gz`. It is empty for a plain file."""
    end = os.path.splitext(path)[1]
    return end if end in (*DECOMPRESSORS, ".zst", ".lz4", ".Z") else ""


def _read_compressed(path: str, start: int, size: int, deadline: float) -> bytes:
    """Reads a part of a compressed file. Raises `ValueError` if it is damaged, too long, or in an unknown format."""
    try:
        with __import__(DECOMPRESSORS[_compression(path)]).open(path) as file:
            for step in range(0, start, COMPRESSED_CHUNK):
                if time.monotonic() > deadline or file.seek(step) < step:
                    raise EOFError
            file.seek(start)
            return bytes(file.read(size))
    except FileNotFoundError:
        raise
    except Exception as error:  # each module has errors of its own
        raise ValueError(error) from None


def _list_rotated(path: str) -> list[str]:
    """The earlier generations, oldest first: `kern.log.2.gz`, `kern.log.1`, `messages-20260302`."""
    folder, name = os.path.split(path)
    endings = {other.removeprefix(name) for other in os.listdir(folder) if other.startswith(name) and other != name}
    numbers = {}  # by file
    for ending in endings:
        stem = ending.removesuffix(_compression(name + ending))
        number = stem.replace(".", "").replace("-", "").replace("_", "")
        is_being_compressed = stem != ending and stem in endings  # both files are there meanwhile
        if (number.isdigit() or stem == ".old") and not is_being_compressed:
            numbers[path + ending] = number
    # Numbers such as 1 and 2 are a better guide than the time, which compressing may have changed.
    if all(number.isdigit() and len(number) < 4 for number in numbers.values()):
        return sorted(numbers, key=lambda file: -int(numbers[file]))
    return sorted(sorted(numbers, reverse=True), key=lambda file: os.stat(file).st_mtime_ns)
