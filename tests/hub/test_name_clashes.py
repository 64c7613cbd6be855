"""Two agents with one name, and one agent that comes back."""

import json
import signal

import pytest
from agents import until
from hubs import ask, fault, metric, news, same_history


def test_the_clash_is_named_and_the_bad_node_stays_in_view(hub, new_agent):
    hub.start(silent_after="6s")
    bad, good = hub.enrol(new_agent()).start(), hub.enrol(new_agent())
    bad.client.report("it rattles")
    hub.shows(gpu017="unhealthy")
    since = hub.status().nodes[0].since
    good.start()
    until(lambda: bad.events("name-clash") and good.events("name-clash"), "both agents to be told")
    assert "Name clash: several agents report as gpu017" in hub.cli("status").stdout
    shown = json.loads(hub.cli("status", "--json").stdout)
    assert all(f"process {each.process.pid}" in shown["name_clashes"]["gpu017"] for each in (bad, good))
    assert "Name clash" in news(hub)["changes"]["panels"]["causes"] and "Name clash" in ask(hub, "/nodes/gpu017")[2]
    assert metric(hub, "name_clashes") == 1 and "name clash" in bad.log

    hub.stop(signal.SIGKILL)
    hub.start()
    good.client.report("only a warning", severity="warning")
    same_history(hub, bad, good)
    assert hub.status().nodes[0].since == since and not hub.events("gap", "silent")
    assert len([event for event in hub.events("name-clash") if event.by == "hub"]) == 1

    bad.stop()
    hub.shows(gpu017="degraded")
    until(lambda: good.events("name-clash-ended"), "the clash to end")
    assert not hub.status().name_clashes


@pytest.mark.parametrize("skew", [0, -3600, 3600])
def test_namesakes_are_found_whatever_their_clocks_and_get_no_permit(lite_hub, skew):
    first, second = lite_hub.start().node("gpu1", faults=[fault()]), lite_hub.node("gpu1", skew=skew)
    assert lite_hub.states() == {"gpu1": "unhealthy"}
    for _ in range(4 if skew else 1):
        first.ask(), second.ask()
    assert "name clash" in first.permit()
    first.tell()
    assert lite_hub.states() == {"gpu1": "healthy"} and lite_hub.status().name_clashes


def test_a_reboot_that_leaves_its_stream_open_is_no_clash_and_keeps_a_true_gap(hub):
    hub.start(silent_after="8s").node("gpu1", faults=[fault()])
    again = hub.node("gpu1", boot_id="second", skew=-60)
    again.record({"type": "gap"}, {"type": "action"})
    until(lambda: again.ask() and hub.states() == {"gpu1": "healthy"}, "the old stream to be given up")
    assert hub.events("gap") and not hub.events("name-clash", "silent")


def test_restarts_are_no_clash(lite_hub, agent):
    lite_hub.start().enrol(agent).start()
    for how in (signal.SIGKILL, signal.SIGTERM):
        same_history(lite_hub, agent)
        agent.stop(how)
        agent.start()
    agent.reload()
    same_history(lite_hub, agent)
    assert not lite_hub.events("name-clash", "gap")


@pytest.mark.peer
@pytest.mark.parametrize("new_hub", ["postgres"], indirect=True)
def test_namesakes_on_two_hubs(new_hub, new_agent):
    first, second = new_hub().start(), new_hub().start()
    bad, good = first.enrol(new_agent()).start(), second.enrol(new_agent())
    bad.client.report("it rattles")
    second.shows(gpu017="unhealthy")
    since = second.status().nodes[0].since
    good.start()
    until(lambda: bad.events("name-clash") and good.events("name-clash"), "both agents to be told")
    same_history(second, bad, good)
    assert second.status().nodes[0].since == since
