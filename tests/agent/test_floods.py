"""A greedy or slow client costs itself, and nobody else."""

import os

import grpc
import pytest
from agents import until
from floods import CAPPED, HOARDS, announced, as_root, calls, connections, grpc_status, hung_up

from nodevet.agent.server.connections import BUDGET
from nodevet.api.v1 import agent_pb2 as pb

AGENT = "/nodevet.v1.Agent"


@pytest.fixture
def connect(agent):
    with connections(agent) as connect:
        yield connect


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
    agent.start(prefix=CAPPED)
    data = calls(f"{AGENT}/WatchVerdicts", 90, reset=reset)
    flood = [connect(data) for _ in range(30)]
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
    agent.start(prefix=CAPPED)
    assert grpc_status(connect, f"{AGENT}/Report", announced(2**31)) == 8  # RESOURCE_EXHAUSTED


def test_a_bad_gate_request_gets_status_2(agent, connect):
    agent.start()
    for line in (b"NODEVET/2 gate\n", b"NODEVET/1 gate what\n", b"N" * 5000, b"N\xff\x00\n"):
        assert connect(line).recv(999).startswith(b"2 ")


def test_garbage_and_what_would_pile_up_are_dropped(agent, connect):
    agent.start(prefix=CAPPED)
    for name, data in {"HTTP/1": b"GET / HTTP/1.1\r\n\r\n" * 9, **HOARDS}.items():
        connection = connect(data)
        until(lambda: hung_up([connection]), f"a hang-up after {name}", 10)  # noqa: B023
    assert agent.verdict().state == "healthy"


@as_root
def test_every_call_is_refused_to_an_ordinary_user_unless_it_only_asks(agent, connect):
    deep = agent.switch("diag", groups=["deep"])
    agent.start()
    asking = {"GetVerdict", "RunChecks", "WatchVerdicts", "WatchEvents", "GetHistory", "GetBlame", "GetLabels"}
    asking.add("GetMeasurements")
    for method in set(pb.DESCRIPTOR.services_by_name["Agent"].methods_by_name) - asking:
        assert grpc_status(connect, f"{AGENT}/{method}") == 7, method  # PERMISSION_DENIED
    for request in (pb.RunChecksRequest(checks=["diag"]), pb.RunChecksRequest(groups=["prolog", "DEEP"])):
        body = announced(request.ByteSize()) + request.SerializeToString()
        assert grpc_status(connect, f"{AGENT}/RunChecks", body) == 7
    for verb in (b"gate", b"wait", b"blame since=1", b"job status=1"):
        assert connect(b"NODEVET/1 %b group=prolog,deep\n" % verb).recv(999).startswith(b"3 only an operator")
    assert connect(b"NODEVET/1 job job=7 status=1 uid=0\n").recv(999) == b"0 noted\n"
    assert [event.user for event in agent.events("job")] == ["uid 65534"]
    assert deep.runs == 0
