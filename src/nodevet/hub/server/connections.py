"""Every connection passes through here: which protocol it speaks, who is calling, and their ration."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Callable

from nodevet.api.serving import callers
from nodevet.api.serving.grpc import open_calls
from nodevet.hub.server import access
from nodevet.hub.server.access import Keys, Role, Unknown, Visitor

STRANGERS = 4096  # connections that have yet to show credentials
STRANGER_FOR = 20.0  # seconds
STRANGER_BYTES = 32 * 1024
EACH = 64  # connections of one reader or node
_PIECE = 4096  # bytes, after which the ration is looked at again
_HTTP2 = b"PRI"
log = logging.getLogger(__name__)
CURRENT: contextvars.ContextVar["Connection"] = contextvars.ContextVar("connection")


class Connections:
    def __init__(
        self,
        keys: Keys,
        operator_group: int | None,
        grpc: Callable[[], asyncio.Protocol],
        http: Callable[["Connection"], asyncio.Protocol],
    ) -> None:
        self.keys, self.operator_group, self.grpc, self.http = keys, operator_group, grpc, http
        self.held: dict[str, dict[Connection, None]] = {}  # by who holds them, oldest first; "" is nobody yet
        self.load: Counter[str] = Counter()  # a connection counts once for each call that it has open, if it has any

    def close(self) -> None:
        for connection in [connection for theirs in self.held.values() for connection in theirs]:
            connection.abort()


class Connection(asyncio.Protocol):
    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._visitor: Visitor | None = None
        self._holder = ""
        self._limit: int | None = None
        self._load = 1
        self._heard = 0  # bytes
        self._first = b""
        self._inner: asyncio.Protocol | None = None
        self._context = contextvars.Context()

    def visitor(self, authorization: str | None) -> Visitor:
        """A token counts over TCP, where it comes before a certificate."""
        visitor = self._visitor
        if authorization and not (visitor and visitor.local):
            visitor = self._connections.keys.bearer(authorization.strip().rpartition(" ")[2])
        if not visitor:
            raise Unknown("the hub needs a token, or a node's certificate")
        if not self._holder:
            self._timer.cancel()
            self._hold(visitor.name, EACH if visitor.role in (Role.READER, Role.NODE) else None)
        return visitor

    @property
    def peer(self) -> str:
        """The other end, for people."""
        if self._visitor and self._visitor.local:
            return f"process {self._visitor.local.pid}"
        return f"address {(self._transport.get_extra_info('peername') or ['unknown'])[0]}"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        if certificate := transport.get_extra_info("peercert"):
            self._visitor = access.with_certificate(certificate)
        elif not isinstance(transport.get_extra_info("sockname"), tuple):
            caller = callers.on_socket(transport.get_extra_info("socket"), self._connections.operator_group)
            self._visitor = access.on_socket(caller)
        self._timer = asyncio.get_running_loop().call_later(STRANGER_FOR, self.abort)
        if self._visitor and self._visitor.local:  # the kernel has told us, so it takes no stranger's place
            self.visitor(None)
        else:
            self._hold("", STRANGERS)

    def data_received(self, data: bytes) -> None:
        # Only what came earlier counts: the credentials in these bytes have not been looked at yet.
        if not self._holder and self._heard > STRANGER_BYTES:
            self.abort()
        self._heard += len(data)
        for start in range(0, len(data), _PIECE):
            if self._transport.is_closing():
                break
            self._receive(data[start : start + _PIECE])
            self._weigh()

    def _receive(self, data: bytes) -> None:
        try:
            if not self._inner:
                data = self._first = self._first + data
                if len(data) < len(_HTTP2):
                    return
                self._first = b""
                self._inner = self._connections.grpc() if data.startswith(_HTTP2) else self._connections.http(self)
                self._context.run(CURRENT.set, self)  # the tasks that serve it inherit this
                self._context.run(self._inner.connection_made, self._transport)
            self._context.run(self._inner.data_received, data)
        except Exception:  # malformed input must not be a way to fill the log
            log.debug("dropped a connection", exc_info=True)
            self.abort()

    def pause_writing(self) -> None:
        self._transport.pause_reading()  # it doesn't read its answers, so it gets no more of them
        if self._inner:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._transport.resume_reading()
        if self._inner:
            self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._let_go()
        inner, self._inner, self._context = self._inner, None, contextvars.Context()
        if inner:
            inner.connection_lost(exc)

    def abort(self) -> None:
        self._let_go()
        self._transport.abort()

    def _hold(self, holder: str, limit: int | None) -> None:
        self._let_go()
        self._holder, theirs = holder, self._connections.held.setdefault(holder, {})
        theirs[self], self._limit = None, limit
        self._connections.load[holder] += self._load
        self._ration()

    def _weigh(self) -> None:
        if self._inner and self in self._connections.held.get(self._holder, ()):
            before, self._load = self._load, max(1, open_calls(self._inner))
            self._connections.load[self._holder] += self._load - before
            self._ration()

    def _ration(self) -> None:
        """A newcomer takes the oldest one's place, but more calls on one connection push nobody out."""
        if self._limit and self._connections.load[self._holder] > self._limit:
            (self if self._load > 1 else next(iter(self._connections.held[self._holder]))).abort()

    def _let_go(self) -> None:
        theirs = self._connections.held.get(self._holder, {})
        if self in theirs:
            del theirs[self]
            self._connections.load[self._holder] -= self._load
        if not theirs:
            self._connections.held.pop(self._holder, None)
            self._connections.load.pop(self._holder, None)
