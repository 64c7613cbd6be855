"""What a newer release sends is read, and keeps a safe meaning."""

import contextlib
import importlib
import json
import pkgutil
import socketserver
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import grpc
import msgspec
import pytest
from agents import nodevet, until
from msgspec import inspect

from nodevet import api, model
from nodevet.api import privacy, wire
from nodevet.api.client import Client, Unreachable, may_start
from nodevet.api.fleet import OperatorRequest, Verb
from nodevet.api.v1 import agent_pb2 as pb
from nodevet.api.v1 import hub_pb2
from nodevet.errors import BadInput
from nodevet.hub import serve  # noqa: F401  (it declares every record table)
from nodevet.hub.report.marks import MarkKind
from nodevet.hub.storage import RecordTable
from nodevet.notify.notice import Kind, TopicStatus

NEW = "from-the-future"
TIME = "2026-03-02T11:58:01Z"
UNKNOWN_FIELD = b"\xf8\x3e\x01"  # number 1007
# These have no safe value, so what holds an unknown one is not acted on.
REFUSED = {
    Verb,  # the agent answers the order with a problem
    Kind,  # a hub leaves a newer hub's topic unread; as any known kind, it would announce that the topic has ended
    TopicStatus,
    MarkKind,  # likewise a newer hub's record for the report, which any guess would falsify
}


def with_unknown_field(message):
    return type(message).FromString(message.SerializeToString() + UNKNOWN_FIELD)


def new_fault(**more):
    words = dict.fromkeys(("severity", "scope", "remedy", "clears_on"), NEW) | more
    return with_unknown_field(pb.Fault(check="x", subject="gpu:0000:3b:00", code="y", since={"seconds": 1}, **words))


def new_event(number, **more):
    return with_unknown_field(pb.Event(**{"id": number, "time": {"seconds": 1}, "type": NEW, "remedy": "none"} | more))


def enums_in(info):
    if isinstance(info, inspect.EnumType):
        yield info.cls
    elif isinstance(info, msgspec.Struct):  # a type's description, or a field's
        for part in msgspec.structs.astuple(info):
            yield from enums_in(part)
    elif isinstance(info, tuple):
        for part in info:
            yield from enums_in(part)


def test_every_enum_that_crosses_the_wire_has_a_safe_value():
    names = [each.name for each in pkgutil.iter_modules(api.__path__, "nodevet.api.")]
    ours = [each for name in names for each in vars(importlib.import_module(name)).values() if isinstance(each, type)]
    types = [each for each in ours if each.__module__ in names]
    types += [vars(model).get(name) for file in (pb, hub_pb2) for name in file.DESCRIPTOR.message_types_by_name]
    types += [table._kind for table in RecordTable.ALL.values()]
    found = {enum for kind in types for enum in enums_in(inspect.type_info(kind))}
    assert found == wire.SAFE.keys() | REFUSED, "give each new enum a safe value in nodevet.api.wire.SAFE"


@pytest.mark.parametrize("enum", wire.SAFE)
def test_an_unknown_value_is_replaced_wherever_it_is(enum):
    kind, known = dict[str, tuple[enum | None, ...]], next(iter(enum))
    assert wire.from_json(json.dumps({"a": [NEW, None, known]}), kind) == {"a": (wire.SAFE[enum], None, known)}
    with pytest.raises(msgspec.ValidationError):
        wire.from_json(b'{"a": [7]}', kind)


@pytest.fixture
def new_server(tmp_path):
    """Serves the given handlers of a gRPC service, and returns its socket."""
    server, path = grpc.server(ThreadPoolExecutor(4)), tmp_path / "new.sock"

    def start(service, **handlers):
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(f"nodevet.v1.{service}", handlers)])
        server.add_insecure_port(f"unix://{path}")
        server.start()
        return path

    yield start
    server.stop(0).wait()


def replies(*messages):
    return grpc.unary_stream_rpc_method_handler(lambda *_: (each.SerializeToString() for each in messages))


def test_the_client_lets_no_work_start_on_what_it_does_not_know(new_server):
    unknown_state = pb.Verdict(node="n", state=NEW, remedy=NEW, checks=[pb.CheckResult(name="x", outcome=NEW)])
    unknown_fault = pb.Verdict(node="n", state="degraded", remedy="none", faults=[new_fault()])
    unknown_fault.gpus.add(subject="gpu:0000:5e:00", index=1, state=NEW)
    path = new_server("Agent", WatchVerdicts=replies(with_unknown_field(unknown_state), unknown_fault))
    first, second = Client(path).watch()
    assert (first.state, first.remedy, first.checks[0].outcome) == ("pending", "investigate", "unknown")
    (fault,) = second.faults
    assert (second.state, fault.severity, fault.scope, fault.remedy) == ("unhealthy", "critical", "node", "investigate")
    assert not may_start(first) and not may_start(first, ["1"]) and not may_start(second, ["1"])


@pytest.mark.parametrize("only", [{"code": "xid-119"}, {"subject": "gpu:3"}])
def test_an_older_agent_is_never_asked_to_silence_the_whole_check(new_server, only):
    asked = []
    path = new_server("Agent", Silence=grpc.unary_unary_rpc_method_handler(lambda sent, _: asked.append(sent) or b""))
    with pytest.raises(Unreachable, match="too old"):
        Client(path).silence("kernel", None, **only)
    assert asked == []


def test_an_unknown_event_keeps_its_place_in_the_stream(new_server):
    sent = new_event(1, code="repair", message="secret", user="uid 7"), new_event(2), new_event(3, type="opened")
    events = list(Client(new_server("Agent", WatchEvents=replies(*sent))).events(0))
    assert [(event.id, event.type, event.code) for event in events] == [
        (1, "action", f"unknown-{NEW}.repair"),
        (2, "action", f"unknown-{NEW}"),
        (3, "opened", ""),
    ]
    assert privacy.event_for("uid 8", events[0]) is None
    assert privacy.public_event(events[0]).message == privacy.HIDDEN


def test_the_hub_reads_a_newer_agent(lite_hub):
    node = lite_hub.start().node("gpu1")
    for state, faults, shown in ((NEW, [], "pending"), ("degraded", [new_fault()], "unhealthy")):
        node.ask(standing={"verdict": pb.Verdict(state=state, remedy=NEW, faults=faults)})
        assert lite_hub.states() == {"gpu1": shown}
    node.ask(standing={"verdict": pb.Verdict(state=NEW, remedy=NEW, faults=[new_fault()])}, events=[new_event(1)])
    (shown,) = lite_hub.status().nodes
    assert (shown.state, shown.remedy, shown.faults[0].code) == ("unhealthy", "investigate", "y")
    assert "too old" in node.permit(NEW) and not lite_hub.status().brake.permits
    assert node.permit("reboot") == ""
    node.hang_up()
    assert lite_hub.node("gpu1").cursor == 1


def test_the_hub_reads_a_newer_supervisor(lite_hub):
    report = {"pool": "ray", "host": "gpu1", "phase": NEW, NEW: 1}
    assert lite_hub.start().client.post("leases/report", report, dict)["leases"] == []


def test_an_operators_request_stays_strict(lite_hub, agent):
    with pytest.raises(BadInput, match=NEW):
        lite_hub.start().client.post("pause", msgspec.to_builtins(OperatorRequest()) | {NEW: 1}, dict)
    with pytest.raises(BadInput, match="unknown severity"):
        agent.start().client.report("broken", severity=NEW)


def test_an_agent_refuses_an_unknown_order_and_takes_the_next(new_server, agent):
    done, hellos = [], []

    def attend(messages, _):
        for message in map(hub_pb2.NodeMessage.FromString, messages):
            if message.HasField("done"):
                done.append(message.done)
                continue
            yield hub_pb2.HubMessage(welcome={"silent_after": 60}).SerializeToString() + UNKNOWN_FIELD
            if message.HasField("hello"):
                hellos.append(message.hello)
                orders = [hub_pb2.Order(id=verb, verb=verb, seconds_left=600) for verb in (NEW, "maintenance")]
                yield hub_pb2.HubMessage(orders=map(with_unknown_field, orders)).SerializeToString()

    agent.tables["fleet"] = {"endpoint": new_server("Hub", Attend=grpc.stream_stream_rpc_method_handler(attend))}
    agent.start()
    until(lambda: len(done) == 2, "both answers")
    assert "too old" in done[0].problem and done[0].events == 0 and not done[1].problem
    assert agent.verdict().maintenance and len(hellos) == 1


def test_the_fleet_commands_read_a_newer_hub(lite_hub, tmp_path):
    lite_hub.start().node("gpu1")
    status = lite_hub.client.get("status", dict) | {NEW: 1, "counts": {NEW: 1}}
    status["nodes"][0] |= {"state": NEW, "remedy": NEW}
    status["causes"] = [{"state": NEW, "cause": "x", "message": "", "remedy": NEW, "count": 1, "hosts": "gpu1"}]
    status["brake"]["permits"] = [{"node": "gpu1", "action": NEW, "granted": TIME, "expires": TIME}]
    history = {"events": [{"node": "gpu1", "time": TIME, "type": NEW, "message": "odd", "culprit": NEW}]}

    class NewHub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(status if "status" in self.path else history).encode()
            )

    with socketserver.UnixStreamServer(path := str(tmp_path / "new.sock"), NewHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        shown, past = (nodevet("fleet", verb, "--endpoint", path) for verb in ("status", "history"))
        server.shutdown()
    assert f"1 node: 1 {NEW}" in shown.stdout and "remedy: investigate" in shown.stdout, shown.stderr
    assert "odd" in past.stdout, past.stderr


def test_a_hub_reads_what_a_newer_hub_stored(lite_hub):
    node = lite_hub.start().node("gpu1")
    node.record({"type": "opened"})
    lite_hub.command("maintenance", hosts="gpu1", seconds=600, wait=0)
    node.hang_up()
    lite_hub.stop()
    with contextlib.closing(sqlite3.connect(lite_hub.state_dir / "hub.db")) as database, database:
        for table, old in (("records", ':"healthy"'), ("records", '"verb":"maintenance"'), ("events", ':"opened"')):
            new = f'{old.partition(":")[0]}:"{NEW}"'
            database.execute(f"UPDATE {table} SET data = replace(data, ?, ?)", (old, new))
    assert lite_hub.start().states() == {"gpu1": "pending"}
    assert len(lite_hub.events(f"unknown-{NEW}")) == 1
    node = lite_hub.node("gpu1")
    assert until(lambda: node.ask() and node.orders, "the order")[0].verb == NEW
