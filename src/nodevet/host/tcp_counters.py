"""How many bytes each TCP connection has moved. A process's own counts leave out `send` and `recv`.

The kernel tells this only through sock_diag(7), which psutil doesn't read.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

_SOCK_DIAG, _BY_FAMILY, _DUMP, _TCP_INFO, _ESTABLISHED = 4, 20, 0x301, 2, 1 << 1
_HEADER, _INODE_AT, _ATTRIBUTES_AT, _BYTES_AT = 16, 68, 72, 120


def bytes_by_inode() -> dict[int, int]:
    """Sent and received, for each open connection. Empty if the kernel won't say."""
    found: dict[int, int] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for message in _dump(family):
                at = _ATTRIBUTES_AT
                while at < len(message):
                    size, kind = struct.unpack_from("HH", message, at)
                    if kind == _TCP_INFO:
                        [inode] = struct.unpack_from("I", message, _INODE_AT)
                        found[inode] = sum(struct.unpack_from("QQ", message, at + 4 + _BYTES_AT))
                    at += max(4, size + 3 & ~3)
    return found


def socket_inodes(pid: int) -> list[int]:
    """Raises `OSError` if the process has gone."""
    targets = []
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/{pid}/fd/{name}"))
    return [int(target[8:-1]) for target in targets if target.startswith("socket:[")]


def _dump(family: int) -> Iterator[bytes]:
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << _TCP_INFO - 1, _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as link:
        link.settimeout(5)
        link.send(struct.pack("IHH8x", _HEADER + len(request), _BY_FAMILY, _DUMP) + request)
        while data := link.recv(65536):
            while data:
                size, kind = struct.unpack_from("IH", data)
                if kind != _BY_FAMILY:  # the end, or an error
                    return
                yield data[_HEADER:size]
                data = data[size + 3 & ~3 :]
