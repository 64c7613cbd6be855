"""Every connection passes through here: who is calling, which protocol they speak, and their ration."""

import asyncio
import contextvars
import logging
import ssl
from collections import Counter
from collections.abc import Callable

from nodevet.agent.core import Agent
from nodevet.api.serving import callers
from nodevet.api.serving.callers import STRANGER, Caller
from nodevet.api.serving.grpc import open_calls

BUDGET = 512  # open connections plus open calls, of all callers together
SPARE = 32  # idle connections of one caller that are never preferred for eviction
BYTES_PER_SECOND = 128 * 1024  # read from one connection
READ = 4096  # bytes from one connection before the next has its turn
HANDSHAKE = 5.0
_BUFFER = memoryview(bytearray(READ))  # shared: it is emptied before the loop goes on

Chooser = Callable[[bytes], asyncio.Protocol]
log = logging.getLogger(__name__)


class Connections:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.open: dict[Connection, None] = {}  # oldest first

    def factory(self, choose: Chooser, tls: ssl.SSLContext | None, guests: bool = False) -> Callable[[], "Connection"]:
        """`choose` picks the protocol from the first bytes. Among `guests`, not even root is an operator."""
        return lambda: Connection(self, choose, tls, guests)

    def ration(self) -> None:
        """Over the budget, whoever holds most loses a connection. So a flood never shuts a newcomer out."""
        while len(self.open) + sum(connection.calls for connection in self.open) > BUDGET:
            held: Counter[str] = Counter()
            for connection in self.open:
                held[connection.caller.id] += 1 + connection.calls
            greedy = held.most_common(1)[0][0]
            theirs = [connection for connection in self.open if connection.caller.id == greedy]
            idle = [connection for connection in theirs if not connection.calls]
            (idle[0] if len(idle) > SPARE else max(theirs, key=lambda connection: connection.calls)).abort()

    def close(self) -> None:
        for connection in list(self.open):
            connection.abort()


class Connection(asyncio.BufferedProtocol):
    def __init__(self, connections: Connections, choose: Chooser, tls: ssl.SSLContext | None, guest: bool) -> None:
        self.caller: Caller = STRANGER
        self._guest = guest
        self._connections = connections
        self._choose = choose
        self._tls = tls
        self._inner: asyncio.Protocol | None = None
        self._context = contextvars.copy_context()
        self._early = b""  # what came between the end of the handshake and our learning of it
        self._handshake: asyncio.Task[None] | None = None
        self._busy_until = 0.0
        self._pauses: set[str] = set()

    @property
    def calls(self) -> int:
        return open_calls(self._inner) if self._inner else 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = self._raw = transport
        if self._tls:
            transport.pause_reading()
            self._handshake = asyncio.create_task(self._start_tls(self._tls))
        elif not isinstance(transport.get_extra_info("sockname"), tuple):
            group = self._connections.agent.settings.agent.operator_group
            self.caller = callers.on_socket(transport.get_extra_info("socket"), group)
            if self._guest:
                self.caller = Caller(f"guest {self.caller.id}", uid=self.caller.uid)
        self._connections.open[self] = None
        self._connections.ration()

    async def _start_tls(self, context: ssl.SSLContext) -> None:
        # Begun by hand, and not by the listener, so that unfinished handshakes are rationed too.
        loop, tls = asyncio.get_running_loop(), self._connections.agent.settings.tls
        try:
            secure = await loop.start_tls(self._raw, self, context, server_side=True, ssl_handshake_timeout=HANDSHAKE)
            if not secure or not tls or not (certificate := secure.get_extra_info("peercert")):
                raise ConnectionError
        except OSError:
            self.abort()
            return
        self.caller = callers.with_certificate(certificate, tls.operators)
        self._transport, self._handshake = secure, None
        if self._early:
            self._receive(self._early)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if self._handshake:
            self._early += _BUFFER[:nbytes]
        else:
            self._receive(bytes(_BUFFER[:nbytes]))

    def _receive(self, data: bytes) -> None:
        calls = self.calls
        try:
            if not self._inner:
                self._context.run(callers.CURRENT.set, self.caller)  # the tasks that serve it inherit this
                self._inner = self._choose(data)
                self._context.run(self._inner.connection_made, self._transport)
            self._context.run(self._inner.data_received, data)
        except Exception:  # malformed input must not be a way to fill the log
            log.debug("dropped a connection of %s", self.caller.id, exc_info=True)
            self.abort()
            return
        if self.calls > calls:
            self._connections.ration()
        self._pace(len(data))

    def _pace(self, size: int) -> None:
        loop = asyncio.get_running_loop()
        self._busy_until = max(self._busy_until, loop.time() - 0.5) + max(size, 128) / BYTES_PER_SECOND
        if self._busy_until > loop.time() and "pace" not in self._pauses:
            self._pause("pace")
            loop.call_at(self._busy_until, self._resume, "pace")

    def _pause(self, why: str) -> None:
        if not self._pauses and self in self._connections.open:
            self._transport.pause_reading()
        self._pauses.add(why)

    def _resume(self, why: str) -> None:
        self._pauses.discard(why)
        if not self._pauses and self in self._connections.open:
            self._transport.resume_reading()

    def pause_writing(self) -> None:
        self._pause("unread")  # it doesn't read its answers, so it gets no more of them
        if self._inner:
            self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._resume("unread")
        if self._inner:
            self._inner.resume_writing()

    def eof_received(self) -> bool | None:
        return None if self._tls or not self._inner else self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.open.pop(self, None)
        inner, self._inner = self._inner, None
        if inner:
            inner.connection_lost(exc)

    def abort(self) -> None:
        self._connections.open.pop(self, None)
        if self._handshake:
            self._handshake.cancel()
        self._raw.abort()
