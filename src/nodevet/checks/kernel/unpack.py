"""A log as it was saved or sent, turned into pieces of UTF-8 text of a bounded size."""

import codecs
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from nodevet.checks.kernel.formats import parse_line
from nodevet.errors import BadInput

PIECE = 1 << 16  # larger pieces cost more in page faults than they save
_GZIP = b"\x1f\x8b"
_OTHERS = {
    b"\xfd7zXZ\0": "it is compressed with xz; try: xzcat FILE | nodevet scan -",
    b"BZh": "it is compressed with bzip2; try: bzcat FILE | nodevet scan -",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; try: zstdcat FILE | nodevet scan -",
    b"\x04\x22\x4d\x18": "it is compressed with lz4; try: lz4cat FILE | nodevet scan -",
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"LPKSHHRH": "it is a binary journal; try: journalctl --file FILE | nodevet scan -",
    _GZIP: "it is compressed twice; try: zcat FILE | nodevet scan -",
}
_WIDE = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_CONTROLS = bytes([*range(1, 8), *range(14, 27), *range(28, 32)])


class Damaged(BadInput):
    """The rest can't be read, but what came before it is good."""


def unpack(file: BinaryIO) -> Iterator[bytes]:
    first, pieces = _peek(iter(lambda: file.read(PIECE), b""))
    if first.startswith(_GZIP):
        first, pieces = _peek(_inflated(pieces))
    if encoding := next((name for mark, name in _WIDE.items() if first.startswith(mark)), None):
        first, pieces = _peek(text.encode() for text in codecs.iterdecode(pieces, encoding, "replace"))
    if why := _not_text(first):
        raise BadInput(why)
    if b"\r" in first and b"\n" not in first.rstrip():
        return (piece.replace(b"\r", b"\n") for piece in pieces)
    return pieces


def _peek(pieces: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    first = next(filter(None, pieces), b"")
    return first, chain([first], pieces)


def _inflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    member = zlib.decompressobj(wbits=31)
    try:
        for data in pieces:
            while data := data.lstrip(b"\0") if member.eof else data:
                if member.eof:
                    member = zlib.decompressobj(wbits=31)
                yield member.decompress(data, PIECE)
                data = member.unused_data if member.eof else member.unconsumed_tail
        yield member.flush()
    except zlib.error:
        raise Damaged("the gzip data is damaged") from None
    if not member.eof:
        raise Damaged("the gzip data is cut short")


def _not_text(start: bytes) -> str:
    if why := next((why for magic, why in _OTHERS.items() if start.startswith(magic)), ""):
        return why
    if start[257:262] == b"ustar":
        return "it is a tar archive; unpack it first"
    sample = start.replace(b"\0", b"")[:16384]  # a crash leaves runs of NULs in a good log
    noisy = len(sample.translate(None, _CONTROLS)) < 0.97 * len(sample)
    if noisy and not any(parse_line(line).stamped for line in sample.decode(errors="replace").split("\n")):
        return "it is binary data, not a log"
    return ""
