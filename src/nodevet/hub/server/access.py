"""Who is calling the hub, what they may do, and how many connections they may hold."""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from nodevet.api.pem_files import load_authority, load_certificate, why_unloadable
from nodevet.api.serving import callers
from nodevet.api.serving.callers import Caller
from nodevet.api.serving.connections import Connection, ConnectionTable
from nodevet.errors import BadInput, NotPermitted
from nodevet.hub.credentials import digest
from nodevet.model import one_line
from nodevet.runtime.text import decode_text

MAX_PER_CLIENT = 64  # connections of one reader or node
MAX_ANONYMOUS = 4096  # connections that have yet to show credentials
ANONYMOUS_FOR = 20.0  # seconds
ANONYMOUS_BYTES = 32 * 1024
_ANONYMOUS = ""  # their owner
_HTTP2 = b"PRI"
CURRENT: ContextVar["HubConnection"] = ContextVar("connection")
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


def _with_certificate(certificate: dict[str, Any]) -> Principal:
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
            load_certificate(context, file, file)
            load_authority(context, file := self._folder / "ca.crt")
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


class HubConnection(Connection):
    """A connection to the hub, which speaks gRPC or HTTP/1.1."""

    def __init__(
        self,
        table: ConnectionTable,
        credentials: HubCredentials,
        operator_group: int | None,
        grpc: Callable[[], asyncio.Protocol],
        http: Callable[[dict[str, Any]], asyncio.Protocol],
    ) -> None:
        super().__init__(table)
        self._credentials = credentials
        self._operator_group = operator_group
        self._grpc = grpc
        self._http = http  # takes what becomes each request's `state`
        self._principal: Principal | None = None  # by the socket or the certificate
        self._limit: int | None = MAX_ANONYMOUS
        self._received = 0  # bytes

    def authenticate(self, authorization: str | None) -> Principal:
        """Returns who makes a request that has this header. A token counts only on TCP, and overrides a certificate."""
        principal = self._principal
        if authorization and not (principal and principal.local):
            principal = self._credentials.check_token(authorization.strip().rpartition(" ")[2])
        if not principal:
            raise Unauthenticated("the hub needs a token, or a node's certificate")
        if self.owner == _ANONYMOUS:
            self._assign_to(principal)
        return principal

    @property
    def peer(self) -> str:
        """The other end, described for people."""
        if self._principal and self._principal.local:
            return f"process {self._principal.local.pid}"
        return f"address {(self.transport.get_extra_info('peername') or ['unknown'])[0]}"

    def choose_protocol(self, first_bytes: bytes) -> asyncio.Protocol | None:
        if len(first_bytes) < len(_HTTP2):
            return None
        CURRENT.set(self)
        return self._grpc() if first_bytes.startswith(_HTTP2) else self._http({"connection": self})

    def weight(self) -> int:
        return max(1, self.calls)

    def enforce_limits(self) -> None:
        """A new connection takes the place of its owner's oldest, but more calls on one connection push nobody out."""
        if self._limit and self.owner is not None and self._table.load[self.owner] > self._limit:
            (self if self.calls > 1 else next(iter(self._table.by_owner[self.owner]))).abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._timer = asyncio.get_running_loop().call_later(ANONYMOUS_FOR, self.abort)
        if self.on_unix_socket:
            caller = callers.on_socket(transport.get_extra_info("socket"), self._operator_group)
            self._principal = Principal(caller.id, Role.OPERATOR if caller.operator else Role.READER, local=caller)
            self._assign_to(self._principal)
            return
        if certificate := transport.get_extra_info("peercert"):
            self._principal = _with_certificate(certificate)
        self.set_owner(_ANONYMOUS)

    def receive(self, data: bytes) -> None:
        # Only what came earlier counts: the credentials in these bytes have not been looked at yet.
        if self.owner == _ANONYMOUS and self._received > ANONYMOUS_BYTES:
            self.abort()
        else:
            self._received += len(data)
            super().receive(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _assign_to(self, principal: Principal) -> None:
        self._timer.cancel()
        self._limit = MAX_PER_CLIENT if principal.role in (Role.READER, Role.NODE) else None
        self.set_owner(principal.name)
