"""Turns the bytes of a file that a person saved into text: UTF-8, or UTF-16 with a byte order mark."""

from collections.abc import Iterable, Iterator

import webencodings


def decode_text(data: bytes, errors: str = "strict") -> str:
    """The text, without its byte order mark. `errors` is as for `bytes.decode`."""
    text: str = webencodings.decode(data, webencodings.UTF8, errors)[0]
    return text


def decode_stream(pieces: Iterable[bytes], errors: str = "replace") -> Iterator[str]:
    """Like `decode_text`, for a file that is read in pieces."""
    texts: Iterator[str] = webencodings.iter_decode(pieces, webencodings.UTF8, errors)[0]
    return texts
