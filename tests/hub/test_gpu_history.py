"""A GPU's history, as timelines on the hub's records, and then with a real hub and real agents."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from gpu.conftest import library, outside_any_job  # noqa: F401
from gpu.standin import StandIn
from hubs import ask, fault
from machine import Machine

from nodevet.api.fleet import NoteRequest
from nodevet.api.insights import GpuHistories
from nodevet.hub import gpu_histories, history, parts
from nodevet.hub.gpu_records import GPU_KEYS, GPU_RECORDS
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import Transaction, View
from nodevet.model import CheckResult, ClearsOn, Event, EventType, Fault, Gpu, Maintenance, Severity, State, Verdict

SLOT, OTHER_SLOT = "gpu:0000:3b:00", "gpu:0000:4c:00"
DAY = 86400


def gpu(serial, uuid=None, subject=SLOT):
    return Gpu(subject, State.HEALTHY, uuid=f"GPU-{serial}" if uuid is None else uuid, product="H100", serial=serial)


SIBLING = gpu("s9", subject="gpu:0000:5d:00")


class Timeline:
    """Each step is one transaction, a minute after the last."""

    def __init__(self):
        self.view, self.now, self.told = View(), datetime(2027, 1, 1, tzinfo=UTC), []

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def fault(self, code="xid-79", uuid="GPU-a1", **more):
        fields = fault(code, uuid=uuid) | {"severity": Severity.CRITICAL, "since": self.now} | more
        return Fault(**{key: value for key, value in fields.items() if key != "ago"})

    def event(self, code="xid-79", **more):
        usual = {"time": self.now, "type": EventType.OPENED, "subject": SLOT, "severity": Severity.CRITICAL}
        return Event(code=code, message=f"{code}!", **usual | more)

    def report(self, name, *gpus, faults=(), events=(), boot="1", silent=False, maintenance=None, **more):
        verdict = Verdict(node=name, state=State.HEALTHY, gpus=gpus, faults=tuple(faults), **more)
        node = NodeRecord(verdict=verdict, since=self.now, boot_id=boot, silent=silent, maintenance=maintenance)
        self.store(name, node, events)

    def store(self, name, node, events=()):
        self.wait(60)
        tx = Transaction(self.view, {}, None, self.now)
        tx[NODES][name] = node
        for event in events:
            history.add_event(tx, name, event)
        parts.follow_parts(tx)
        self.view.apply(tx.changes)
        self.told += [json.loads(row["data"])["message"] for row in tx.events if row["code"] == "gpu-returned"]

    def goes_bad(self, name, *gpus):
        self.report(name, *gpus)
        self.report(name, *gpus, faults=[self.fault(uuid=gpus[0].uuid)], events=[self.event()])

    def of(self, serial):
        (found,) = parts.history_of(self.view, serial)
        return found

    def places(self, serial):
        return [stay.node + ("" if stay.until else " now") for stay in self.of(serial).stays]

    def returned(self):
        return [(each.name, each.node) for each in parts.returned_gpus(self.view)]


@pytest.fixture
def fleet():
    return Timeline()


def test_a_bad_gpu_is_known_after_months_and_its_replacement_is_not_blamed(fleet):
    fleet.report("n1", gpu("a1"))
    began = fleet.now
    fleet.report("n1", gpu("a1"), faults=[fleet.fault()], events=[fleet.event()])
    for clears_on in (ClearsOn.OPERATOR, ClearsOn.VERIFICATION):  # the agent gives the old fault the new UUID
        fleet.report("n1", gpu("b2"), faults=[fleet.fault(uuid="GPU-b2", since=began, clears_on=clears_on)], boot="2")
    assert (fleet.places("a1"), fleet.of("b2").past, fleet.returned()) == (["n1"], "", [])

    fleet.store("n1", None)
    fleet.wait(200 * DAY)
    fleet.report("n2", gpu("a1", "GPU-reflashed"))
    assert fleet.told == ["GPU a1 is back, in n2 at gpu:0000:3b:00; it had xid-79 on n1"]
    assert (fleet.places("A1 "), fleet.returned()) == (["n1", "n2 now"], [("a1", "n2")])
    assert fleet.of("gpu-a1") == fleet.of("reflashed") == fleet.of("a1")

    fleet.report("n2", gpu("c3"))
    assert (fleet.returned(), fleet.of("a1").returned) == ([], None)


def test_gpus_with_no_past_have_no_record_and_are_found_all_the_same(fleet):
    fleet.report("n1", gpu("a1"), gpu("a2", subject=OTHER_SLOT))
    fleet.report("n2", gpu("a1"))  # n1 has not said that it lost it
    assert not fleet.view[GPU_RECORDS]
    assert fleet.places("a1") == ["n1", "n2 now"]
    assert [each.name for each in parts.search_gpus(fleet.view, "A")] == ["a1", "a2"]
    assert [each.name for each in parts.search_gpus(fleet.view, "a", limit=1)] == ["a1"]
    assert parts.history_of(fleet.view, "a") == parts.search_gpus(fleet.view, " ") == ()
    fleet.store("n2", None)
    assert (fleet.places("a1"), fleet.told) == (["n1", "n2"], [])


def test_a_node_that_still_lists_a_gpu_does_not_take_it_back(fleet):
    fleet.goes_bad("n1", gpu("a1"))
    fleet.report("n2", gpu("a1"))
    for _ in range(2):
        fleet.report("n1", gpu("a1"), SIBLING, faults=[fleet.fault("gpu-missing")], events=[fleet.event("gpu-missing")])
    assert (fleet.places("a1"), fleet.of("a1").past, len(fleet.told)) == (["n1", "n2 now"], "xid-79 on n1", 1)


@pytest.mark.parametrize("serial", ["N/A", "[N/A]", "0", "0000000000000", "0x0", "Not Specified", "FFFFFFFF", ""])
def test_a_placeholder_is_no_serial_number(fleet, serial):
    fleet.goes_bad("n1", gpu(serial, "GPU-one"))
    fleet.store("n1", None)
    fleet.report("n2", gpu(serial, "GPU-two"))
    assert not fleet.told
    fleet.report("n3", gpu(serial, "GPU-one"))
    assert fleet.returned() == [("GPU-one", "n3")]


def test_gpus_that_share_a_serial_number_keep_their_own_pasts(fleet):
    board = gpu("b1", "GPU-left"), gpu("b1", "GPU-right", OTHER_SLOT)
    fleet.goes_bad("n1", *board)
    fleet.report("n1")
    fleet.report("n2", *board)
    assert [(each.uuid, each.node, each.past) for each in parts.history_of(fleet.view, "b1")] == [
        ("GPU-left", "n2", "xid-79 on n1"),
        ("GPU-right", "n2", ""),
    ]
    fleet.goes_bad("vm1", gpu("b7", "GPU-first"))
    fleet.report("vm2", gpu("b7", "GPU-second"))  # while the first still works
    assert len(fleet.told) == 1


def test_only_the_gpus_own_critical_faults_make_a_bad_past(fleet):
    others = [{"shared": True}, {"observed": True}, {"code": "gpu-vbios"}, {"code": "part-replaced"}]
    events = [*(fleet.event(**each) for each in others), fleet.event("xid-13", type=EventType.JOB_ERROR)]
    fleet.report("n1", gpu("a1"), SIBLING, faults=[fleet.fault(**each) for each in others], events=events)
    work = Maintenance(until=fleet.now + timedelta(days=1), by="ops", reason="")
    fleet.report("n1", gpu("a1"), SIBLING, faults=[fleet.fault("gpu-missing")], maintenance=work)
    assert not fleet.view[GPU_RECORDS]
    fleet.report("n1", gpu("a1"), events=[fleet.event("ecc-corrected", severity=Severity.WARNING)])
    fleet.report("n2", gpu("a1"))
    assert ([each.code for each in fleet.of("a1").faults], fleet.told) == (["ecc-corrected"], [])


def test_a_fault_counts_once_whichever_of_its_event_and_its_verdict_comes_first(fleet):
    fleet.report("n1", gpu("a1"))
    for event_first in (True, False):
        opened, event = fleet.fault(), fleet.event()
        fleet.report("n1", gpu("a1"), events=[event] * event_first)
        fleet.report("n1", gpu("a1"), faults=[opened])
        fleet.report("n1", gpu("a1"), faults=[opened], events=[event] * (not event_first))
    fleet.report("n1", gpu("a1"), events=[fleet.event("remap-pending", severity=Severity.WARNING)])
    worse = fleet.event("remap-pending", type=EventType.CHANGED, was=Severity.WARNING)
    fleet.report("n1", gpu("a1"), events=[worse])
    assert (fleet.of("a1").past, len(fleet.of("a1").faults)) == ("xid-79 (2 times), remap-pending on n1", 3)


def test_events_from_the_hubs_absence_go_to_the_gpu_that_was_in_the_slot(fleet):
    fleet.report("n1", gpu("a1"))
    events = []
    for fields in ({"code": "xid-79"}, {"code": "replaced", "type": EventType.ACTION}, {"code": "xid-48"}):
        fleet.wait(DAY)
        events.append(fleet.event(**fields))
    fleet.report("n2", gpu("a1"))  # its new node connects first
    fleet.report("n1", gpu("b2"), boot="2")
    fleet.report("n1", gpu("b2"), boot="2", events=events)
    assert (fleet.of("a1").past, fleet.of("b2").past) == ("xid-79 on n1", "xid-48 on n1")
    assert (fleet.returned(), len(fleet.told)) == ([("a1", "n2")], 1)

    fleet.report("n3", gpu("c3"), events=events)  # a node that the hub never knew
    assert fleet.of("c3").past == "xid-48 on n3"


def test_falling_off_the_bus_is_no_absence_but_a_boot_without_the_gpu_is(fleet):
    fleet.goes_bad("n1", gpu("a1"))
    missing = {"faults": [fleet.fault("gpu-missing", check="gpu")], "checks": (CheckResult("gpu", "fail"),)}
    fleet.report("n1", gpu("a1"), SIBLING, **missing)
    fleet.report("n1", gpu("a1"), boot="2", faults=missing["faults"], waiting_for=("gpu",))
    fleet.report("n1", boot="2", waiting_for=("gpu",))  # its store was lost
    fleet.report("n1", gpu("a1"), boot="2")
    fleet.report("n1", gpu("a1", subject=OTHER_SLOT), boot="3")
    fleet.report("n1", gpu("a1"), boot="4")
    assert not fleet.told

    fleet.report("n1", gpu("a1"), SIBLING, boot="5", **missing)
    fleet.report("n1", gpu("a1"), boot="6", waiting_for=("gpu",))
    assert not fleet.of("a1").node
    fleet.report("n1", gpu("a1"), boot="6")
    assert fleet.returned() == [("a1", "n1")]


def test_a_dead_driver_counts_against_no_gpu(fleet):
    gpus = gpu("a1"), SIBLING
    fleet.report("n1", *gpus)
    faults = [fleet.fault("gpu-missing", each.uuid, subject=each.subject, check="gpu") for each in gpus]
    fleet.report("n1", *gpus, boot="2", faults=faults, checks=(CheckResult("gpu", "fail"),))
    fleet.report("n1", *gpus, boot="3", events=[fleet.event("gpu-missing", subject=each.subject) for each in gpus])
    assert not fleet.view[GPU_RECORDS]
    fleet.report("n1", *gpus, boot="3", events=[fleet.event("gpu-missing")])
    assert fleet.of("a1").past == "gpu-missing on n1"


@pytest.mark.parametrize(
    ("forgotten", "days", "boot", "returns"),
    [(True, 0, "1", 0), (True, 0, "2", 1), (False, 1, "2", 0), (False, 8, "2", 1)],
)
def test_a_node_that_was_away_brings_its_bad_gpu_back(fleet, forgotten, days, boot, returns):
    fleet.goes_bad("n1", gpu("a1"))
    fleet.store("n1", None) if forgotten else fleet.report("n1", gpu("a1"), silent=True)
    fleet.wait(days * DAY)
    fleet.report("n1", gpu("a1"), boot=boot)
    fleet.report("n1", gpu("a1"), boot=boot + "0")
    assert len(fleet.told) == len(fleet.returned()) == returns


def test_the_limits_spare_critical_faults(fleet, monkeypatch):
    monkeypatch.setattr(gpu_histories, "MAX_HISTORIES", 10)
    fleet.goes_bad("n1", gpu("a1"))
    fleet.report("n1", gpu("a1"), events=[fleet.event("gpu-hot", severity=Severity.WARNING)] * 60)
    for number in range(30):
        fleet.report("n1", gpu(f"c{number}"))
    assert len(fleet.view[GPU_RECORDS]) == len(fleet.view[GPU_KEYS]) <= 10
    assert (fleet.of("a1").past, len(fleet.of("a1").faults)) == ("xid-79 on n1", gpu_histories.MAX_FAULTS)


def test_the_command_tells_a_history_that_outlasts_a_restart(hub):
    hub.start()
    odd = Gpu(SLOT, State.HEALTHY, uuid="GPU-a1", serial="a1", product="H100\x1b[2J\tx")
    hub.node("n1", gpus=(odd,)).tell(fault(uuid="GPU-a1"), gpus=(odd,))
    hub.command("forget", hosts="n1")
    assert hub.cli("gpu").stderr == "no GPU with a bad past has come back\n"
    hub.stop()
    hub.start().node("n2", gpus=(odd,))
    hub.client.change_notes(NoteRequest(hosts="n2", text="RMA-7"))

    lines = hub.cli("gpu", "a1").stdout.splitlines()
    assert lines[:2] == ["GPU a1 (H100 x, GPU-a1) is in n2", "It came back with a bad past: xid-79 on n1"]
    assert [line.split()[3:5] for line in lines[2:6]] == [
        ["n1", "seen"],
        ["n1", "critical"],
        ["n1", "left"],
        ["n2", "seen"],
    ]
    assert "RMA-7" in lines[-1]
    assert "GPU a1 is back, in n2; it had xid-79 on n1" in hub.cli("status").stdout
    assert [(event.node, event.subject) for event in hub.events("gpu-returned")] == [("n2", SLOT)]
    status, _, body = ask(hub, "/api/v1/gpus?serial=a")
    assert status == 400 and "did you mean a1?" in body


@pytest.mark.usefixtures("outside_any_job")
def test_real_agents_move_a_gpu_that_failed_while_the_hub_was_away(lite_hub, new_agent, library, tmp_path):  # noqa: F811
    def start(name):
        nvml, agent = StandIn(tmp_path / name, count=2, library=library), lite_hub.enrol(new_agent(), name)
        agent.options["root"], agent.env = Machine(tmp_path / f"{name}-root").root, nvml.env
        agent.check("gpu", "gpu")
        return nvml, agent.start()

    def find(serial):
        return lite_hub.client.get("gpus", GpuHistories, serial=serial).gpus

    lite_hub.start()
    (first, one), (second, two) = start("n1"), start("n2")
    until(lambda: [len(node.gpus) for node in lite_hub.status().nodes] == [2, 2], "the hub to know the GPUs")
    bad = first.gpus[1]
    lite_hub.stop()
    first.set(1, remap_failed=1)
    assert one.client.run().state == "unhealthy"
    first.swap(1)
    until(lambda: one.client.run().gpus[1].serial != bad["serial"], "the replacement")
    lite_hub.start()
    until(lambda: find(bad["serial"])[0].past, "the fault's event")

    second.set(0, uuid=bad["uuid"], serial=bad["serial"])
    two.client.run()
    (found,) = until(lambda: find(""), "the GPU to be back")
    assert (found.serial, found.node, found.past) == (bad["serial"], "n2", "remap-failed on n1")
    assert not find(first.gpus[1]["serial"])[0].faults
    assert lite_hub.cli("gpu").stdout.split()[:3] == [bad["serial"], "n2", second.subject(0)]
