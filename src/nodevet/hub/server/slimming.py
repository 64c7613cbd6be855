"""Takes about half off the memory that asyncio, h2 and grpclib hold for an agent's stream. Their behaviour is the same.

It uses their private parts, as api/serving/grpc.py does. Only the hub has enough connections to need it.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from grpclib.protocol import H2Protocol
from grpclib.server import Stream

TLS_BUFFER = 2048  # bytes read at once. OpenSSL keeps a buffer of this size for each connection
_TLS_BUFFER = memoryview(bytearray(TLS_BUFFER))  # shared: asyncio empties it before the event loop goes on
_FUNCTIONS: dict[type, dict[type, Callable[..., Any]]] = {}


class _ShortQueue(list[Any]):
    """Stands in for a deque that holds few items. An empty deque takes 760 bytes, and a connection has 27."""

    __slots__ = ()

    def popleft(self) -> Any:
        return self.pop(0)

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)


class _Methods:
    """Stands in for a dict of an object's methods by type, and binds each only when it is asked for."""

    __slots__ = "_functions", "_owner"

    def __init__(self, owner: object, methods: Mapping[type, Any]) -> None:
        if type(owner) not in _FUNCTIONS:
            _FUNCTIONS[type(owner)] = {kind: method.__func__ for kind, method in methods.items()}
        self._functions = _FUNCTIONS[type(owner)]
        self._owner = owner

    def __getitem__(self, kind: type) -> Any:
        return self._functions[kind].__get__(self._owner)


def slim_down(stream: Stream[Any, Any], protocol: asyncio.Protocol | None) -> None:
    """Call this once a call has begun that will last."""
    if not isinstance(protocol, H2Protocol) or protocol.connection.is_closing():
        return
    call, connection, processor = stream._stream, protocol.connection, protocol.processor
    h2: Any = connection._connection
    queue: Any = call.buffer._unacked
    events = connection.write_ready, connection.stream_close_waiter, queue._finished
    for event in (*events, call.window_updated, call.headers_received, call.trailers_received):
        _shorten(event, "_waiters")
    _shorten(queue, "_queue", "_getters", "_putters")
    _shorten(call.buffer, "_acked")
    for coder in (h2.encoder, h2.decoder):
        _shorten(coder.header_table, "dynamic_entries")
    for settings in (h2.local_settings._settings, h2.remote_settings._settings):
        settings.update({code: _ShortQueue(values) for code, values in settings.items()})
    if isinstance(h2._frame_dispatch_table, dict):  # else an earlier call on this connection has done it
        h2._frame_dispatch_table = _Methods(h2, h2._frame_dispatch_table)
        processor.processors = _Methods(processor, processor.processors)  # type: ignore[assignment]
    _slim_tls(connection._transport)


def _slim_tls(transport: asyncio.Transport) -> None:
    if tls := getattr(transport, "_ssl_protocol", None):
        _shorten(tls, "_write_backlog")
        tls._ssl_buffer = _TLS_BUFFER.obj
        tls._ssl_buffer_view = _TLS_BUFFER
        tls._extra.update(peercert=None, cipher=None)  # the connection has read who it is


def _shorten(owner: object, *names: str) -> None:
    for name in names:
        if isinstance(items := getattr(owner, name, None), deque):
            setattr(owner, name, _ShortQueue(items))
