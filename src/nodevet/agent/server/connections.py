"""Who is calling the agent, and the budget of connections that all callers share."""

import asyncio
import ssl
from collections.abc import Callable

from nodevet.agent.core import Agent
from nodevet.api.serving import callers
from nodevet.api.serving.callers import ANONYMOUS, Caller
from nodevet.api.serving.connections import Connection, ConnectionTable
from nodevet.runtime.rate_limit import TokenBucket

BUDGET = 512  # open connections plus open calls, of all callers together
SPARE = 32  # idle connections of one caller that are never preferred for eviction
BYTES_PER_SECOND = 128 * 1024  # read from one connection
HANDSHAKE_TIMEOUT = 5.0


class CallerConnection(Connection):
    """A connection to the agent. On the endpoint for guests, not even root is an operator."""

    def __init__(
        self,
        table: ConnectionTable,
        agent: Agent,
        choose: Callable[[bytes], asyncio.Protocol],
        tls: ssl.SSLContext | None = None,
        *,
        guest: bool = False,
    ) -> None:
        super().__init__(table, TokenBucket(BYTES_PER_SECOND / 2, 1 / BYTES_PER_SECOND))
        self._agent = agent
        self._choose = choose
        self._tls = tls
        self._guest = guest
        self._caller = ANONYMOUS
        self._handshake: asyncio.Task[None] | None = None
        self._early = b""  # what came between the end of the handshake and our learning of it

    def choose_protocol(self, first_bytes: bytes) -> asyncio.Protocol:
        callers.CURRENT.set(self._caller)
        return self._choose(first_bytes)

    def weight(self) -> int:
        return 1 + self.calls

    def enforce_limits(self) -> None:
        """Over the budget, the caller who holds most loses a connection. So a flood never shuts a newcomer out."""
        table = self._table
        for connection in [connection for owned in table.by_owner.values() for connection in owned]:
            connection.update_load()
        while table.load.total() > BUDGET:
            owned = table.by_owner[table.load.most_common(1)[0][0]]
            idle = [connection for connection in owned if not connection.calls]
            (idle[0] if len(idle) > SPARE else max(owned, key=lambda connection: connection.calls)).abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._tls:
            self.transport.pause_reading()
            self._handshake = asyncio.create_task(self._start_tls(self._tls))
        elif self.on_unix_socket:
            caller = callers.on_socket(transport.get_extra_info("socket"), self._agent.settings.agent.operator_group)
            self._caller = Caller(f"guest {caller.id}", uid=caller.uid) if self._guest else caller
        self.set_owner(self._caller.id)

    async def _start_tls(self, context: ssl.SSLContext) -> None:
        # Begun here, and not by the listener, so that unfinished handshakes count towards the budget.
        loop, tls = asyncio.get_running_loop(), self._agent.settings.tls
        try:
            secure = await loop.start_tls(
                self.transport, self, context, server_side=True, ssl_handshake_timeout=HANDSHAKE_TIMEOUT
            )
            if not secure or not tls or not (certificate := secure.get_extra_info("peercert")) or self.owner is None:
                raise ConnectionError
        except OSError:
            self.abort()
            return
        self.transport = secure
        self._handshake = None
        self._caller = callers.with_certificate(certificate, tls.operators)
        self.set_owner(self._caller.id)
        if self._early:
            self.receive(self._early)

    def receive(self, data: bytes) -> None:
        if self._handshake:
            self._early += data
        else:
            super().receive(data)

    def abort(self) -> None:
        if self._handshake:
            self._handshake.cancel()
        super().abort()
