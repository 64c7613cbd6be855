"""Reads the end of a past job's output, with no more rights than its owner has."""

import asyncio
import contextlib
import os
import pwd
import subprocess
from collections.abc import Collection
from functools import partial
from typing import BinaryIO, cast

from nodevet.errors import NodevetError
from nodevet.jobs.output import OutputBlame, blame_output
from nodevet.runtime.threads import in_thread

MAX_READ = 256 * 2**20
_TAIL = f'[ -f "$1" ] && exec tail -c {MAX_READ} -- "$1"'


async def blame_file(path: str, uid: int, hosts: Collection[str], timeout: float) -> OutputBlame | None:
    """What the file shows, or None if it can't be read in time. Only its job's owner and root get an answer.

    A child opens it, as the owner: the path is a user's choice, and may be a link, a FIFO or on a hung mount.
    """
    if os.geteuid() not in (0, uid):
        return None
    with contextlib.suppress(KeyError, OSError, NodevetError, TimeoutError):
        child = _start_reader(path, uid)
        try:
            async with asyncio.timeout(timeout):
                return await in_thread(partial(blame_output, cast(BinaryIO, child.stdout), hosts))
        finally:
            child.kill()
    return None


def _start_reader(path: str, uid: int) -> "subprocess.Popen[bytes]":
    owner = None if uid == os.geteuid() else pwd.getpwuid(uid)
    return subprocess.Popen(
        ["/bin/sh", "-c", _TAIL, "sh", path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PATH": "/usr/bin:/bin"},
        start_new_session=True,
        user=owner and owner.pw_uid,
        group=owner and owner.pw_gid,
        extra_groups=owner and os.getgrouplist(owner.pw_name, owner.pw_gid),
    )
