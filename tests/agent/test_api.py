"""`nodevet.v1`, through our client and through grpcio as a foreign one."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime

import grpc
import msgspec
import pytest
import trustme
from agents import nodevet
from guards import own_process_table
from processes import free_port
from prometheus_client.parser import text_string_to_metric_families

from nodevet import model
from nodevet.api.client import BadInput, Client, NotPermitted, TimedOut, Tls, Unreachable
from nodevet.api.v1 import agent_pb2 as pb

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be other users")


def as_user(agent, *args, groups=()):
    """The command line as another user. It is loaded first, since that user may not be able to read it."""
    program = f"""
import os, difflib, importlib, _strptime, nodevet.cli.app as app, nodevet.cli.fast_gate, nodevet.api.client, nodevet.cli
[importlib.import_module("nodevet.cli." + name) for name in app.COMMANDS]
os.setgroups({list(groups)}); os.setgid(54321); os.setuid(54321)
nodevet.cli.main()"""
    command = [sys.executable, "-c", program, *args, "--endpoint", agent.socket]
    return subprocess.run(command, capture_output=True, text=True, cwd="/")


@pytest.mark.parametrize("name", ["Verdict", "Fault", "CheckResult", "Gpu", "Event"])
def test_the_protocol_has_every_field_of_the_json(name):
    assert set(getattr(pb, name).DESCRIPTOR.fields_by_name) == {
        f.name for f in msgspec.structs.fields(getattr(model, name))
    }


def test_a_foreign_client(agent):
    agent.switch().fail()
    with grpc.insecure_channel(f"unix://{agent.start().socket}") as channel:
        get = channel.unary_unary("/nodevet.v1.Agent/GetVerdict", response_deserializer=pb.Verdict.FromString)
        assert get(b"").faults[0].code == "script-failed"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # SERVING
        for request, code in [(b"\xff\xff", "INVALID_ARGUMENT"), (bytes(1 << 20), "RESOURCE_EXHAUSTED")]:
            with pytest.raises(grpc.RpcError) as refused:
                get(request)
            assert refused.value.code().name == code
        assert get(b"").state == "unhealthy"


def test_running_checks_and_groups(agent):
    own_process_table(agent)
    switches = [agent.switch("a"), agent.switch("b", groups=["fabric"]), agent.switch("c", groups=["deep", "fabric"])]
    agent.start()
    for request, ran in [
        ({}, "ab"),
        ({"checks": ["a"]}, "a"),
        ({"groups": ["fabric"]}, "b"),
        ({"groups": ["prolog"]}, "ab"),
        ({"groups": ["deep"]}, "c"),
        ({"groups": ["gpu"]}, ""),
    ]:
        before = [switch.runs for switch in switches]
        agent.client.run(**request)
        assert "".join(name for name, s, runs in zip("abc", switches, before, strict=True) if s.runs > runs) == ran
    with pytest.raises(BadInput, match="did you mean 'fabric'"):
        agent.client.run(groups=["fabrik"])


def test_the_verdict_stream_begins_with_the_current_one_and_tells_only_changes(agent):
    switch = agent.switch()
    verdicts = agent.start().client.watch()
    assert next(verdicts).state == "healthy"
    agent.client.run()
    switch.fail()
    agent.client.run()
    assert next(verdicts).state == "unhealthy"
    agent.stop()
    with pytest.raises(Unreachable):
        next(verdicts)


def test_the_event_stream_has_no_gap_across_a_kill(agent):
    events = agent.start().client.events(0)
    agent.client.report("seen", code="seen", remedy=model.Remedy.REBOOT)
    last = next(event for event in events if event.code == "seen")
    assert last.remedy == "reboot"
    for n in range(60):
        agent.client.report("missed", code=f"missed-{n}")
    agent.stop(signal.SIGKILL)
    events = agent.start().client.events(last.id)
    agent.client.report("live", code="live")
    caught_up = list(itertools.islice(events, 62))
    assert [event.code for event in caught_up] == [*(f"missed-{n}" for n in range(60)), "started", "live"]
    assert [event.id for event in caught_up] == list(range(last.id + 1, last.id + 63))


def test_a_cursor_whose_events_are_gone_is_told_so(agent):
    agent.options["history_events"] = 10
    cursor = agent.start().events()[-1].id
    for n in range(20):
        agent.client.report("x", code=f"c{n}")
    agent.stop()
    agent.start()
    for lost in (cursor, cursor * 2):
        gap, first = itertools.islice(agent.client.events(lost), 2)
        assert (gap.type, gap.id + 1, first.code) == ("gap", first.id, "c11")


def test_history_by_time_range(agent):
    agent.start()
    times = [agent.client.report("x", code=code).events[0].time for code in "abc"]
    assert [event.code for event in agent.client.history(times[1])] == ["b", "c"]
    assert [event.code for event in agent.client.history(times[0], times[1])] == ["a", "b"]
    assert list(agent.client.history(until=datetime(2000, 1, 1, tzinfo=UTC))) == []


def test_the_client_tells_unreachable_from_timed_out_and_works_inside_an_event_loop(agent):
    with pytest.raises(Unreachable, match="no agent listens"):
        agent.verdict()
    agent.start()

    async def in_a_notebook():
        return agent.verdict().state

    assert asyncio.run(in_a_notebook()) == "healthy"
    agent.process.send_signal(signal.SIGSTOP)
    with Client(agent.socket, timeout=0.3) as client:
        for call in (client.verdict, client.run, lambda: next(client.watch())):
            with pytest.raises(TimedOut):
                call()


@as_root
def test_anyone_may_ask_but_only_an_operator_may_change(agent):
    agent.options["operator_group"] = 4242
    agent.switch().does("echo broken; echo a secret; exit 1")
    diag = agent.switch("diag", groups=["deep"])
    assert "a secret" in agent.start().verdict().faults[0].evidence
    asked = as_user(agent, "status", "--json")
    assert json.loads(asked.stdout)["state"] == "unhealthy" and "secret" not in asked.stdout
    assert as_user(agent, "gate", "--fresh").returncode == 1
    for args in (
        "report x",
        "maintenance --for 1h",
        "bundle -o /tmp/none",
        "clear --all",
        "silence probe --for 1h",
        "gate --group deep",
        "gate --group Deep --json",
    ):
        refused = as_user(agent, *args.split())
        assert refused.returncode == 3 and "only an operator" in refused.stderr, refused
    assert diag.runs == 0 and len(agent.verdict().faults) == 1
    assert as_user(agent, "clear", "--all", groups=[4242]).returncode == 0
    assert agent.events("cleared")[0].by == "uid 54321"


def test_tcp_needs_a_certificate_and_operators_are_named(agent):
    def issue(signer, name):
        pem = agent.folder / f"{name}.pem"
        signer.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(pem)
        return Tls(agent.folder / "ca.pem", pem, pem)

    authority, address = trustme.CA(), f"127.0.0.1:{free_port()}"
    authority.cert_pem.write_to_path(agent.folder / "ca.pem")
    ours = issue(authority, "127.0.0.1")
    agent.options["listen"] = address
    agent.tables["tls"] = {"ca": ours.ca, "cert": ours.cert, "key": ours.key, "operators": ["admin"]}
    agent.start()
    with Client(address, tls=issue(authority, "reader")) as client:
        assert client.verdict().state == "healthy"
        with pytest.raises(NotPermitted):
            client.report("x")
    with Client(address, tls=issue(authority, "admin")) as client:
        assert client.report("x").events[0].by == "certificate admin"
    with Client(address, tls=issue(trustme.CA(), "admin")) as client, pytest.raises((NotPermitted, Unreachable)):
        client.verdict()
    anonymous = grpc.ssl_channel_credentials(ours.ca.read_bytes())
    for channel in (grpc.insecure_channel(address), grpc.secure_channel(address, anonymous)):
        with channel, pytest.raises(grpc.RpcError):
            channel.unary_unary("/nodevet.v1.Agent/GetVerdict")(b"", timeout=5)
    assert nodevet("gate", "--endpoint", address, "--config", agent.config).returncode == 1
    assert nodevet("gate", "--endpoint", address).returncode == 2


def test_metrics_keep_foreign_text_as_text(agent):
    agent.tables["metrics"] = {"endpoint": (address := f"127.0.0.1:{free_port()}")}
    agent.switch().finds({"outcome": "fail", "subject": (hostile := 'x"} 1 \\ {')})
    agent.start()
    text = urllib.request.urlopen(f"http://{address}/metrics").read().decode()
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert families["nodevet_may_start"][0].value == 0
    assert [sample.labels["state"] for sample in families["nodevet_state"] if sample.value] == ["unhealthy"]
    assert families["nodevet_fault"][0].labels["subject"] == hostile


def test_a_stream_begins_when_it_is_asked_for_and_notices_a_frozen_agent(agent):
    with Client(agent.start().socket, timeout=3) as client:
        events = client.events()
        agent.client.report("early", code="early")
        assert next(events).code == "early"
        agent.process.send_signal(signal.SIGSTOP)
        with pytest.raises(Unreachable):
            next(events)


def test_the_client_works_after_a_fork(agent):
    program = "import os, sys; from nodevet.api.client import Client; c = Client(sys.argv[1]); c.verdict(); "
    program += "os.wait() if os.fork() else print(c.verdict().state)"
    assert subprocess.check_output([sys.executable, "-c", program, agent.start().socket], timeout=60) == b"healthy\n"


def test_on_the_guests_socket_not_even_the_agents_user_is_an_operator(agent):
    agent.options["guest_endpoint"] = path = agent.folder / "guests/agent.sock"
    agent.start()
    with Client(path) as guest:
        assert guest.verdict().state == "healthy"
        with pytest.raises(NotPermitted, match="guest_endpoint"):
            guest.report("let me out")
