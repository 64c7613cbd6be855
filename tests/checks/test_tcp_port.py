import os
import socket

import pytest
from machine import brief, make, run

from nodevet.errors import BadInput
from nodevet.host import Hung, socket_probes, sockets


@pytest.fixture
def server():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield server


def test_a_port_refuses_until_it_listens(server):
    port = server.getsockname()[1]
    check = make("tcp_port", host="127.0.0.1", port=port)
    [finding] = run(check)
    assert (finding.message, finding.shared) == (f"cannot connect to 127.0.0.1:{port}: Connection refused", False)
    server.listen()
    assert brief(run(check)) == [f"pass tcp:127.0.0.1:{port}"]
    with server.accept()[0] as connection:
        assert connection.recv(1) == b""


def test_a_port_that_never_answers_fails(server):
    server.listen(0)
    with socket.create_connection(server.getsockname()):  # fills the queue
        [finding] = run(make("tcp_port", host="127.0.0.1", port=server.getsockname()[1], timeout="2s"))
    assert (finding.outcome, finding.code) == ("fail", "port-unreachable")


def test_any_address_of_a_name_will_do(server, monkeypatch):
    server.listen()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        addresses = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", each.getsockname()) for each in (closed, server)]
        monkeypatch.setattr("_socket.getaddrinfo", lambda *_: addresses)
        assert socket_probes.find_connect_problem(b"licences", 1, 5) is None


def test_a_name_that_does_not_resolve(monkeypatch):
    def refuse(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("_socket.getaddrinfo", refuse)
    assert socket_probes.find_connect_problem(b"licences", 1, 5) == "cannot resolve the name: Name or service not known"


@pytest.mark.parametrize(
    ("host", "shared"),
    [("licences.example", True), ("192.0.2.1", True), ("localhost", False), ("[::1]", False), (os.uname()[1], False)],
)
def test_a_hang_fails_and_another_host_is_shared(monkeypatch, host, shared):
    async def hang(*_):
        raise Hung("")

    monkeypatch.setattr(sockets, "find_connect_problem", hang)
    [finding] = run(make("tcp_port", host=host, port=27000))
    assert (finding.outcome, finding.shared) == ("fail", shared)


@pytest.mark.parametrize("options", [{"port": 0}, {"port": 65536}, {"host": "licences:1", "port": 1}])
def test_bad_options(options):
    with pytest.raises(BadInput, match=f"{next(iter(options))}: must be"):
        make("tcp_port", **options)
