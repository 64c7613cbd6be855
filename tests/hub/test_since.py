"""When a node's state began, whenever the hub heard of it."""

import signal
from datetime import UTC, datetime, timedelta

import pytest
from hubs import fault

from nodevet.hub import nodes, since
from nodevet.hub.records import CONNECTIONS, NODES, NodeConnection, NodeReport
from nodevet.hub.storage import Transaction, View
from nodevet.model import Event, EventType, Fault, Maintenance, Severity, State, Verdict

START = datetime(2027, 1, 1, tzinfo=UTC)


def at(second):
    return START + timedelta(seconds=second)


def began(second, code="a", severity=Severity.CRITICAL, **more):
    fields = fault(code, severity=severity, **more)
    del fields["ago"]
    return Fault(since=at(second), **fields)


class OneNode:
    """A hub's records of one node. Each method takes the second, and returns that of the node's `since`."""

    def __init__(self):
        self.view = View()

    def tell(self, second, *faults, hello=False, state=None, **more):
        usual = State.UNHEALTHY if any(f.stops_work for f in faults) else State.DEGRADED if faults else State.HEALTHY
        verdict = Verdict(node="n", state=state or usual, faults=faults, **more)
        tx = Transaction(self.view, {}, None, at(second))
        if hello:
            tx[CONNECTIONS]["n"] = NodeConnection(greeted=tx.now.timestamp())
        nodes.apply_report(tx, "n", NodeReport(verdict=verdict))
        return self._commit(tx)

    def record(self, second, time, kind, code=""):
        tx = Transaction(self.view, {}, None, at(second))
        event = Event(id=second, time=at(time), type=EventType(kind), code=code, message="")
        nodes.add_events(tx, "n", [event], timedelta())
        return self._commit(tx)

    def fall_silent(self, second, heard):
        nodes.mark_silent(tx := Transaction(self.view, {}, None, at(second)), "n", "60s", at(heard))
        return self._commit(tx)

    def _commit(self, tx):
        self.view.apply(tx.changes)
        return (self.view[NODES]["n"].since - START).total_seconds()


@pytest.fixture
def node():
    return OneNode()


def test_faults_that_overlap_make_one_spell(node):
    assert node.tell(100, began(5, "w", Severity.WARNING), began(10), hello=True) == 10
    assert node.tell(200, began(10), began(200, "b")) == 10
    assert node.tell(300, began(200, "b")) == 10
    assert node.tell(400, began(201, "b"), hello=True) == 10
    assert node.tell(500, began(500, "c")) == 10
    assert node.tell(600, began(5, "w", Severity.WARNING)) == 600
    assert node.tell(700) == 700


def test_a_fault_that_opened_again_while_the_hub_was_down(node):
    assert node.tell(10, began(10), hello=True) == 10
    assert node.tell(900, began(800), hello=True) == 800
    assert node.view[NODES]["n"].causes == {"kernel a": at(800)}


def test_a_cause_began_on_the_first_gpu(node):
    node.tell(100, began(10), began(50, subject="gpu:0000:4b:00"), hello=True)
    node.tell(200, began(50, subject="gpu:0000:4b:00"))
    assert node.view[NODES]["n"].causes == {"kernel a": at(10)}


def test_a_clock_that_is_set_moves_no_fault(node):
    assert node.tell(100, began(10), hello=True) == 10
    assert node.tell(200, began(-3600)) == node.tell(300, began(300)) == 10
    assert node.view[NODES]["n"].verdict.faults[0].since == at(10)


def test_a_silenced_fault_stops_work_when_its_silence_ends(node):
    assert node.tell(100, began(10, silenced=True), hello=True) == 10
    assert node.tell(200, began(10)) == 200


def test_the_cap_does_not_hide_when_a_fault_began(node):
    node.tell(0, state=State.PENDING, hello=True)
    assert node.tell(100, began(10, capped=True)) == node.tell(200, began(10)) == 10


def test_silence(node):
    node.tell(0, hello=True)
    assert node.fall_silent(100, heard=40) == 40
    assert node.view[NODES]["n"].causes == {"silent": at(40)}
    assert node.tell(200, began(70), hello=True) == 70
    assert node.fall_silent(300, heard=240) == 240
    assert node.tell(400, began(70), hello=True) == 70


def test_missed_events_date_a_recovery_and_a_maintenance(node):
    node.tell(0, began(0), hello=True)
    assert node.tell(500, hello=True) == 500
    assert node.record(501, 100, "cleared") == 100
    assert node.record(502, 200, "cleared") == 200
    assert node.record(503, 300, "job") == 200
    assert node.tell(900, state=State.PENDING, maintenance=Maintenance(at(9000)), hello=True) == 900
    assert node.record(901, 700, "action", "maintenance") == 700
    assert node.record(1000, 1000, "action", "maintenance") == 700  # it is made longer


def test_a_node_of_a_hub_that_stopped_was_last_heard_when_that_hub_ran():
    view = View()
    for number in range(100):
        since.record_alive(tx := Transaction(view, {}, None, at(number)), f"hub{number}")
        view.apply(tx.changes)
    found = [since.find_last_heard(tx, NodeConnection(hub=hub), None, at(500)) for hub in ("hub90", "hub1")]
    assert found == [at(90), at(500)]


def test_with_a_real_hub_and_a_wrong_clock(lite_hub):
    hub, before = lite_hub.start(silent_after="1s", incident_nodes=2), datetime.now(UTC)
    for name in ("gpu1", "gpu2"):
        hub.node(name, skew=-86400, faults=[fault(ago=3600)])
    after = datetime.now(UTC)
    hub.shows(gpu1="silent", gpu2="silent")
    status, hour = hub.status(), timedelta(hours=1)
    incidents = {each.cause: each.since for each in status.incidents}
    assert before - hour - since.JITTER <= incidents["xid-79"] <= after - hour + since.JITTER
    noticed = hub.events("silent", node="gpu1")[0].time
    assert before <= status.nodes[0].since == incidents["silent"] <= noticed - timedelta(seconds=1)

    hub.stop()
    hub.start(silent_after="60s").node("gpu3")
    hub.stop(signal.SIGKILL)
    stopped = datetime.now(UTC)
    hub.start(silent_after="1s").shows(gpu3="silent")
    assert after <= hub.status().nodes[2].since <= stopped
