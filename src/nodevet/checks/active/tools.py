"""Finds the programs that tests borrow."""

import os
from collections.abc import Sequence

from nodevet.host import Host, Unreadable, file_probes


async def find_tool(host: Host, program: str, folders: Sequence[str] = ()) -> str | None:
    """The path of a program on the PATH or in one of the folders. Raises `Unreadable` if root may not run it."""
    search = os.pathsep.join([os.environ.get("PATH") or os.defpath, *folders])
    if not (path := await host.which(program, search)):
        return None
    if os.geteuid() == 0 and (why := await host.probe(path, file_probes.find_untrusted, [path])):
        raise Unreadable(f"root refuses to run {path}: {why}")
    return path
