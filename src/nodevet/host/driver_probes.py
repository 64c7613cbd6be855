"""The search for the NVIDIA driver's library and programs. It runs in the probe child."""

import os

from nodevet.host.file_probes import read_bytes
from nodevet.host.path_probes import resolve

LIBRARY = "libnvidia-ml.so.1"
_FOLDERS = ("usr/lib64", "usr/lib/{}-linux-gnu", "usr/lib", "lib64", "lib/{}-linux-gnu", "lib", "")
_PROGRAM_FOLDERS = ("usr/bin", "bin", "usr/local/bin", "usr/sbin", "opt/bin")
_MAX_CACHE = 8 << 20


def libraries(root: str) -> list[str]:
    """The real paths of the library under one root: in the usual folders, and wherever that root's loader looks."""
    usual = [f"/{folder.format(os.uname().machine)}/{LIBRARY}" for folder in _FOLDERS]
    found = []
    for path in [*usual, *_cached(root)] if os.path.isdir(root) else ():
        try:
            if os.path.isfile(real := root.rstrip("/") + resolve(root, path)):
                found.append(real)
        except OSError:
            continue
    return list(dict.fromkeys(found))


def find_program(root: str, name: str) -> str | None:
    """The real path of one of the driver's programs, as it is seen from inside that root."""
    paths = (resolve(root, f"/{folder}/{name}") for folder in _PROGRAM_FOLDERS)
    return next((path for path in paths if os.access(root.rstrip("/") + path, os.X_OK)), None)


def installations(root: str, places: list[str], avoid: tuple[str, ...]) -> list[tuple[str, str]]:
    """The root and the library of each driver that is in one of the host's `places`, or else installed on the host."""
    tops = []
    for place in places:
        try:
            tops.append(root.rstrip("/") + resolve(root, place, avoid))
        except OSError:
            continue
    return [(top, library) for top in (*tops, root) for library in libraries(top)]


def _cached(root: str) -> list[str]:
    """The paths in `ld.so.cache`, which both of its formats keep as plain strings."""
    if root == "/":  # our own loader reads it
        return []
    try:
        cache = read_bytes(root + resolve(root, "/etc/ld.so.cache"), _MAX_CACHE)
    except OSError:
        return []
    names = cache.split(b"\0") if (ending := f"/{LIBRARY}".encode()) in cache else []
    return [os.fsdecode(name[name.index(b"/") :]) for name in names if name.endswith(ending)]
