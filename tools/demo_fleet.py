"""`make demo-fleet`: a real hub, and its page, with a simulated fleet. It needs no GPU and no root."""

import argparse
import asyncio
import contextlib
import json
import os
import random
import sqlite3
import sys
import tempfile
import time
import uuid
import webbrowser
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from nodevet import __version__
from nodevet.agent.fleet.messages import encode_measurements
from nodevet.agent.fleet.stream import HubLost, open_stream
from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import CLIQUE, DRIVER, GPU_COUNT, NoteRequest, Receipt
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2, hub_pb2
from nodevet.errors import NodevetError
from nodevet.hub import serve, settings
from nodevet.hub.page import render
from nodevet.model import CheckResult, ComparedMeasurement, Event, Fault, Gpu, JobCount, Maintenance, Verdict

RACKS, IN_A_RACK, SPARES, HEARTBEAT = 18, 18, 36, 2.5
SLOTS = [f"gpu:{domain:04x}:01:00" for domain in (0x8, 0x9, 0x18, 0x19)]
FAULTS = {  # by code: check, subject, message, remedy, what clears it
    "xid-79": ("kernel", SLOTS[2], "GPU 2 fell off the bus", "reboot", "reboot"),
    "xid-95": ("kernel", SLOTS[1], "GPU 1 has an uncontained memory error", "reset_gpu", "reset"),
    "xid-74": ("kernel", SLOTS[0], "GPU 0 has an NVLink error", "reset_gpu", "reset"),
    "xid-64": ("kernel", SLOTS[3], "GPU 3 could not remap a row", "replace", "replacement"),
    "link-slow": ("infiniband", "ib:mlx5_2/1", "mlx5_2 port 1 runs at 100 Gb/s, expected 400", "investigate", "passes"),
    "disk-full": ("tmp", "mount:/tmp", "/tmp has 3 GiB free, needs 18 GiB", "investigate", "passes"),
    "outlier": ("pytorch", SLOTS[1], "gemm is 1490 TFLOP/s, expected 1800 like its siblings", "investigate", "passes"),
    "exit-1": ("licence", "node", "the licence server does not answer", "investigate", "passes"),
    "reported": ("operator", "node", "a fan rattles", "investigate", "operator"),
}
CAPPABLE = "link-slow", "outlier", "exit-1"  # the others prove broken hardware, or are an operator's word
SPEEDS = ("gemm", 1800, "TFLOP/s"), ("memory", 7000, "GB/s")  # of a healthy GPU; invented
SLOW_GEMM = 1490
# How many samples ago each began, how many it lasted, and how many nodes it took.
OUTAGES = (7000, 70, 54), (4100, 150, 18), (1300, 40, 36), (190, 21, 18), (30, 30, 6), (1, 1, 11)
NOTES = {"gpu097": "RMA-4711: a new tray is due on Friday", "gpu186": "OPS-1042: fan 3, part ordered"}
dice = random.Random(6)


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


def fault(code, minutes=0, severity="critical"):
    fields = dict(zip(("check", "subject", "message", "remedy", "clears_on"), FAULTS[code], strict=True))
    scope = "device" if fields["remedy"] in ("reset_gpu", "replace") else "node"
    fields["cappable"] = code in CAPPABLE
    return Fault(code=code, severity=severity, scope=scope, since=ago(minutes=minutes), **fields)


def new_gpu():
    """Its UUID and serial number."""
    return f"GPU-{uuid.UUID(int=dice.getrandbits(128))}", f"165{dice.randrange(10**10):010}"


class Node:
    """A simulated node. It speaks the agents' protocol, and runs no check."""

    def __init__(self, name, clique=""):
        self.name, self.fault, self.planned, self.wants, self.dies = name, None, None, "", False
        self.labels = {CLIQUE: clique, DRIVER: "580.65.06", GPU_COUNT: "4"} if clique else {}
        self.gpus = [new_gpu() for _ in SLOTS if clique]
        self.facts = {"kernel": "6.8.0-55", "BIOS": "2.4.1", "system": "GPU tray" if clique else "CPU server"}
        self.events, self.count, self.capped = [], 0, ""

    def note(self, kind, about, time):
        self.count += 1
        same = {key: getattr(about, key) for key in ("check", "subject", "code", "severity", "scope", "remedy")}
        message = about.message if kind == "opened" else "the checks pass again"
        self.events.append(Event(id=self.count, time=time, type=kind, message=message, **same))

    def fail(self, code, minutes=0, severity="critical"):
        self.fault = fault(code, minutes, severity)
        self.note("opened", self.fault, self.fault.since)

    def mend(self, minutes=0):
        self.note("cleared", self.fault, ago(minutes=minutes))
        self.fault = None

    def verdict(self):
        fault, state, more = self.fault, "healthy", {}
        if fault and self.capped:
            state, reason = "degraded", f"{fault.message}; kept in service, since {self.capped}"
            more = {"faults": (replace(fault, capped=True),), "reason": reason, "remedy": fault.remedy}
            more["would_be"] = "unhealthy"
        elif fault:
            state = "unhealthy" if fault.severity == "critical" else "degraded"
            more = {"faults": (fault,), "reason": fault.message, "remedy": fault.remedy}
        elif self.planned:
            state, more = "pending", {"maintenance": self.planned, "reason": self.planned.reason}
            more["jobs"] = JobCount.of(0, "jobs in Slurm", kept_out=True)
        gpus = [
            Gpu(slot, state if fault and fault.subject == slot else "healthy", name, index, "NVIDIA GB200", serial)
            for index, (slot, (name, serial)) in enumerate(zip(SLOTS, self.gpus, strict=False))
        ]
        bad = "fail" if state == "unhealthy" else "warn"
        names = "clock", "edac", "infiniband", "kernel", "tmp"
        checks = [CheckResult(name, bad if fault and fault.check == name else "pass") for name in names]
        return Verdict(node=self.name, state=state, gpus=gpus, checks=checks, **more)

    def measure(self):
        slow = self.fault.subject if self.fault and self.fault.code == "outlier" else None
        same = {"node": self.name, "check": "pytorch", "model": "NVIDIA GB200", "time": ago(hours=3)}
        for slot in SLOTS if self.gpus else ():
            for name, usual, unit in SPEEDS:
                is_slow = (slot, name) == (slow, "gemm")
                value = SLOW_GEMM if is_slow else round(dice.gauss(usual, usual * 0.015))
                judged = {"comparison": "outlier" if is_slow else "ok", "expected": usual, "against": "siblings"}
                yield ComparedMeasurement(name, value, unit, "higher", subject=slot, **judged, **same)

    async def attend(self, hub, running):
        await asyncio.sleep(dice.uniform(0, HEARTBEAT))
        while not (running.done() or (self.dies and not self.events)):
            with contextlib.suppress(HubLost):
                async with open_stream(hub, None, {}, 30) as stream, asyncio.TaskGroup() as group:
                    group.create_task(stream.receive(lambda order: None))
                    await self.report(stream)
            await asyncio.sleep(1)

    async def report(self, stream):
        hello, told = hub_pb2.Hello(node=self.name, version=__version__, boot_id="simulated"), None
        while True:
            standing, events = None, [to_message(event, agent_pb2.Event) for event in self.events[:100]]
            if hello or told != (self.fault, self.gpus, self.capped):
                told, verdict = (self.fault, self.gpus, self.capped), to_message(self.verdict(), agent_pb2.Verdict)
                standing = hub_pb2.Standing(verdict=verdict, labels=self.labels, facts=self.facts)
            answer = await stream.request(hello=hello, standing=standing, events=events, permit_for=self.wants)
            self.capped = answer.capped
            if hello and self.gpus:
                await stream.request(measurements=encode_measurements(self.measure()))
            hello, self.wants, self.events = None, "", self.events[len(events) :]
            if self.dies:
                raise HubLost("it has lost power")
            await asyncio.sleep(HEARTBEAT)


def fleet():
    cliques = [f"{uuid.UUID(int=dice.getrandbits(128))}.1" for _ in range(RACKS)]
    nodes = [Node(f"gpu{n + 1:03}", cliques[n // IN_A_RACK]) for n in range(RACKS * IN_A_RACK)]
    for number, times in ((41, 9), (207, 6), (288, 5)):  # the lemons
        for day in sorted(dice.sample(range(1, 27), times), reverse=True):
            minutes = day * 1440 + dice.randrange(900)
            nodes[number].fail(dice.choice(("xid-79", "xid-95", "xid-74")), minutes)
            nodes[number].mend(minutes - dice.randrange(20, 90))
    for node in nodes[126:137]:  # an incident, in one rack
        node.fail("xid-74", 4)
    for number, code, minutes in ((41, "xid-79", 12), (250, "xid-95", 2), (96, "xid-64", 310), (185, "reported", 95)):
        nodes[number].fail(code, minutes)
    nodes[16].fail("outlier", 180)
    nodes[41].wants, nodes[250].wants = "reboot", "reset_gpu"
    for number in (8, 77, 163, 222, 301):
        nodes[number].fail("disk-full", dice.randrange(600), "warning")
    for node in nodes[276:282]:
        node.planned = Maintenance(ago(hours=-6), "operator", "new firmware")
    for node in nodes[58], nodes[313]:
        node.dies = True
        node.fail("link-slow", 900)
        node.mend(880)
    nodes[22].labels[DRIVER] = nodes[239].labels[DRIVER] = "575.57.08"
    nodes[150].facts["BIOS"] = "2.1.0"
    return nodes + [Node(f"cpu{n + 1:02}") for n in range(SPARES)]


async def work_as_an_operator(nodes, socket):
    """Pushes a check that misfires, writes notes, and puts a GPU that was taken out into another node."""
    client = HubClient(FleetOptions(endpoint=(Endpoint(str(socket)),)))
    donor, taker = nodes[200], nodes[110]
    donor.fail("xid-64", 3000)
    await asyncio.sleep(2 * HEARTBEAT + 1)
    bad, donor.gpus = donor.gpus[3], [*donor.gpus[:3], new_gpu()]
    donor.mend()
    for node in nodes[-SPARES:][:14]:  # more than `max_out`
        node.fail("exit-1")
    for hosts, text in NOTES.items():
        with contextlib.suppress(NodevetError):  # on a slow machine, the node may not have reported yet
            await asyncio.to_thread(client.post, "notes", NoteRequest(hosts=hosts, text=text), Receipt)
    await asyncio.sleep(HEARTBEAT + 1)
    taker.gpus = [bad, *taker.gpus[1:]]


async def weather(nodes):
    """Now and then a link slows down, and recovers."""
    while True:
        await asyncio.sleep(10)
        node = dice.choice([node for node in nodes if node.gpus and not (node.fault or node.planned or node.dies)])
        node.fail("link-slow", severity="warning")
        await asyncio.sleep(12)
        node.mend()


def write_past_samples(state_dir, size):
    """Writes a past into the hub's store. The protocol can't, since a hub samples only the present."""
    rows, out, now = [], 6, time.time() // 300 * 300
    for back in range(28 * 288, 0, -1):
        out = min(11, max(2, out + dice.choice((-1, 0, 0, 0, 0, 1))))
        down = out + sum(lost for start, lasts, lost in OUTAGES if 0 <= start - back < lasts)
        rows.append((now - back * 300, json.dumps({"healthy": size - down, "unhealthy": down})))
    with contextlib.closing(sqlite3.connect(state_dir / "hub.db", timeout=30)) as database, database:
        database.executemany("INSERT OR IGNORE INTO samples VALUES (?, ?)", rows)


async def tunnel(path, reader, writer):
    """Forwards a TCP connection to the hub's socket, as `ssh -L` does."""

    async def copy(source, sink):
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(65536):
                sink.write(data)
                await sink.drain()

    with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
        from_hub, to_hub = await asyncio.open_unix_connection(path)
        await asyncio.gather(copy(reader, to_hub), copy(from_hub, writer))


async def play(folder, port, browser):
    socket, config, nodes = folder / "hub.sock", folder / "hub.toml", fleet()
    config.write_text(f'[hub]\nendpoint = "{socket}"\nstate_dir = "{folder}"\nsilent_after = "10s"\nmax_out = 5\n')
    render.TEMPLATES.globals["notice"] = "Simulated fleet"
    try:
        door = await asyncio.start_server(partial(tunnel, socket), "127.0.0.1", port)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}")
    hub = asyncio.create_task(serve.serve(settings.load(config)))
    while not socket.exists():
        if (await asyncio.wait([hub], timeout=0.05))[0]:
            return hub.result()
    write_past_samples(folder, len(nodes))
    tasks = [asyncio.create_task(node.attend(Endpoint(str(socket)), hub)) for node in nodes]
    changing = [asyncio.create_task(work) for work in (weather(nodes), work_as_an_operator(nodes, socket))]
    address = f"http://127.0.0.1:{door.sockets[0].getsockname()[1]}/"
    print(f"The hub is real. Its {len(nodes)} nodes and their past are simulated, and obey no orders.\n")
    print(f"  {address}\n  {Path(sys.executable).with_name('nodevet')} fleet status --endpoint {socket}\n")
    print("Press Ctrl-C to stop.", flush=True)
    if browser and (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        await asyncio.sleep(HEARTBEAT + 1)
        webbrowser.open(address)
    await hub
    door.close()
    for task in changing:
        task.cancel()
    await asyncio.wait(tasks)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
    parser.add_argument("--no-browser", action="store_true")
    given = parser.parse_args()
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="nodevet-demo-", dir="/tmp") as name:
        asyncio.run(play(Path(name), given.port, not given.no_browser))


if __name__ == "__main__":
    main()
