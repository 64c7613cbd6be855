"""Reads a job's output as blocks of whole lines, of a bounded size and without colour codes."""

import re
from collections.abc import Iterator
from typing import BinaryIO, Self, cast

from nodevet.checks.kernel.unpack import PIECE, unpack

MAX_LINE = 4096  # bytes of a line that are read on each side of a match
CONTINUED = b"... "  # starts the rest of a line that was cut, so that its text is not taken for a prefix

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_COLOURS = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")


class _Borrowed:
    """A stream that `unpack` may read, but not close."""

    def __init__(self, stream: BinaryIO) -> None:
        self.read = self.read1 = stream.read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def read_blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Each block ends with a line feed, or with a carriage return if its last line goes on in the next block."""
    rest = b""
    for piece in unpack(cast(BinaryIO, _Borrowed(stream))):
        data = rest + (piece.replace(b"\0", b"") if b"\0" in piece else piece)
        end = data.rfind(b"\n") + 1
        if len(data) - end <= PIECE:
            block, rest = data[:end], data[end:]
        else:  # The two parts overlap, as the cut may go through a message.
            block, rest = data + b"\r", CONTINUED + data[-MAX_LINE:]
        if block:
            yield _cleaned(block)
    yield _cleaned(rest + b"\n")


def _cleaned(block: bytes) -> bytes:
    if _NO_BREAK_SPACE[0] in block:  # from a log that was pasted through a browser
        block = block.replace(_NO_BREAK_SPACE, b" ")
    return _COLOURS.sub(b"", block) if b"\x1b" in block else block
