"""Who is calling, and what they may do."""

import logging
import os
import ssl
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from nodevet.api.endpoint import why_unloadable
from nodevet.api.serving.callers import Caller
from nodevet.errors import BadInput, NotPermitted
from nodevet.hub.credentials import digest
from nodevet.model import one_line
from nodevet.runtime.text import decode_text

log = logging.getLogger(__name__)


class Role(StrEnum):
    NODE = "node"  # by its certificate: speaks for itself
    FLEET = "fleet"  # the fleet-wide token: speaks for any node
    READER = "reader"
    OPERATOR = "operator"


class Unauthenticated(NotPermitted):
    """The caller has no credentials, or none that the hub knows."""


@dataclass(frozen=True)
class Principal:
    """An authenticated caller."""

    name: str
    role: Role
    nodes: tuple[str, ...] = ()
    local: Caller | None = None  # on the Unix socket

    @property
    def guest(self) -> bool:
        """Whether this is merely a user of the hub's host, whom nobody gave a token."""
        return bool(self.local) and self.role is Role.READER

    def require_reader(self) -> None:
        if self.role not in (Role.READER, Role.OPERATOR):
            raise NotPermitted("a node's credentials can't read the fleet; use a reader's or an operator's token")

    def require_operator(self) -> None:
        if self.role is not Role.OPERATOR:
            who = "be root, the hub's user or in hub.operator_group" if self.local else "use an operator's token"
            raise NotPermitted(f"only an operator may change the fleet; {who}")

    def require_node(self, name: str) -> None:
        if not (self.role is Role.FLEET or name in self.nodes or (self.local and self.role is Role.OPERATOR)):
            raise NotPermitted(f"{self.name} may not speak for {name}")

    async def display_name(self) -> str:
        return await self.local.name() if self.local else self.name


def on_socket(caller: Caller) -> Principal:
    return Principal(caller.id, Role.OPERATOR if caller.operator else Role.READER, local=caller)


def with_certificate(certificate: dict[str, Any]) -> Principal:
    names = [value for key, value in certificate.get("subjectAltName", ()) if key == "DNS"]
    names = names or [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    return Principal(f"the certificate of {one_line(','.join(names), 64)}", Role.NODE, tuple(map(str.lower, names)))


class HubCredentials:
    """The folder that `hub credentials` made for the hub. Its tokens are read again when they change."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokens: dict[str, Principal] = {}
        self._version: object = None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_OPTIONAL
        context.num_tickets = 0
        context.set_alpn_protocols(["http/1.1", "h2"])  # so browsers get the first, and gRPC the only one it knows
        file = self._folder / "hub.pem"
        try:
            context.load_cert_chain(file, password=b"")
            context.load_verify_locations(file := self._folder / "ca.crt")
        except OSError as error:
            raise BadInput(
                f"TCP needs {file}: {why_unloadable(error)}; make it with `nodevet hub credentials`"
            ) from None
        return context

    def check_token(self, token: str) -> Principal:
        file = self._folder / "tokens"
        try:
            info = os.stat(file)
            if self._version != (version := (info.st_ino, info.st_mtime_ns, info.st_size)):
                self._tokens = _read_tokens(file)
                self._version = version
        except OSError:
            self._tokens = {}
            self._version = None
        if not (principal := self._tokens.get(digest(token.strip()))):
            raise Unauthenticated("the hub does not know this token")
        return principal


def _read_tokens(file: Path) -> dict[str, Principal]:
    tokens = {}
    for number, line in enumerate(decode_text(file.read_bytes(), "replace").splitlines(), 1):
        words = line.partition("#")[0].split()
        if len(words) == 3 and words[0].lower() in (Role.FLEET, Role.READER, Role.OPERATOR):
            tokens[words[2].lower()] = Principal(one_line(words[1], 64), Role(words[0].lower()))
        elif words:
            log.warning("%s, line %d: not a role, a name and a digest; it is passed over", file, number)
    return tokens
