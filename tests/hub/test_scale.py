"""What lets one hub hold a large fleet, and the simulated fleet with which benchmarks/hub.py measures that."""

import asyncio
import importlib.util
import math
import socket
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from google.protobuf import json_format

from nodevet.agent.fleet.messages import encode_measurements
from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import FleetOptions
from nodevet.api.protobuf import from_message
from nodevet.api.v1 import agent_pb2
from nodevet.api.wire import from_fields
from nodevet.hub import event_loop
from nodevet.hub.sharing import share_pairs, share_verdict
from nodevet.model import CheckResult, Gpu, Outcome, State, Verdict


@pytest.fixture
def crowd():
    spec = importlib.util.spec_from_file_location("crowd", Path(__file__).parents[2] / "benchmarks/crowd.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_benchmarks_nodes_still_fit_the_link(lite_hub, crowd):
    hub = lite_hub.start()

    async def wait_for(condition, nodes):
        async with asyncio.timeout(60):
            while not condition():
                for task in (node.task for node in nodes if node.task.done()):
                    task.result()
                await asyncio.sleep(0.05)

    async def run():
        options = FleetOptions(endpoint=(Endpoint(str(hub.socket)),), heartbeat=0.1)
        nodes = [crowd.Node(number, options) for number in range(3)]
        for node in nodes:
            node.start()
        await wait_for(lambda: all(node.link.measurements_stored for node in nodes), nodes)
        norms = await nodes[0].measure_again()
        assert sum(norm.count for norm in norms.values()) == 3 * 104
        nodes[1].fail()
        await wait_for(lambda: hub.events("opened", node="gpu00001"), nodes)
        latest = nodes[0].measurements.latest()
        assert crowd.encode_quickly(latest) == encode_measurements(latest)

    asyncio.run(run())
    shown = hub.status().nodes[1]
    assert (shown.state, len(shown.gpus), len(shown.checks), len(shown.labels)) == ("unhealthy", 8, 15, 21)


def test_equal_parts_are_held_once_and_others_stay_apart():
    first, same, other = (
        share_pairs(pairs.items()) for pairs in ({"a": "1", "b": ""}, {"b": "", "a": "1"}, {"a": "2"})
    )
    assert (first is same, first, other) == (True, {"a": "1", "b": ""}, {"a": "2"})

    def verdict(took):
        checks = CheckResult("disk", Outcome.PASS, 0.4), CheckResult("long", Outcome.WARN, took, "x" * 2000)
        return Verdict(node="n", state=State.HEALTHY, checks=checks, gpus=(Gpu("gpu:0", State.HEALTHY, "u", 0, "p"),))

    one, two = share_verdict(verdict(1.0)), share_verdict(verdict(2.0))
    assert (one, two, one.checks[0] is two.checks[0]) == (verdict(1.0), verdict(2.0), True)


def test_a_message_is_read_as_protobufs_own_json_would_be():
    until = datetime(2027, 1, 1, 2, 3, 4, 5000, UTC)
    message = agent_pb2.Verdict(node="n", state="newer", remedy="none", would_be="unhealthy", waiting_for=["a"])
    message.gpus.add(subject="gpu:0", state="healthy", index=0, aliases=["b"])
    message.gpus.add(subject="gpu:1", state="healthy")
    message.checks.add(name="c", outcome="pass", duration_ms=math.inf)
    message.maintenance.until.FromDatetime(until)
    fields = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    verdict = from_message(message, Verdict)
    assert verdict == from_fields(fields, Verdict)
    assert (verdict.state, [gpu.index for gpu in verdict.gpus], verdict.maintenance.until) == (
        "pending",
        [0, None],
        until,
    )


def test_the_loop_naps_only_with_many_connections_and_misses_nothing(monkeypatch):
    naps = []
    monkeypatch.setattr(time, "sleep", naps.append)

    async def echo():
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            loop.call_later(0.1, theirs.send, b"x")
            return await loop.sock_recv(ours, 1)

    with asyncio.Runner(loop_factory=event_loop.new_event_loop) as runner:
        assert (runner.run(echo()), naps) == (b"x", [])
        monkeypatch.setattr(event_loop, "FEW", 0)
        while not naps:  # on a busy machine the timer may be due before the loop is idle
            assert runner.run(echo()) == b"x"
        assert max(naps) <= event_loop.LONGEST_NAP
