"""Reads the files of a configuration: from the disk, or from a copy of what an earlier load read."""

import contextlib
import errno
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from nodevet.config.trust import COPY
from nodevet.errors import BadInput
from nodevet.runtime.text import decode_text

MAX_BYTES = 1 << 20
Contents = dict[str, bytes]  # by absolute path
_RECORD = ContextVar[Contents | None]("record", default=None)


@contextlib.contextmanager
def recording(copy: Contents | None = None) -> Iterator[Contents]:
    """Collects every file that is read meanwhile. With a `copy`, its files are read in place of the disk's."""
    contents: Contents = {}
    tokens = COPY.set(copy), _RECORD.set(contents)
    try:
        yield contents
    finally:
        COPY.reset(tokens[0])
        _RECORD.reset(tokens[1])


def from_copy() -> bool:
    return COPY.get() is not None


def read(path: Path) -> bytes:
    """A file's content. Raises `OSError`, or `BadInput` for a file that is too large."""
    name, copy = os.path.abspath(path), COPY.get()
    if copy is None:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    elif name in copy:
        data = copy[name]
    else:
        raise FileNotFoundError(errno.ENOENT, "it is not in the saved copy", name)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: larger than the limit of 1 MiB")
    if (record := _RECORD.get()) is not None:
        record[name] = data
    return data


def read_text(path: Path, errors: str = "strict") -> str:
    """A file's text, with any system's line ends as newlines. It also raises `UnicodeDecodeError`."""
    return decode_text(read(path), errors).replace("\r\n", "\n").replace("\r", "\n")


def exists(path: Path) -> bool:
    """Whether the name exists, even as a link that leads nowhere."""
    return os.path.lexists(path) if (copy := COPY.get()) is None else os.path.abspath(path) in copy


def is_file(path: Path) -> bool:
    return exists(path) if from_copy() else path.is_file()


def names_in(folder: Path) -> list[str]:
    """The folder's names in order, or none if there is no such folder."""
    if (copy := COPY.get()) is None:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return sorted(os.path.basename(name) for name in copy if os.path.dirname(name) == os.path.abspath(folder))
