"""The sockets of our network namespace."""

from typing import NamedTuple

from nodevet.host import socket_probes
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
    return await host.once(_read_table, protocol)


async def holders(host: Host, sockets: list[Socket]) -> dict[int, list[int]]:
    """Process ids, by inode. Only root sees other users'."""
    inodes = {each.inode for each in sockets}
    return await host.probe("socket holders", socket_probes.holders, host.path("/proc"), inodes)


async def _read_table(host: Host, protocol: str) -> list[Socket]:
    rows = await host.probe(f"{protocol} sockets", socket_probes.table, host.path("/proc"), protocol)
    return [Socket(*row) for row in rows]
