"""grpclib with limits. All our use of its private parts, and of h2's, is in this file."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream
from h2.exceptions import ProtocolError

from nodevet.errors import BadInput, NoAnswer, NotPermitted
from nodevet.runtime.rate_limit import TokenBucket

MAX_MESSAGE = 16 * 1024
REQUEST_TIMEOUT = 10.0
_WINDOW = 65535  # HTTP/2's least; it bounds what a client can send that we haven't read
MAX_HEADERS = 8192  # bytes, unpacked
MAX_UNFINISHED = 80 * 1024  # bytes that complete nothing; a window's worth may still come for a call that we refused
MAX_UNREAD = 512  # frames
_CLOSED_CALLS = 256  # that h2 remembers; its own 65,536 take megabytes for each connection
_Call = Callable[[Stream[Any, Any]], Awaitable[None]]
_STATUS = {BadInput: Status.INVALID_ARGUMENT, NotPermitted: Status.PERMISSION_DENIED, NoAnswer: Status.UNAVAILABLE}


class Service:
    """A gRPC service. It has a method for each call of `descriptor`, which returns or yields the replies."""

    descriptor: ServiceDescriptor

    def __mapping__(self) -> dict[str, Handler]:
        return {
            f"/{self.descriptor.full_name}/{method.name}": Handler(
                _serve(getattr(self, method.name)),
                Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY,
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for method in self.descriptor.methods
        }


def _serve(method: Callable[[Any], Any]) -> _Call:
    async def call(stream: Stream[Any, Any]) -> None:
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                request = await stream.recv_message()
        except TimeoutError:
            request = None
        if request is None:
            raise GRPCError(Status.INVALID_ARGUMENT, "the call came with no request")
        with grpc_errors():
            answer = method(request)
            await stream.send_initial_metadata()  # shows a client that we are alive, and that its stream has begun
            if isinstance(answer, AsyncIterator):
                async for reply in answer:
                    await stream.send_message(reply)
                    await asyncio.sleep(0)  # a long history must not hold up other callers
            else:
                await stream.send_message(await answer)

    return call


@contextlib.contextmanager
def grpc_errors() -> Iterator[None]:
    try:
        yield
    except (BadInput, NotPermitted, NoAnswer) as error:
        raise GRPCError(next(_STATUS[kind] for kind in _STATUS if isinstance(error, kind)), str(error)) from None


def _bounded(call: _Call, limit: int) -> _Call:
    """Limits the size of a call's requests. grpclib would read a message of any size."""

    async def bounded(stream: Stream[Any, Any]) -> None:
        receive = stream._stream.recv_data

        async def receive_bounded(size: int) -> bytes:
            if size > limit:
                raise GRPCError(Status.RESOURCE_EXHAUSTED, f"a request may have at most {limit} bytes")
            return await receive(size)

        stream._stream.recv_data = receive_bounded  # type: ignore[method-assign]
        try:
            await call(stream)
        except (DecodeError, NotImplementedError):
            raise GRPCError(Status.INVALID_ARGUMENT, "the request is malformed or compressed") from None
        finally:
            del stream._stream.recv_data  # a reference cycle would keep the stream's buffers

    return bounded


class Grpc:
    def __init__(self, services: Collection[Any], limit: int = MAX_MESSAGE) -> None:
        # `limit` is for our own services. Health and reflection answer anybody, and need little.
        ours = {path for service in services if isinstance(service, Service) for path in service.__mapping__()}
        config = Configuration(http2_connection_window_size=_WINDOW, http2_stream_window_size=_WINDOW)
        self._server = Server(services, config=config)
        for path, handler in self._server._mapping.items():
            bounded = _bounded(handler.func, limit if path in ours else MAX_MESSAGE)
            self._server._mapping[path] = handler._replace(func=bounded)
        # grpclib logs each call that a client gets wrong or abandons, so only one error a minute is let through.
        errors = TokenBucket(1, 60)
        logging.getLogger("grpclib.server").addFilter(
            lambda record: record.levelno >= logging.ERROR and errors.try_take(time.monotonic())
        )

    def protocol(self) -> asyncio.Protocol:
        plain = self._server._protocol_factory()
        self._server._handlers.clear()  # it would go through them all for every tenth connection; we never close it
        return _BoundedH2Protocol(plain.handler, plain.config, plain.h2_config)


class _BoundedH2Protocol(H2Protocol):
    """HTTP/2 with limits on what flow control does not count: headers, unfinished frames and many tiny frames."""

    _unfinished = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        h2 = self.connection._connection
        h2.decoder.max_header_list_size = MAX_HEADERS
        h2._closed_streams._size_limit = _CLOSED_CALLS  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        """Handles the bytes, and raises if the connection is to be dropped."""
        try:
            events = self.connection.feed(data)
        except ProtocolError:
            self.processor.close("Protocol error")
            return
        self.connection.flush()
        for event in events:
            self.processor.process(event)
        self.connection.flush()
        self._unfinished = 0 if events else self._unfinished + len(data)
        buffers = (stream.buffer for stream in self.processor.streams.values())
        unread = sum(buffer._unacked.qsize() + len(buffer._acked) for buffer in buffers)
        if self._unfinished > MAX_UNFINISHED or unread > MAX_UNREAD:
            raise ProtocolError("too much is piling up")


def open_calls(protocol: asyncio.Protocol) -> int:
    if isinstance(protocol, H2Protocol):
        return len(protocol.processor.streams) if hasattr(protocol, "processor") else 0
    return int(getattr(protocol, "calls", 0))
