"""Follows the host's paths from inside a container. They run in the probe child.

There the kernel would follow an absolute symbolic link, such as /var/run, to the container's own files.
"""

import errno
import os

MAX_LINKS = 40  # as in the kernel


def resolve(root: str, path: str, avoid: tuple[str, ...] = ()) -> str:
    """The host's name for one of its paths, with symbolic links followed as the host would follow them.

    What can't be read is taken as written. A path that leads into a mount point of `avoid` is not found.
    """
    done, ahead, links = "", path.split("/"), 0
    while ahead:
        name = ahead.pop(0)
        if name in ("", ".", ".."):
            done = done.rpartition("/")[0] if name == ".." else done
            continue
        if f"{done}/{name}" in avoid:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        try:
            target = os.readlink(f"{root.rstrip('/')}{done}/{name}")
        except OSError:
            done = f"{done}/{name}"
            continue
        if (links := links + 1) > MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        done, ahead = "" if target.startswith("/") else done, target.split("/") + ahead
    return done or "/"


def writable_view(root: str, folder: str) -> str | None:
    """The path through which to write to a folder of the host. None if only our own mount of it is read-only.

    A container's copy of a mount keeps the flags that it began with, so the host's own is better where we may use it.
    """
    for top in (f"{root}/proc/1/root", root):
        try:
            # Without the host's /proc, process 1 has a root of its own.
            if os.path.samefile(top, root) and not os.statvfs(top + folder).f_flag & os.ST_RDONLY:
                return top + folder
        except OSError:
            if top == root:
                raise
    return None
