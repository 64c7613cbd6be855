"""Permits and incidents."""

from datetime import UTC, datetime

import pytest
from agents import Switch, until
from hubs import fault

from nodevet.api.fleet import Disruption
from nodevet.hub import brake, incidents, nodes
from nodevet.hub.records import NodeReport
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction, View
from nodevet.model import ClearsOn, Fault, Remedy, Scope, Severity, State, Verdict


def sick(hub, count, **options):
    """Each with a fault of its own, so that there is no incident."""
    return [hub.node(f"gpu{n:03}", faults=[fault(f"code-{n}")], **options) for n in range(count)]


def test_the_caps_hold_and_a_permit_outlives_its_reboot(hub):
    hub.start(per_hour=2)
    first, second, third = sick(hub, 3)
    assert first.permit("evict") == first.permit("reboot") == ""
    assert "limit of 1 at once" in second.permit()
    first.tell()  # an operator cleared it, but the reboot is still to come
    first.hang_up()
    hub.stop()
    hub.start()
    first, second, third = hub.node("gpu000", boot_id="second", state="pending"), hub.node("gpu001"), hub.node("gpu002")
    assert "at once" in second.permit()
    first.tell()
    assert second.permit("evict") == ""
    second.tell()
    assert "limit of 2 an hour" in third.permit()


def test_the_nodes_of_an_incident_are_refused_without_a_pass_over_all_nodes(monkeypatch):
    tx, options = Transaction(View(), {}, None, datetime.now(UTC)), HubOptions(incident_nodes=2)
    terms = {"severity": Severity.CRITICAL, "scope": Scope.NODE, "remedy": Remedy.REBOOT, "clears_on": ClearsOn.REBOOT}
    lost = Fault(check="kernel", subject="node", code="xid-79", message="", since=tx.now, **terms)
    for name in ("gpu1", "gpu2"):
        nodes.apply_report(tx, name, NodeReport(verdict=Verdict(node=name, state=State.UNHEALTHY, faults=(lost,))))
    assert "incident 1" in brake.request_permit(tx, "gpu1", Disruption.REBOOT, options).reason
    monkeypatch.delattr(incidents, "update_incidents")
    assert "incident 1" in brake.request_permit(tx, "gpu2", Disruption.REBOOT, options).reason


def test_a_permit_expires(hub):
    hub.start(permit_for="1s", per_hour=9)
    first, second = sick(hub, 2)
    assert first.permit("reset_gpu") == ""
    until(lambda: hub.events("permit-ended"), "the expiry")
    assert second.permit() == ""


def test_evictions_that_never_end_do_not_keep_the_permit(lite_hub):
    first, second = sick(lite_hub.start(permit_for="1s", per_hour=9), 2)
    until(lambda: "others get a turn" in first.permit("evict"), "the permit to run out")
    assert second.permit() == ""


def test_a_pause_stops_also_those_under_way(hub):
    (node,) = sick(hub.start(), 1)
    assert node.permit("evict") == ""
    assert hub.cli("pause", "--reason", "demo day").returncode == 0
    assert node.permit().endswith("has paused the fleet: demo day")
    assert "Paused by" in hub.cli("status").stdout
    assert hub.cli("resume").returncode == 0
    assert node.permit() == ""


def test_one_fault_on_many_nodes_is_one_incident_that_holds_permits(hub):
    hub.start(at_once=9, per_hour=9)
    labels = {"nvidia.com/gpu.clique": "a.1", "nvidia.com/cuda.driver-version.full": "580.65.06"}
    nodes = [hub.node(f"gpu{n:03}", labels=labels | {"nvidia.com/gpu.clique": f"a.{n // 4}"}) for n in range(6)]
    nodes[5].tell(fault(ago=86400))
    for n, node in enumerate(nodes[:4]):
        node.tell(fault(subject=f"gpu:0000:3{n}:00", check=("gpu", "kernel")[n % 2]))
    (incident,) = hub.status().incidents
    assert (incident.hosts, incident.shared) == ("gpu[000-003]", ("NVLink clique a.0",))
    assert "nodevet fleet agree 1" in nodes[0].permit()
    assert nodes[5].permit() == ""
    assert "no incident 2 is open" in hub.cli("agree", "2").stderr
    assert hub.cli("agree", "1").returncode == 0
    assert nodes[0].permit() == ""
    for node in nodes[:4]:
        node.tell()
    assert not hub.status().incidents
    assert [event.code for event in hub.events("incident", "incident-closed")] == ["incident", "incident-closed"]


def test_a_shared_mount_is_named_and_holds_back_no_other_repair(lite_hub):
    hung = fault("hung", check="home", subject="mount:/home", shared=True)
    lite_hub.start()
    nodes = [lite_hub.node(f"gpu{n}", faults=[hung]) for n in range(3)]
    assert lite_hub.status().incidents[0].shared == ("mount /home",)
    nodes[0].tell(fault(), hung)
    assert nodes[0].permit() == ""


@pytest.mark.parametrize("remedy", ["reset_gpu", "reboot"])
def test_a_real_agent_stops_work_at_once_and_repairs_only_with_a_permit(lite_hub, agent, remedy):
    probe, idle, repair = agent.switch(), Switch(agent.folder, "idle"), Switch(agent.folder, "repair")
    commands = {"idle_command": [idle.script], "reset_command": [repair.script], "reboot_command": [repair.script]}
    agent.tables["repair"] = commands | {"every": "0.1s"}
    agent.options["volatile_state"] = False
    lite_hub.start().command("pause")
    lite_hub.stop()
    lite_hub.enrol(agent).start()
    probe.finds({"outcome": "fail", "subject": "gpu:0000:3b:00", "code": "bad", "remedy": remedy})
    assert agent.client.run().state == "unhealthy"
    until(lambda: "no permit: no hub listens" in agent.verdict().repair, "repair to wait for the hub")
    lite_hub.start()
    until(lambda: "has paused the fleet" in agent.verdict().repair, "repair to wait for the pause")
    assert not repair.runs
    lite_hub.command("resume")
    until(lambda: repair.runs, "the repair")
    assert lite_hub.events("permit")


def test_an_incident_that_disrupts_nothing_holds_no_permit_back(lite_hub):
    hub, script = lite_hub.start(), fault("script-failed", check="site", subject="node", remedy="investigate")
    nodes = [hub.node(f"gpu{n}", faults=[script]) for n in range(3)]
    assert [each.disruptive for each in hub.status().incidents] == [False]
    assert "No permits" not in hub.cli("status").stdout
    nodes[0].tell(script, fault(evicts=True))
    assert nodes[0].permit("evict") == ""

    nodes[2].tell(script | {"evicts": True})  # its check is given `evict = true`
    assert "part of incident 1" in nodes[2].permit("evict")
    assert "No permits until: nodevet fleet agree 1" in hub.cli("status").stdout


def test_an_older_agent_evicts_for_any_fault_of_its_own(lite_hub):
    nodes = [lite_hub.start().node("gpu0"), lite_hub.node("gpu1"), lite_hub.node("gpu2")]
    for node in nodes:
        node.old = True
        node.tell(fault("script-failed", remedy="investigate"))
    assert [each.disruptive for each in lite_hub.status().incidents] == [True]
    assert "part of incident 1" in nodes[0].permit("evict")
