"""Whether root may rely on a file. A probe child loads this by path, so it imports nothing of ours."""

import os
import stat


def distrust(path: str) -> str:
    """How a user other than root could change what `path` holds, or "" if none can."""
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
        if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not sticky and not stat.S_ISCHR(info.st_mode):
            return f"other users can write {step}; run chmod go-w on it"
        here = step
    return ""
