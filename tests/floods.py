"""Rude clients of an agent or a hub that a test has started."""

import contextlib
import os
import select
import socket
import struct

import h2.connection
import pytest

NOBODY = 65534
CAPPED = ("prlimit", f"--data={400 << 20}")  # for `start(prefix=)`: a server that hoards dies, and not the machine
HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")


@contextlib.contextmanager
def connections(server):
    """Gives a function that connects to its socket and sends. Under root, the caller is an ordinary user."""
    with contextlib.ExitStack() as stack:

        def connect(data=b""):
            connection, user = stack.enter_context(socket.socket(socket.AF_UNIX)), os.geteuid()
            os.seteuid(user or NOBODY)
            try:
                connection.connect(str(server.socket))
            finally:
                os.seteuid(user)
            return sent(connection, data)

        yield connect


def sent(connection, data):
    connection.settimeout(20)
    with contextlib.suppress(OSError):  # it may hang up before we are done
        connection.sendall(data)
    return connection


def _client(path, count, more=()):
    client = h2.connection.H2Connection()
    client.initiate_connection()
    headers = [(":method", "POST"), (":scheme", "http"), (":authority", "x"), (":path", path), ("te", "trailers")]
    for stream in range(1, 2 * count, 2):
        client.send_headers(stream, [*headers, ("content-type", "application/grpc"), *more])
        yield client, stream


def calls(path, count=1, body=bytes(5), *, reset=False, headers=()):
    """A client's first bytes: it opens calls, and will never read."""
    data = b""
    for client, stream in _client(path, count, headers):
        client.reset_stream(stream) if reset else client.send_data(stream, body)
        data += client.data_to_send()
    return data


def grpc_status(connect, path, body=bytes(5)):
    """How one call ends."""
    [(client, stream)] = _client(path, 1)
    client.send_data(stream, body, end_stream=True)
    connection, heard = connect(client.data_to_send()), {}
    while b"grpc-status" not in heard:
        data = connection.recv(9999)
        assert data
        heard.update(header for event in client.receive_data(data) for header in getattr(event, "headers", ()))
    return int(heard[b"grpc-status"])


def announced(size):
    """The start of a gRPC message."""
    return struct.pack(">BI", 0, size)


def _frame(kind, stream, payload=b"", length=None):
    return (length or len(payload)).to_bytes(3, "big") + struct.pack(">BBI", kind, 0, stream) + payload


# What HTTP/2's flow control doesn't count, or counts at far less than it costs to keep.
HOARDS = {
    "a frame of 16 MiB": calls(HEALTH_WATCH) + _frame(0, 1, bytes(100_000), length=2**24 - 1),
    "headers with no end": calls(HEALTH_WATCH) + _frame(1, 3, bytes(16000)) + _frame(9, 3, bytes(16000)) * 6,
    "headers that unpack": calls(HEALTH_WATCH, headers=[("x-a", "b")] * 1500),
    "empty frames": calls(HEALTH_WATCH) + _frame(0, 1) * 2000,
    "a message byte by byte": calls(HEALTH_WATCH, body=announced(16000)) + _frame(0, 1, b"x") * 2000,
}


def hung_up(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLRDHUP)
    return len(poll.poll(0))
