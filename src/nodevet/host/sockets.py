"""The sockets of our network namespace, and whether a TCP port answers."""

import asyncio
from typing import NamedTuple

from nodevet.host import socket_probes
from nodevet.host.view import Host

PROTOCOLS = ("tcp", "tcp6", "udp", "udp6", "raw", "raw6", "unix")


class Socket(NamedTuple):
    """A socket, in netstat's spelling."""

    protocol: str
    local: str
    remote: str
    state: str
    kind: str  # only of a Unix socket
    uid: int  # -1 for a Unix socket
    inode: int


async def table(host: Host, protocol: str) -> list[Socket]:
    return await host.once(_read_table, protocol)


async def holders(host: Host, sockets: list[Socket]) -> dict[int, list[int]]:
    """The ids of the processes that have these sockets open, by inode. Only root sees other users'."""
    inodes = {each.inode for each in sockets}
    return await host.probe("socket holders", socket_probes.holders, host.path("/proc"), inodes)


async def find_connect_problem(host: Host, name: str, port: int) -> str | None:
    """Why no connection can be made, if none can. Raises `Hung` if resolving the name does."""
    # The child gives up just before the deadline, so that it lives to serve again.
    seconds = min(max(host.deadline - asyncio.get_running_loop().time(), 0.01) * 0.9, 3600)
    return await host.probe(f"{name} port {port}", socket_probes.find_connect_problem, name.encode(), port, seconds)


async def _read_table(host: Host, protocol: str) -> list[Socket]:
    rows = await host.probe(f"{protocol} sockets", socket_probes.table, host.path("/proc"), protocol)
    return [Socket(*row) for row in rows]
