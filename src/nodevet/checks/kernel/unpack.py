"""Turns a saved log, which may be gzipped or in UTF-16, into pieces of UTF-8 text of a bounded size."""

import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

from nodevet.checks.kernel.formats import parse_line
from nodevet.errors import BadInput
from nodevet.runtime.text import decode_stream

PIECE = 1 << 16  # larger pieces cost more in page faults than they save
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"\xfd7zXZ\0": "it is compressed with xz; try: xzcat FILE | nodevet scan -",
    b"BZh": "it is compressed with bzip2; try: bzcat FILE | nodevet scan -",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd; try: zstdcat FILE | nodevet scan -",
    b"\x04\x22\x4d\x18": "it is compressed with lz4; try: lz4cat FILE | nodevet scan -",
    b"PK\x03\x04": "it is a zip archive; unpack it first",
    b"LPKSHHRH": "it is a binary journal; try: journalctl --file FILE | nodevet scan -",
    _GZIP: "it is compressed twice; try: zcat FILE | nodevet scan -",
}
_CONTROLS = dict.fromkeys([*range(1, 8), *range(14, 27), *range(28, 32)])


class DamagedLog(BadInput):
    """The rest of the log can't be read, but what came before it is good."""


def unpack(file: BinaryIO) -> Iterator[bytes]:
    """Reads the file, and closes it. Raises `BadInput` if it holds no text."""
    with io.BufferedReader(file, PIECE) as buffered:  # type: ignore[type-var]
        pieces = _read_pieces(gzip.GzipFile(fileobj=buffered) if buffered.peek().startswith(_GZIP) else buffered)
        _refuse_other_formats(start := next(pieces, b""))
        texts = decode_stream(chain([start], pieces))
        _refuse_binary(first := next(texts, ""))
        ends_lines_with_cr = "\r" in first and "\n" not in first.rstrip()
        for text in chain([first], texts):
            yield (text.replace("\r", "\n") if ends_lines_with_cr else text).encode()


def _read_pieces(file: io.BufferedIOBase) -> Iterator[bytes]:
    try:
        while piece := file.read1(PIECE):  # `read` would drop the good part of a piece that is cut short
            yield piece
    except EOFError:
        raise DamagedLog("the gzip data is cut short") from None
    except (gzip.BadGzipFile, zlib.error):
        raise DamagedLog("the gzip data is damaged") from None


def _refuse_other_formats(start: bytes) -> None:
    for magic, advice in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise BadInput(advice)
    if start[257:262] == b"ustar":
        raise BadInput("it is a tar archive; unpack it first")


def _refuse_binary(start: str) -> None:
    sample = start.replace("\0", "")[:16384]  # a crash leaves runs of NULs in a good log
    noisy = len(sample.translate(_CONTROLS)) < 0.97 * len(sample)
    if noisy and not any(parse_line(line).stamped for line in sample.split("\n")):
        raise BadInput("it is binary data, not a log")
