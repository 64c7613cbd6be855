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


def call_resolved(root: str, follow: bool, module: str, name: str, path: str, more: tuple[object, ...]) -> object:
    """Calls another probe with our way to a path of the host. Without `follow`, a link at its end stays one."""
    folder, last = (path, "") if follow else os.path.split(path)
    real = os.path.normpath(os.path.join(resolve(root, folder), last))
    return getattr(__import__(module, fromlist=[name]), name)((root + real).rstrip("/"), *more)


def find_writable_view(root: str, folder: str) -> str | None:
    """The path through which to write to a folder of the host. None if our mount of it is read-only.

    A container's copy of a mount keeps the flags that it began with, so the host's own is better where we may use it.
    """
    own = f"{root}/proc/1/root"
    try:
        top = own if os.path.samefile(own, root) else root
    except OSError:  # we are not privileged
        top = root
    return None if os.statvfs(top + folder).f_flag & os.ST_RDONLY else top + folder
