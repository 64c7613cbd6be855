"""Who is calling the hub, and how many connections each caller may hold."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar

from nodevet.api.serving import callers
from nodevet.api.serving.connections import Connection, ConnectionTable
from nodevet.hub.server import access
from nodevet.hub.server.access import HubCredentials, Principal, Role, Unauthenticated

MAX_PER_CLIENT = 64  # connections of one reader or node
MAX_ANONYMOUS = 4096  # connections that have yet to show credentials
ANONYMOUS_FOR = 20.0  # seconds
ANONYMOUS_BYTES = 32 * 1024
_ANONYMOUS = ""  # their owner
_HTTP2 = b"PRI"
CURRENT: ContextVar["HubConnection"] = ContextVar("connection")


class HubConnection(Connection):
    """A connection to the hub, which speaks gRPC or HTTP/1.1."""

    def __init__(
        self,
        table: ConnectionTable,
        credentials: HubCredentials,
        operator_group: int | None,
        grpc: Callable[[], asyncio.Protocol],
        http: Callable[["HubConnection"], asyncio.Protocol],
    ) -> None:
        super().__init__(table)
        self._credentials = credentials
        self._operator_group = operator_group
        self._grpc = grpc
        self._http = http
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
        return self._grpc() if first_bytes.startswith(_HTTP2) else self._http(self)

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
            self._principal = access.on_socket(caller)
            self._assign_to(self._principal)
            return
        if certificate := transport.get_extra_info("peercert"):
            self._principal = access.with_certificate(certificate)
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
