"""Who is asking: told by the kernel on a Unix socket, and by the certificate on TCP."""

import asyncio
import contextlib
import os
import pwd
import socket
import struct
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodevet.errors import NotPermitted
from nodevet.model import one_line
from nodevet.runtime.threads import POOL, in_thread

_SO_PEERGROUPS = 59


@dataclass(frozen=True)
class Caller:
    id: str  # callers with one id count as one in the budget of connections
    operator: bool = False
    uid: int | None = None
    pid: int = 0

    @property
    def user(self) -> str:
        """The user whose jobs are the caller's, whichever socket the caller came by."""
        return self.id.removeprefix("guest ")

    def require_operator(self, to: str) -> None:
        if not self.operator:
            who = "root, the agent's user and agent.operator_group" if self.uid is not None else "tls.operators"
            who += ", and never on agent.guest_endpoint" if self.id.startswith("guest") else ""
            raise NotPermitted(f"only an operator may {to}; those are {who}")

    async def name(self) -> str:
        """Returns the caller's name for the history, or the id if a directory server is slow."""
        if not POOL.reserve():
            return self.id
        with contextlib.suppress(TimeoutError, KeyError):
            async with asyncio.timeout(1):
                return await in_thread(self._look_up)
        return self.id

    def _look_up(self) -> str:
        if self.uid is None:
            return self.id
        name = pwd.getpwuid(self.uid).pw_name
        with contextlib.suppress(OSError, ValueError, KeyError):
            login = int(Path(f"/proc/{self.pid}/loginuid").read_text())  # survives sudo
            return name if login == self.uid else f"{pwd.getpwuid(login).pw_name} as {name}"
        return name


ANONYMOUS = Caller("a TCP client with no certificate")
CURRENT = ContextVar("caller", default=ANONYMOUS)


def on_socket(connection: socket.socket, operator_group: int | None) -> Caller:
    pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    groups = [gid]
    if operator_group is not None:
        with contextlib.suppress(OSError):  # more than 256 groups, or a kernel before 4.13
            groups += memoryview(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I")
    return Caller(f"uid {uid}", uid in (0, os.geteuid()) or operator_group in groups, uid, pid)


def with_certificate(certificate: dict[str, Any], operators: Collection[str]) -> Caller:
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    names += [value for key, value in certificate.get("subjectAltName", ()) if key == "DNS"]
    name = one_line(names[0], 64) if names else "with no name"
    return Caller(f"certificate {name}", not set(names).isdisjoint(operators))
