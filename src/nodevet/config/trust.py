"""Whether root may rely on a file. A probe child loads this by path, so it imports nothing of ours."""

import os
import stat
from contextvars import ContextVar

# While a configuration is loaded from a saved copy: its files, by path. They were trusted when they were saved.
COPY = ContextVar[dict[str, bytes] | None]("copy", default=None)


def find_trust_problem(path: str) -> str | None:
    """How a user other than root could change what `path` holds, if one can."""
    if os.path.abspath(path) in (COPY.get() or ()):
        return None
    here, todo, links = "/", os.path.join("/" if os.path.isabs(path) else os.getcwd(), path).split("/"), 0
    while todo:
        step = os.path.normpath(os.path.join(here, todo.pop(0)))
        info = os.lstat(step)
        if info.st_uid != 0:
            return f"{step} belongs to user {info.st_uid}; give it to root"
        if stat.S_ISLNK(info.st_mode):
            if (links := links + 1) > 40:
                return f"{step} is a loop of symbolic links"
            target = os.readlink(step)
            todo[:0] = target.split("/")
            here = "/" if target.startswith("/") else here
            continue
        # In a sticky folder such as /tmp, others can add files but not replace root's.
        sticky = stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_ISVTX and todo
        writable = info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not sticky and not stat.S_ISCHR(info.st_mode)
        if writable and not (todo and _is_config_map(step)):
            return f"other users can write {step}; run chmod go-w on it"
        here = step
    return None


def _is_config_map(folder: str) -> bool:
    """Whether it is a pod's view of a ConfigMap: mode 0777, but read-only, and on the host only root can reach it.

    Read-only alone proves nothing: the same folder may be open to all through another mount.
    """
    try:
        handle = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            with open(f"/proc/self/fdinfo/{handle}", "rb") as file:
                ids = [line.split()[1] for line in file if line.startswith(b"mnt_id:")]
        finally:
            os.close(handle)
        with open("/proc/self/mountinfo", "rb") as file:
            mounts = [line.split(b" ") for line in file]
    except OSError:
        return False
    return any(
        number in ids
        and point == os.fsencode(folder).replace(b" ", rb"\040")
        and os.path.dirname(source).endswith(b"/volumes/kubernetes.io~configmap")
        and b"ro" in options.split(b",")
        for number, _, _, source, point, options, *_ in mounts
    )
