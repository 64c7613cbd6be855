"""The sockets of our network namespace."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from nodevet.host.view import Host

PROTOCOLS = ("tcp", "tcp6", "udp", "udp6", "raw", "raw6", "unix")


class Socket(NamedTuple):
    """In netstat's spelling."""

    protocol: str
    local: str
    remote: str
    state: str
    kind: str  # only of a Unix socket
    uid: int  # -1 for a Unix socket
    inode: int


async def table(host: Host, protocol: str) -> list[Socket]:
    return await host.once(_reader(protocol))


async def holders(host: Host, sockets: list[Socket]) -> dict[int, list[int]]:
    """Process ids, by inode. Only root sees other users'."""
    inodes = {each.inode for each in sockets}
    return dict(await host.probe("socket holders", "socket_child.holders", host.path("/proc"), inodes))


@functools.cache
def _reader(protocol: str) -> Callable[[Host], Coroutine[Any, Any, list[Socket]]]:
    async def read(host: Host) -> list[Socket]:
        rows = await host.probe(f"{protocol} sockets", "socket_child.table", host.path("/proc"), protocol)
        return [Socket(*row) for row in rows]

    return read
