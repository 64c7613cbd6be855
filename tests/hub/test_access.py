"""Who may do what, over TLS and on the socket."""

import json
import os
import socket
import ssl
import subprocess
import sys

import grpc
import pytest
from agents import nodevet, until
from hubs import Node
from processes import free_port

from nodevet.api.v1 import hub_pb2


@pytest.fixture
def keys(lite_hub):
    folder = lite_hub.folder / "keys"
    names = "--hub", "localhost,127.0.0.1", "--nodes", "GPU[1-2]", "--operator", "ops", "--reader", "wall"
    assert nodevet("hub", "credentials", folder, *names).returncode == 0
    lite_hub.tcp = f"localhost:{free_port()}"
    lite_hub.start(listen=lite_hub.tcp.replace("localhost", "127.0.0.1"), credentials=folder / "hub")
    return folder


def over_tcp(hub, keys, token, *args):
    given = ("--token-file", keys / f"tokens/{token}.token") if token else ()
    return nodevet("fleet", *args, "--endpoint", hub.tcp, "--tls-ca", keys / "ca.crt", *given)


def tls(keys, node=None):
    pem = node and (keys / f"nodes/{node}.pem").read_bytes()
    return grpc.ssl_channel_credentials((keys / "ca.crt").read_bytes(), pem, pem)


def test_a_node_speaks_only_for_itself(lite_hub, keys, new_agent):
    honest, liar = new_agent(), new_agent()
    for agent, name, cert in ((honest, "gpu1", "{node}"), (liar, "gpu3", "gpu2")):
        lite_hub.enrol(agent, name).tables["fleet"] |= {"endpoint": lite_hub.tcp, "ca": keys / "ca.crt"}
        agent.tables["fleet"]["cert"] = keys / f"nodes/{cert}.pem"
        agent.start()
    assert "of gpu2 may not speak for gpu3" in until(lambda: liar.events("hub-trouble"), "a refusal")[0].message
    assert "may not speak for gpu3" in nodevet("doctor", "--config", liar.config).stdout
    assert "lets us speak for gpu1" in nodevet("doctor", "--config", honest.config).stdout
    lite_hub.shows(gpu1="healthy")
    assert list(lite_hub.states()) == ["gpu1"]
    for token in ("", (keys / "tokens/ops.token").read_text().strip()):
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            Node("gpu2", lite_hub.tcp, credentials=tls(keys), token=token)

    assert nodevet("hub", "credentials", keys, "--fleet-token").returncode == 0
    del liar.tables["fleet"]["cert"]
    liar.tables["fleet"]["token_file"] = keys / "tokens/fleet.token"
    liar.reload()
    lite_hub.shows(gpu1="healthy", gpu3="healthy")
    assert "can't read the fleet" in over_tcp(lite_hub, keys, "fleet", "status").stderr


def test_people_need_a_token_of_the_right_kind(lite_hub, keys):
    token = keys / "tokens/wall.token"
    token.write_text(f"\ufeff {token.read_text().strip()} \r\n")
    tries = [("", "status"), ("wall", "status"), ("wall", "pause"), ("ops", "pause")]
    assert [over_tcp(lite_hub, keys, *each).returncode for each in tries] == [3, 0, 3, 0]
    assert lite_hub.status().brake.paused.by == "ops"
    refused = over_tcp(lite_hub, keys, "wall", "test", "@all")
    assert (refused.returncode, "operator" in refused.stderr) == (3, True)
    (keys / "hub/tokens").write_text("")
    assert "does not know this token" in over_tcp(lite_hub, keys, "ops", "resume").stderr
    assert "not trusted" in nodevet("fleet", "status", "--endpoint", lite_hub.tcp).stderr


def test_grpc_gives_readers_the_fleet_and_its_history(lite_hub, keys):
    lite_hub.node("gpu1", labels={"a": "b"}).record({"type": "action", "code": "started"})
    token = [("authorization", f"Bearer {(keys / 'tokens/wall.token').read_text().strip()}")]
    with grpc.secure_channel(lite_hub.tcp, tls(keys, "gpu2"), [("grpc.enable_http_proxy", 0)]) as channel:
        fleet = channel.unary_stream("/nodevet.v1.Hub/GetFleet", None, hub_pb2.FleetNode.FromString)
        history = channel.unary_stream("/nodevet.v1.Hub/GetFleetHistory", None, hub_pb2.FleetEvent.FromString)
        assert [(n.verdict.node, n.verdict.state, n.labels["a"]) for n in fleet(b"", metadata=token)] == [
            ("gpu1", "healthy", "b")
        ]
        assert [(each.node, each.event.code) for each in history(b"", metadata=token)] == [("gpu1", "started")]
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            list(fleet(b""))


def exchange(link, request):
    with link:
        link.sendall(request)
        return link.makefile("rb").read()


def test_bad_requests_are_refused_in_words(lite_hub, keys):
    def post(body, more=""):
        (link := socket.socket(socket.AF_UNIX)).connect(str(lite_hub.socket))
        head = f"POST /api/v1/pause HTTP/1.0\r\n{more}Content-Length: {len(body)}\r\n\r\n"
        head, _, answer = exchange(link, head.encode() + body).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(answer)["error"]

    assert post(b"{}", "Origin: https://example.org\r\n") == (403, "web pages may not change the fleet")
    assert post(b"{}", "Host: example.org:8080\r\n")[0] == 403
    assert post(b'{"reasn": ""}') == (400, "the request's JSON is wrong: Object contains unknown field `reasn`")
    assert post(b" " * ((1 << 20) + 1)) == (400, "a request may have at most 1 MiB")
    address = "127.0.0.1", int(lite_hub.tcp.partition(":")[2])
    assert b"counts" not in exchange(socket.create_connection(address), b"GET /api/v1/status HTTP/1.0\r\n\r\n")
    context = ssl.create_default_context(cafile=keys / "ca.crt")
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    assert b" 400 " in exchange(
        context.wrap_socket(socket.create_connection(address), server_hostname="localhost"), b"?\r\n\r\n"
    )
    assert not lite_hub.status().brake.paused


@pytest.mark.skipif(os.geteuid(), reason="needs root, to be another user")
def test_on_the_socket_other_users_may_only_read(lite_hub):
    script = f"""
import os, encodings.idna, grpc
from hubs import Hub
from pathlib import Path
hub = Hub(Path({str(lite_hub.start().folder)!r}))
os.setuid(65534)
print(hub.states())
for attempt in (lambda: hub.command("pause"), lambda: hub.node("gpu1")):
    try:
        attempt()
    except Exception as error:
        print(error)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env).stdout
    assert said.startswith("{}\nonly an operator may change the fleet")
    assert "uid 65534 may not speak for gpu1" in said
