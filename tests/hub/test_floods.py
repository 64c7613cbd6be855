"""A greedy client costs itself, and not the fleet."""

import contextlib
import json
import socket
import ssl

import pytest
from agents import nodevet, until
from floods import (
    CAPPED,
    HEALTH_WATCH,
    HOARDS,
    announced,
    as_root,
    calls,
    connections,
    grpc_status,
    hung_up,
    sent,
)
from processes import free_port

from nodevet.hub.core import COMMANDS
from nodevet.hub.server.access import MAX_ANONYMOUS, MAX_PER_CLIENT


@pytest.fixture
def connect(lite_hub):
    with connections(lite_hub.start(prefix=CAPPED)) as connect:
        yield connect


def request(method, path, body=b""):
    return f"{method} {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def answer(connection):
    head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def changes():
    """Every request that changes the fleet."""
    for verb in (*COMMANDS, "leases/take", "leases/tag", "leases/end"):
        yield request("POST", f"/api/v1/{verb}", b"{}")
    yield request("POST", "/api/v1/leases/report", json.dumps({"pool": "a", "host": "gpu1"}).encode())


@as_root
def test_an_ordinary_user_changes_nothing_and_can_pile_nothing_up(lite_hub, connect):
    node = lite_hub.node("gpu1")
    before = lite_hub.events()
    assert {answer(connect(each))[0] for each in changes()} == {403}

    for name, data in HOARDS.items():
        connection = connect(data)
        until(lambda: hung_up([connection]), f"a hang-up after {name}", 10)  # noqa: B023
    assert grpc_status(connect, HEALTH_WATCH, announced(1 << 20)) == 8  # RESOURCE_EXHAUSTED
    assert grpc_status(connect, "/nodevet.v1.Hub/GetFleet", announced(2**31)) == 8

    idle = [connect() for _ in range(MAX_PER_CLIENT + 30)]
    until(lambda: hung_up(idle) >= 30, "idle connections to be cut back", 10)
    for reset in (False, True):
        data = calls(HEALTH_WATCH, 90, reset=reset)
        busy = [connect(data) for _ in range(10)]
        until(lambda: hung_up(busy) == 10, "calls to be cut back", 10)  # noqa: B023

    status, body = answer(connect(request("GET", "/api/v1/status?hosts=a[1-400]b[1-500]")))
    assert status == 400 and b"knows no node named a1b[1-" in body
    node.ask()
    assert lite_hub.events() == before and lite_hub.states() == {"gpu1": "healthy"}


def test_a_stranger_on_tcp_learns_nothing_and_holds_little(lite_hub):
    keys = lite_hub.folder / "keys"
    assert nodevet("hub", "credentials", keys, "--hub", "localhost").returncode == 0
    address = "127.0.0.1", free_port()
    lite_hub.start(prefix=CAPPED, listen=f"127.0.0.1:{address[1]}", credentials=keys / "hub")
    context = ssl.create_default_context(cafile=keys / "ca.crt")
    with contextlib.ExitStack() as stack:

        def connect(data):
            secure = context.wrap_socket(socket.create_connection(address), server_hostname="localhost")
            return sent(stack.enter_context(secure), data)

        views = [f"/api/v1/{view}" for view in ("status", "history", "leases", "lemons", "cliques", "welcome")]
        reads = [request("GET", path) for path in (*views, "/", "/nodes/a", "/page/news", "/page/news/a", "/metrics")]
        assert {answer(connect(each))[0] for each in (*reads, *changes())} == {401}
        for method in ("Attend", "GetFleet", "GetFleetHistory"):
            assert grpc_status(connect, f"/nodevet.v1.Hub/{method}") == 7  # PERMISSION_DENIED

        talker = connect(calls(HEALTH_WATCH, 4, announced(16001) + bytes(16000)))
        until(lambda: hung_up([talker]), "a hang-up after too many bytes", 5)
        newcomer, data = connect(b""), calls(HEALTH_WATCH, 99)
        flood = [connect(data) for _ in range(MAX_ANONYMOUS // 99 + 5)]
        until(lambda: hung_up(flood) >= 4, "calls to be cut back", 10)
        assert answer(sent(newcomer, request("GET", "/readyz"))) == (200, b"ready\n")
