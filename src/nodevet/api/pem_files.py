"""Loads certificates and keys, also from files that an editor or a paste has changed."""

import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path

from nodevet.runtime.text import decode_text

MAX_PEM = 16 << 20  # bytes


def load_authority(context: ssl.SSLContext, file: Path) -> None:
    with tidy_copy(file) as copy:
        context.load_verify_locations(copy)


def load_certificate(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    with tidy_copy(cert) as cert_copy, tidy_copy(key) as key_copy:
        context.load_cert_chain(cert_copy, key_copy, password=b"")  # never prompt


@contextlib.contextmanager
def tidy_copy(file: Path) -> Iterator[str]:
    """The path of the file as OpenSSL takes it. `ssl` loads keys only from paths, so any copy is a file in memory."""
    with file.open("rb") as original:
        data = original.read(MAX_PEM)
    if (tidy := tidy_pem(data)) == data and file.is_file():  # a pipe can be read only once
        yield str(file)
        return
    import tempfile  # few commands need it

    # Not `memfd_create`, which conda's Python lacks. This file has no name either, and only we can read it.
    with tempfile.TemporaryFile(dir="/dev/shm") as copy:
        copy.write(tidy)
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"


def why_unloadable(error: OSError) -> str:
    """Says why a certificate or a key can't be loaded. OpenSSL's own words would help nobody."""
    return "not in PEM, encrypted, or not a pair" if isinstance(error, ssl.SSLError) else str(error.strerror)


def tidy_pem(data: bytes) -> bytes:
    """Certificates and keys as OpenSSL takes them: with no indent, and no byte order mark from a joined file."""
    return "".join(line.strip("\ufeff\xa0 \t") + "\n" for line in decode_text(data, "replace").splitlines()).encode()
