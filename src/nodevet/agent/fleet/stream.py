"""One stream to one hub, from the hello until it breaks."""

import asyncio
import contextlib
import errno
import ssl
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from typing import Any

from grpclib.client import Channel, Stream
from grpclib.const import Cardinality
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nodevet.api.endpoint import Endpoint
from nodevet.api.v1 import hub_pb2 as pb


class HubLost(Exception):
    """The stream to the hub broke, or could not be opened. The text says why."""


class HubStream:
    def __init__(self, where: Endpoint, stream: "Stream[pb.NodeMessage, pb.HubMessage]", timeout: float) -> None:
        self.where = where
        self.timeout = timeout  # seconds, for each answer
        self._stream = stream
        self._sending = asyncio.Lock()
        self._waiting: deque[asyncio.Future[pb.HubMessage]] = deque()

    async def request(self, **fields: Any) -> pb.HubMessage:
        """Sends a message and returns the hub's answer. `receive` must be running."""
        answer: asyncio.Future[pb.HubMessage] = asyncio.get_running_loop().create_future()
        async with asyncio.timeout(self.timeout):
            await self.send(answer, **fields)
            return await answer

    async def send(self, answer: asyncio.Future[pb.HubMessage] | None = None, **fields: Any) -> None:
        async with self._sending:
            message = pb.NodeMessage(**fields)
            message.sent.FromDatetime(datetime.now(UTC))
            if answer:
                self._waiting.append(answer)
            await self._stream.send_message(message)

    async def receive(self, on_order: Callable[[pb.Order], None]) -> None:
        """Reads the hub's answers and orders until the stream ends, and then raises."""
        async for message in self._stream:
            for order in message.orders:
                on_order(order)
            if not message.orders and self._waiting and not (answer := self._waiting.popleft()).done():
                answer.set_result(message)
        await self._stream.end()
        await self._stream.recv_trailing_metadata()  # raises with the hub's reason, if it gave one
        raise HubLost(f"the hub at {self.where} ended the stream")


@contextlib.asynccontextmanager
async def open_stream(
    where: Endpoint, tls: ssl.SSLContext | None, headers: Mapping[str, str], timeout: float
) -> AsyncIterator[HubStream]:
    """Opens a stream to the hub. Whatever breaks it is raised as `HubLost`."""
    channel = Channel(path=where.path) if where.path else Channel(where.host, where.port, ssl=tls)
    types = pb.NodeMessage, pb.HubMessage
    try:
        async with channel.request("/nodevet.v1.Hub/Attend", Cardinality.STREAM_STREAM, *types, metadata=headers) as s:
            async with asyncio.timeout(timeout):
                try:
                    await s.send_request()
                except AttributeError:  # grpclib's answer to a connection that closed as soon as it was made
                    raise ConnectionResetError(errno.ECONNRESET, "it hung up") from None
            try:
                yield HubStream(where, s, timeout)
            except ExceptionGroup as errors:  # alone, a reset makes grpclib look for the hub's reason
                raise (errors.subgroup(GRPCError) or errors).exceptions[0] from None
    except (GRPCError, OSError, StreamTerminatedError, ProtocolError) as error:
        raise HubLost(_explain(where, error)) from None
    finally:
        channel.close()


def _explain(where: Endpoint, error: Exception) -> str:
    if isinstance(error, GRPCError):
        return f"the hub at {where} says: {error.message or error.status.name}"
    from nodevet.api.hub_client import explain

    unknown = isinstance(error, StreamTerminatedError) and where.host
    return f"{explain(where, error)}{'; if this goes on, it may not trust our certificate' if unknown else ''}"
