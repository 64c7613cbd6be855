"""A fleet of 40 made-up nodes in which one of everything is wrong, for the tests of the page."""

import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta

import msgspec
from hubs import fault, measured

from nodevet.api.fleet import CLIQUE, DRIVER, NoteRequest, Receipt
from nodevet.hub.records import NodeRecord
from nodevet.model import CheckResult, Gpu, Verdict

LONG_NAME = "a-very-long-name-" + "x" * 40 + ".rack-17.hall-2.cluster.example.org"
LONG_TEXT = "/scratch/" + "directory" * 30 + " is gone, " + "and this goes on " * 30 + "to its end"
NOTE = "OPS-1042 the fans rattle"
SLOT = "gpu:0000:3b:00"
CHECKS = CheckResult("kernel", "pass"), CheckResult("clock", "pass")


def gpus_of(number, state="healthy"):
    return [Gpu(SLOT, state, f"GPU-{number:08x}-aaaa-bbbb-cccc-0123456789ab", 0, "NVIDIA H100", f"16529{number:08}")]


def add_note(hub, hosts, text):
    hub.client.post("notes", NoteRequest(hosts=hosts, text=text), Receipt)


def store_silent_node(hub, name):
    """Straight into the hub's database, so that no test waits for a heartbeat to be missed."""
    verdict = Verdict(node=name, state="healthy", gpus=gpus_of(99), checks=CHECKS)
    node = NodeRecord(verdict=verdict, since=datetime.now(UTC) - timedelta(hours=5), silent=True)
    with contextlib.closing(sqlite3.connect(hub.state_dir / "hub.db", timeout=30)) as database, database:
        database.execute("UPDATE fleet SET revision = revision + 1")
        row = name, msgspec.json.encode(node).decode()
        database.execute("INSERT INTO records SELECT 'nodes', ?, revision, 0, ? FROM fleet", row)


def populate(hub):
    """Returns the nodes by number."""
    nodes = {}
    for number in range(1, 39):
        labels = {CLIQUE: f"rack.{(number - 1) // 13}", DRIVER: "575.57.08" if number == 5 else "580.65.06"}
        nodes[number] = hub.node(f"gpu{number:02}", labels=labels, gpus=gpus_of(number), checks=CHECKS)

    def tell(number, *faults, **verdict):
        nodes[number].tell(*faults, **{"gpus": gpus_of(number), "checks": CHECKS} | verdict)

    for number in (30, 31, 32):  # incident 1, which is over
        tell(number, fault("link-down", check="ib", subject="node", remedy="investigate"))
    for number in (30, 31, 32):
        tell(number)
    for number in (14, 15, 16, 18):  # incident 2
        tell(number, fault("xid-74", ago=3 * 3600, message=f"GPU {number % 2} has an NVLink error"))
    tell(7, fault(message="GPU 0 fell off the bus"), fault("xid-13", severity="warning"), gpus=gpus_of(7, "unhealthy"))
    tell(8, fault("xid-137", severity="warning", remedy="none"), state="degraded")
    kept = fault("gone", check="scratch", subject="node", remedy="investigate", capped=True)
    for number in (21, 22):
        tell(number, kept, state="degraded", would_be="unhealthy")
    past = {"check": "kernel", "subject": "node", "code": "xid-79", "severity": "critical", "scope": "node"}
    for day in range(9, 0, -1):  # a lemon
        time = datetime.now(UTC) - timedelta(days=day)
        nodes[7].record(
            past | {"type": "opened", "time": time}, past | {"type": "cleared", "time": time + timedelta(hours=1)}
        )
    tell(9, fault("xid-64", remedy="replace"), gpus=gpus_of(9, "unhealthy"))  # its GPU comes back in gpu10
    tell(9, gpus=gpus_of(109))
    tell(10, gpus=gpus_of(9))
    wordy = hub.node(LONG_NAME, labels={CLIQUE: "c" * 64, "w" * 60: "w" * 60})
    wordy.tell(fault("z" * 60, check="y" * 60, subject="node", message=LONG_TEXT, clears_on="operator"))
    wordy.measure(measured(1, name="n" * 80, unit="u" * 40))
    hub.node("retired1").hang_up()
    for hosts, text in (("gpu07", NOTE), (LONG_NAME, LONG_TEXT), ("retired1", "sold for scrap")):
        add_note(hub, hosts, text)
    hub.command("forget", hosts="retired1")
    return nodes
