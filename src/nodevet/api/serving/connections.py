"""Accepted connections, for the agent and the hub alike. Each service adds its own credentials and limits."""

import asyncio
import contextvars
import logging
from collections import Counter

from nodevet.api.serving.grpc import open_calls
from nodevet.runtime.rate_limit import TokenBucket

READ_SIZE = 4096  # bytes from one connection, before the limits are checked and the next is read
_BUFFER = memoryview(bytearray(READ_SIZE))  # shared: it is emptied before the event loop goes on
log = logging.getLogger(__name__)


class ConnectionTable:
    """A service's open connections, by the client that owns them."""

    def __init__(self) -> None:
        self.by_owner: dict[str, dict[Connection, None]] = {}  # oldest first
        self.load: Counter[str] = Counter()  # by owner, the sum of its connections' weights

    def close(self) -> None:
        for connection in [connection for owned in self.by_owner.values() for connection in owned]:
            connection.abort()


class Connection(asyncio.BufferedProtocol):
    """One client's connection. It reads in small pieces, and hands them to the protocol that the first bytes call for.

    It stops reading while the client leaves its replies unread, or exceeds `read_limit`, whose tokens are bytes.
    """

    def __init__(self, table: ConnectionTable, read_limit: TokenBucket | None = None) -> None:
        self.owner: str | None = None  # None while it is not in the table
        self._table = table
        self._read_limit = read_limit
        self._weight = 0
        self._first_bytes = b""
        self.protocol: asyncio.Protocol | None = None
        self._context = contextvars.copy_context()
        self._throttled = False
        self._replies_unread = False

    def choose_protocol(self, first_bytes: bytes) -> asyncio.Protocol | None:
        """Returns the protocol for these bytes, or None to wait for more.

        The tasks that serve the connection inherit any context variable that this sets.
        """
        raise NotImplementedError

    def weight(self) -> int:
        """Returns how much the connection counts towards its owner's load."""
        raise NotImplementedError

    def enforce_limits(self) -> None:
        """Aborts connections if the load is too high. It is called whenever this one's weight has risen."""
        raise NotImplementedError

    @property
    def calls(self) -> int:
        return open_calls(self.protocol) if self.protocol else 0

    def set_owner(self, owner: str) -> None:
        self._leave_table()
        self.owner = owner
        self._table.by_owner.setdefault(owner, {})[self] = None
        self.update_load()
        self.enforce_limits()

    def update_load(self) -> bool:
        """Brings the table up to date with this connection's weight. Returns whether the weight has risen."""
        if self.owner is None:
            return False
        rise = self.weight() - self._weight
        self._weight += rise
        self._table.load[self.owner] += rise
        return rise > 0

    def abort(self) -> None:
        self._leave_table()
        self._accepted.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._accepted = transport
        self.transport = transport  # a subclass that starts TLS replaces this one

    @property
    def on_unix_socket(self) -> bool:
        return not isinstance(self.transport.get_extra_info("sockname"), tuple)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self.owner is not None:  # TLS may still deliver bytes after an abort
            self.receive(bytes(_BUFFER[:nbytes]))

    def receive(self, data: bytes) -> None:
        self.update_load()  # calls may have ended since the last read
        try:
            self._context.run(self._pass_to_protocol, data)
        except Exception:  # malformed input must not be a way to fill the log
            log.debug("dropped a connection of %s", self.owner, exc_info=True)
            self.abort()
        if self.update_load():
            self.enforce_limits()
        loop = asyncio.get_running_loop()
        # Tiny reads cost as much to handle as larger ones.
        if self._read_limit and (wait := self._read_limit.take(loop.time(), max(len(data), 128))):
            self._throttle(True)
            loop.call_later(wait, self._throttle, False)

    def _pass_to_protocol(self, data: bytes) -> None:
        if not self.protocol:
            data = self._first_bytes + data
            self.protocol = self.choose_protocol(data)
            self._first_bytes = b"" if self.protocol else data
            if not self.protocol:
                return
            self.protocol.connection_made(self.transport)
        self.protocol.data_received(data)

    def _throttle(self, throttled: bool) -> None:
        self._throttled = throttled
        self._pause_or_resume()

    def _pause_or_resume(self) -> None:
        if self.owner is None:
            return
        if self._throttled or self._replies_unread:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def pause_writing(self) -> None:
        self._replies_unread = True
        self._pause_or_resume()
        if self.protocol:
            self.protocol.pause_writing()

    def resume_writing(self) -> None:
        self._replies_unread = False
        self._pause_or_resume()
        if self.protocol:
            self.protocol.resume_writing()

    def eof_received(self) -> bool | None:
        # TLS can't keep half of a connection open.
        return self.protocol.eof_received() if self.protocol and self.transport.can_write_eof() else None

    def connection_lost(self, exc: Exception | None) -> None:
        self._leave_table()
        protocol = self.protocol
        self.protocol = None
        self._context = contextvars.Context()  # the old one may refer back to this connection
        if protocol:
            protocol.connection_lost(exc)

    def _leave_table(self) -> None:
        if self.owner is None:
            return
        table = self._table
        del table.by_owner[self.owner][self]
        table.load[self.owner] -= self._weight
        if not table.by_owner[self.owner]:
            del table.by_owner[self.owner], table.load[self.owner]
        self.owner = None
        self._weight = 0
