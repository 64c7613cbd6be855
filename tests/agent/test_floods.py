"""A greedy or slow client costs itself, and nobody else."""

import contextlib
import os
import select
import socket
import struct

import grpc
import h2.connection
import pytest
from agents import until

from nodevet.agent.server.connections import BUDGET


@pytest.fixture
def connect(agent):
    with contextlib.ExitStack() as stack:

        def connect(data=b""):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(agent.socket))
            connection.settimeout(20)
            connection.sendall(data)
            return connection

        yield connect


def calls(method, count, body=bytes(5), reset=False):
    """A client's first bytes: it opens calls, and will never read."""
    client = h2.connection.H2Connection()
    client.initiate_connection()
    headers = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": f"/nodevet.v1.Agent/{method}"}
    for stream in range(1, 2 * count, 2):
        client.send_headers(stream, [*headers.items(), ("te", "trailers"), ("content-type", "application/grpc")])
        if reset:
            client.reset_stream(stream)
        else:
            client.send_data(stream, body)
    return client.data_to_send()


def hung_up(connections):
    poll = select.poll()
    for connection in connections:
        poll.register(connection, select.POLLRDHUP)
    return len(poll.poll(0))


def test_idle_connections_shut_out_neither_a_gate_nor_a_watcher(agent, connect):
    verdicts = agent.start().client.watch()
    next(verdicts)
    flood = [connect() for _ in range(BUDGET + 200)]
    assert agent.cli("gate").returncode == 0
    assert hung_up(flood) >= 200
    assert len(os.listdir(f"/proc/{agent.process.pid}/fd")) < BUDGET + 50
    agent.client.report("broken")
    assert next(verdicts).state == "unhealthy"


@pytest.mark.parametrize("reset", [False, True])
def test_a_flood_of_calls_is_cut_back(agent, connect, reset):
    agent.start()
    flood = [connect(calls("WatchVerdicts", 90, reset=reset)) for _ in range(30)]
    until(lambda: hung_up(flood) >= 30 - BUDGET // 60)
    assert agent.cli("gate").returncode == 0
    assert agent.verdict().state == "healthy"


def test_a_reader_that_stalls_holds_nobody_up_and_misses_no_event(agent):
    small = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(f"unix://{agent.start().socket}", small) as channel:
        events = channel.unary_stream("/nodevet.v1.Agent/WatchEvents")(b"")
        events.initial_metadata()
        for n in range(100):
            agent.client.report(f"report {n} " + "x" * 300)
        assert all(f"report {n} ".encode() in next(events) for n in range(100))


def test_a_huge_message_is_refused_from_its_length(agent, connect):
    agent.start()
    connection, heard = connect(calls("Report", 1, struct.pack(">BI", 0, 2**31))), []
    client = h2.connection.H2Connection()
    client.initiate_connection()
    client.send_headers(1, [(":method", "POST"), (":scheme", "http"), (":authority", "x"), (":path", "/")])
    while (b"grpc-status", b"8") not in heard:
        data = connection.recv(9999)
        assert data
        heard += [header for event in client.receive_data(data) for header in getattr(event, "headers", ())]


@pytest.mark.parametrize("line", [b"NODEVET/2 gate\n", b"NODEVET/1 gate what\n", b"N" * 5000, b"N\xff\x00\n"])
def test_a_bad_gate_request_gets_status_2(agent, connect, line):
    agent.start()
    assert connect(line).recv(999).startswith(b"2 ")


def test_garbage_is_dropped(agent, connect):
    agent.start()
    garbage = [connect(b"GET / HTTP/1.1\r\n\r\n" * 9), connect(calls("GetVerdict", 0) + b"\xff" * 999 + bytes(20000))]
    until(lambda: hung_up(garbage))
    assert agent.verdict().state == "healthy"
