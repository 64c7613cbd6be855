"""Real hubs in processes of their own, on SQLite or PostgreSQL, and made-up nodes that speak the real protocol."""

import http.client
import json
import os
import queue
import signal
import socket
import subprocess
import threading
from datetime import UTC, datetime, timedelta

import grpc
from agents import NODEVET, nodevet, toml, until
from msgspec.structs import asdict, replace

from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import OperatorRequest
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2, hub_pb2
from nodevet.errors import NoAnswer
from nodevet.model import Better, ComparedMeasurement, Event, Fault, Verdict


class Hub:
    """Set `options` and `tables`, then `start()`."""

    def __init__(self, folder, database=""):
        self.folder = folder
        self.socket, self.config = folder / "hub.sock", folder / "hub.toml"
        self.state_dir = folder / "state"
        self.options = {"endpoint": self.socket, "state_dir": self.state_dir, "database": database}
        self.tables, self.env, self.process = {}, {}, None
        self.client = HubClient(FleetOptions(endpoint=(Endpoint(str(self.socket)),)))
        self._nodes = []

    def write(self):
        self.config.write_text(toml({"hub": self.options, **self.tables}))
        return self.config

    def start(self, *, prefix=(), **options):
        self.options |= options
        with (self.folder / "hub.log").open("a") as log:
            command = [*prefix, *NODEVET, "hub", "--config", self.write()]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **self.env})
        until(self._answers, "the hub to answer")
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.status()
        except NoAnswer:
            return None

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(15)

    def close(self):
        for node in self._nodes:
            node.hang_up()
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            try:
                assert self.stop() == 0
            finally:
                self.process.kill()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        log = self.folder / "hub.log"
        return log.read_text() if log.exists() else ""

    def status(self):
        return self.client.status()

    def states(self):
        return {node.node: node.state for node in self.status().nodes}

    def shows(self, **states):
        until(lambda: states.items() <= self.states().items(), f"the hub to show {states}")

    def events(self, *words, node=""):
        """The history; with `words`, only events of those types or codes."""
        return [event for event in self.client.history(node) if not words or {event.type, event.code} & set(words)]

    def command(self, verb, **fields):
        return self.client.command(verb, OperatorRequest(**{"reason": "a test"} | fields))

    def cli(self, command, *args, **options):
        return nodevet("fleet", command, "--endpoint", self.socket, *args, **options)

    def enrol(self, agent, name=None):
        """A real agent, before it starts."""
        agent.tables["fleet"] = {"endpoint": self.socket, "heartbeat": "0.2s"}
        agent.options["node"] = name or agent.options["node"]
        return agent

    def node(self, name, **options):
        self._nodes.append(node := Node(name, f"unix://{self.socket}", **options))
        return node


def ask(hub, path, body=None, **headers):
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.connect(str(hub.socket))
        connection.request("GET" if body is None else "POST", path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.headers, answer.read().decode()


def news(hub, cursor="", path="/page/news"):
    return json.loads(ask(hub, f"{path}?after={cursor}")[2])


def metric(hub, name):
    (line,) = (line for line in ask(hub, "/metrics")[2].splitlines() if line.startswith(f"nodevet_hub_{name} "))
    return float(line.split()[-1])


def same_history(hub, *agents):
    """Waits until the hub has each event of these agents once, and no other under their name."""

    def ours():
        return sorted((event.id, event.message) for event in hub.events(node=agents[0].options["node"]) if event.id)

    def theirs():
        return sorted((event.id, event.message) for agent in agents for event in agent.events())

    until(lambda: ours() == theirs(), "the histories to agree")


def fault(code="xid-79", *, check="kernel", subject="gpu:0000:3b:00", ago=0, **more):
    """The fields of one, for `Node.tell`."""
    usual = {"severity": "critical", "scope": "node", "remedy": "reboot", "clears_on": "reboot", "message": f"{code}!"}
    return {"check": check, "subject": subject, "code": code, "ago": ago} | usual | more


def measured(value, **fields):
    """A measurement, for `Node.measure`."""
    usual = {"name": "speed", "unit": "GB/s", "better": Better.HIGHER, "node": "gpu1", "check": "bench"}
    time = datetime.now(UTC).replace(microsecond=0)
    return ComparedMeasurement(value=value, **usual | {"subject": "node", "time": time} | fields)


class Node:
    """It speaks through grpcio, and only when told to: it sends no heartbeats by itself."""

    old = False  # it leaves out `evicts`, as 0.1.0 does

    def __init__(self, name, target, *, labels=None, boot_id="first", skew=0, credentials=None, token="", **verdict):
        self.name, self.labels, self.skew, self.orders = name, labels or {}, timedelta(seconds=skew), []
        own = [
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.default_authority", "localhost"),
        ]
        self._channel = (
            grpc.secure_channel(target, credentials, own) if credentials else grpc.insecure_channel(target, own)
        )
        self._out, self._lock = queue.SimpleQueue(), threading.Lock()
        call = self._channel.stream_stream(
            "/nodevet.v1.Hub/Attend", hub_pb2.NodeMessage.SerializeToString, hub_pb2.HubMessage.FromString
        )
        self._in = call(iter(self._out.get, None), metadata=[("authorization", f"Bearer {token}")] if token else [])
        try:
            hello = hub_pb2.Hello(node=name, version="0.1.0", boot_id=boot_id)
            self.cursor = self.ask(hello=hello, standing=self._standing(**verdict)).welcome.cursor
        except grpc.RpcError:
            self.hang_up()
            raise

    def now(self):
        return datetime.now(UTC) + self.skew

    def ask(self, **fields):
        """With no fields, it is a heartbeat."""
        message = hub_pb2.NodeMessage(**fields)
        message.sent.FromDatetime(self.now())
        with self._lock:
            self._out.put(message)
            while (answer := next(self._in)).orders:
                self.orders += answer.orders
        return answer

    def tell(self, *faults, **verdict):
        """A new verdict: unhealthy with faults, else healthy, unless `state` says otherwise."""
        self.ask(standing=self._standing(faults=faults, **verdict))

    def record(self, *events):
        """Each is the fields of an `Event`; its id and time are filled in."""
        filled = [{"id": self.cursor + n, "time": self.now(), "message": ""} | e for n, e in enumerate(events, 1)]
        self.ask(events=[to_message(Event(**event), agent_pb2.Event) for event in filled])
        self.cursor = filled[-1]["id"]

    def permit(self, action="reboot"):
        """Why not, or ""."""
        return self.ask(permit_for=action).refusal

    def carry_out(self, order):
        self._out.put(hub_pb2.NodeMessage(done=hub_pb2.Done(order=order.id, events=1)))

    def refuse(self, order):
        """As an agent does that doesn't know the verb."""
        problem = f"this agent is too old for the order {order.verb!r}"
        self._out.put(hub_pb2.NodeMessage(done=hub_pb2.Done(order=order.id, problem=problem)))

    def measure(self, *measurements):
        latest = [agent_pb2.ComparedMeasurement(**asdict(each)) for each in measurements]  # JSON has no NaN
        self.ask(measurements=hub_pb2.LatestMeasurements(latest=latest))

    def norms(self, *groups):
        """The median of each of these groups that has a norm."""
        return {group: norm.median for group, norm in self.ask(norms_for=groups).norms.items()}

    def hang_up(self):
        self._out.put(None)
        self._channel.close()

    def _standing(self, faults=(), **more):
        faults = [Fault(since=self.now() - timedelta(seconds=f.pop("ago")), **f) for f in map(dict, faults)]
        first = {"state": "unhealthy", "reason": faults[0].message, "remedy": faults[0].remedy} if faults else {}
        verdict = Verdict(**{"node": self.name, "state": "healthy", "faults": faults} | first | more)
        message = to_message(replace(verdict, checks=()), agent_pb2.Verdict)
        for each in message.faults if self.old else ():
            each.ClearField("evicts")
        message.checks.extend(agent_pb2.CheckResult(**asdict(check)) for check in verdict.checks)  # JSON has no NaN
        return hub_pb2.Standing(verdict=message, labels=self.labels)
