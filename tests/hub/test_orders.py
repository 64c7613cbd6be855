"""`fleet silence`, `clear` and `maintenance`, on real agents."""

import json

import pytest
from agents import until
from guards import own_process_table


@pytest.fixture
def two(hub, new_agent):
    hub.start(silent_after="6s", incident_nodes=2)
    agents = [hub.enrol(new_agent(), name) for name in ("gpu1", "gpu2")]
    for agent in agents:
        agent.probe = agent.switch()
        own_process_table(agent)
        agent.start()
    hub.shows(gpu1="healthy", gpu2="healthy")
    return agents


def test_one_command_undoes_a_misfiring_check(hub, two):
    for agent in two:
        agent.probe.fail()
        agent.client.run()
    until(lambda: hub.status().incidents, "the incident")
    assert "no check is named 'prob'" in hub.cli("silence", "@all", "prob", "--for", "1h", "--reason", "x").stdout
    assert "no node named gpu[3-4]" in hub.cli("clear", "gpu[1-4]", "--all", "--reason", "x").stderr
    done = hub.cli("silence", "@incident-1", "probe", "--for", "1h", "--reason", "it misfires")
    assert (done.returncode, done.stdout) == (0, "done: gpu[1-2]\n")
    assert [agent.cli("gate").returncode for agent in two] == [0, 0]
    assert "it misfires" in two[0].events("silence")[0].message
    assert not hub.status().incidents


def test_a_clear_waits_for_a_node_that_is_away_and_spares_what_came_later(hub, two):
    here, away = two
    for agent in two:
        agent.client.report("old", code="old")
    access = away.tables.pop("fleet")
    away.reload()
    outcome = json.loads(
        hub.cli("clear", "gpu[1-2]", "operator", "--reason", "mended", "--wait", "1s", "--json").stdout
    )
    assert outcome["waiting"] in ("gpu2", "gpu[1-2]")
    here.becomes("healthy")
    hub.shows(gpu2="silent")
    away.client.report("new", code="new")
    away.tables["fleet"] = access
    away.reload()
    until(lambda: [fault.code for fault in away.verdict().faults] == ["new"], "the clear")


def test_maintenance_is_no_incident_and_its_end_lists_who_did_not_return(hub, two):
    assert hub.command("maintenance", hosts="gpu[1-2]", seconds=3600).done == "gpu[1-2]"
    for agent in two:
        assert agent.verdict().state == "pending"
        agent.stop()
    hub.shows(gpu1="silent", gpu2="silent")
    assert ([each.cause for each in hub.status().causes], hub.status().incidents) == (["maintenance"], ())
    two[0].start()
    hub.shows(gpu1="pending")
    done = hub.cli("maintenance", "gpu[1-2]", "--end", "--reason", "finished")
    assert done.stdout.endswith("not back from maintenance: gpu2\n")
    assert hub.status().not_returned == "gpu2"
    two[1].start()
    hub.shows(gpu1="healthy", gpu2="healthy")
    assert hub.status().not_returned == ""


def test_a_clear_tells_the_node_whether_to_forget(lite_hub):
    node = lite_hub.start().node("gpu1")
    for extra in (["--forget"], []):
        assert lite_hub.cli("clear", "gpu1", "--all", "--reason", "x", "--wait", "0s", *extra).returncode == 0
    until(lambda: node.ask() and len(node.orders) == 2, "both orders")
    assert [order.forget for order in node.orders] == [True, False]
    assert "clear --forget on gpu1" in lite_hub.events("fleet-clear")[0].message
