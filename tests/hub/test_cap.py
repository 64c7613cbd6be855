"""`max_out`: the hub's decisions, with made-up nodes, and then with real agents."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from agents import LONG_CAP_QUESTION, patched, until
from hubs import fault, metric
from receivers import DIRECT, QUICK, Receiver

from nodevet.api.node_count import NodeCountOrZero
from nodevet.errors import BadInput
from nodevet.model import Maintenance


def misfire(code="script-failed", **more):
    return fault(code, check="probe", subject="node", remedy="investigate", **{"cappable": True} | more)


def asks(node, **more):
    """Why the hub keeps the node in, or "" if it may go out."""
    return node.ask(standing=node._standing([misfire(capped=True, **more)], state="degraded")).capped


def capped(*nodes):
    return [bool(node.ask().capped) for node in nodes]


def test_the_limit_is_a_number_or_a_share_and_may_be_nothing():
    limits = [NodeCountOrZero.parse(text).of(25) for text in (0, "0%", "0.0 %", 3, "10%", "1%")]
    assert limits == [0, 0, 0, 3, 2, 1]
    for bad in (-1, "ten", 1.5, True, "", "-1%", [1]):
        with pytest.raises(BadInput, match="not a number of nodes"):
            NodeCountOrZero.parse(bad)


def test_only_unproven_faults_use_up_the_cap_and_a_freed_slot_is_taken(hub):
    hub.start(max_out=2, silent_after="1h", incident_nodes=9, incident_within="1s")
    hub.node("proven", faults=[fault(cappable=False), misfire("other")])
    hub.node("proven-old", faults=[fault()])
    hub.node("starting", state="pending")
    until_later = datetime.now(UTC) + timedelta(hours=1)
    hub.node("planned", faults=[misfire("other")], maintenance=Maintenance(until_later, "ops", ""))
    first, second, third, fourth = nodes = [hub.node(f"gpu{number}") for number in range(1, 5)]
    assert asks(first, ago=900) == asks(second, code="another-cause") == ""
    assert asks(third, ago=60).endswith("nodevet fleet agree 1") and asks(fourth)
    (incident,) = hub.status().incidents
    assert (incident.hosts, incident.capped) == ("gpu[1,3-4]", "gpu[3-4]")
    assert "kept in service" in third.permit()
    assert [metric(hub, name) for name in ("nodes_capped", "max_out_used", "max_out_limit")] == [2, 2, 2]

    old = hub.node("old", faults=[misfire(cappable=None)])  # it can't be capped, and takes nobody's slot
    assert capped(old, *nodes) == [False, False, False, True, True]
    second.tell()
    assert capped(third, fourth) == [True, True]
    old.tell()
    assert capped(first, third, fourth) == [False, False, True]
    until(lambda: third.ask() and [order.verb for order in third.orders][-1:] == ["ask-cap"], "it to be told at once")

    hub.command("agree", incident=1)
    assert capped(fourth) == [False] and asks(second) == ""
    assert metric(hub, "max_out_used") == 0
    for node in nodes:
        node.tell()
    assert [bool(asks(node)) for node in nodes] == [False, False, True, True]  # the agreement has ended


def test_nodes_that_ask_at_once_get_no_more_than_the_cap(new_hub):
    hubs = [new_hub().start(max_out="10%", silent_after="1h")]
    if hubs[0].options["database"]:
        hubs.append(new_hub().start(max_out="10%", silent_after="1h"))
    nodes = [hubs[number % len(hubs)].node(f"gpu{number:02}") for number in range(30)]
    with ThreadPoolExecutor(30) as pool:
        assert [*pool.map(asks, nodes)].count("") == 3
    until(lambda: [each.count for each in hubs[0].status().incidents] == [30], "one incident")


def test_a_silent_node_gives_up_its_slot(lite_hub):
    first, second = (lite_hub.start(max_out=1, silent_after="6s").node("gpu1"), lite_hub.node("gpu2"))
    first.tell(misfire())
    assert asks(second)
    until(lambda: capped(second) == [False], "the slot to be passed on")
    assert lite_hub.states()["gpu1"] == "silent"


def test_an_incident_does_not_call_a_silent_node_in_service(lite_hub):
    assert asks(lite_hub.start(max_out=0, silent_after="1s").node("gpu1"))
    lite_hub.shows(gpu1="silent")
    (incident,) = lite_hub.status().incidents
    assert (incident.hosts, incident.capped) == ("gpu1", "")
    assert "agree" not in str(incident.commands)


def start_fleet(hub, new_agent, size, prefix=(), **options):
    """Real agents that know of the cap, and their scripts."""
    agents = [hub.enrol(new_agent(), f"gpu{number}") for number in range(size)]
    probes = [agent.switch(**options) for agent in agents]
    with ThreadPoolExecutor(size) as pool:
        [*pool.map(lambda agent: agent.start(prefix=prefix), agents)]
    for agent in agents:  # its events follow the welcome
        until(lambda agent=agent: agent.options["node"] in {each.node for each in hub.events("started")}, "the hub")
    return agents, probes


def test_a_script_that_fails_everywhere_at_once(lite_hub, new_agent):
    with contextlib.closing(Receiver()) as web:
        lite_hub.tables["notify"] = {"webhook": [web.url], **QUICK, "group_for": "1s"}
        lite_hub.env |= DIRECT
        hub = lite_hub.start(max_out=1)
        agents, probes = start_fleet(hub, new_agent, 3, patched(LONG_CAP_QUESTION))
        for probe in probes:
            probe.fail()
        with ThreadPoolExecutor(3) as pool:
            gates = [*pool.map(lambda agent: agent.cli("gate", "--fresh").returncode, agents)]
        assert sorted(gates) == [0, 0, 1]
        out = agents[gates.index(1)]
        kept, other = (agent for agent in agents if agent is not out)
        until(lambda: "max_out keeps" in str(web.got), "the notification")

    assert "the hub's max_out allows; to take it out: nodevet fleet agree 1\n" in kept.cli("status").stdout
    assert [event.capped for agent in (out, kept) for event in agent.events("opened")] == [False, True]
    assert kept.cli("run", "--", "false").returncode == 75

    hub.stop()
    hub.start()
    kept.stop()
    job = "run", "--config", kept.config, "--", "true"
    assert kept.cli(*job).returncode == 0
    os.utime(f"{kept.socket}.verdict", (long_ago := time.time() - 60, long_ago))
    assert kept.cli(*job).returncode == 75
    assert kept.start().verdict().is_capped
    hub.shows(**{out.options["node"]: "unhealthy"})
    assert not kept.events("uncapped") + other.events("uncapped") + out.events("capped")

    probes[agents.index(out)].mend()
    out.client.run()
    until(lambda: sorted(hub.states().values()) == ["degraded", "healthy", "unhealthy"], "the slot to be taken")
    assert hub.cli("silence", "@incident-1", "probe", "--for", "1h", "--reason", "it misfires").returncode == 0
    assert [agent.verdict().faults[0].silenced for agent in (kept, other)] == [True, True]
    until(lambda: not hub.status().incidents, "the incident to end")


def test_without_its_hub_a_node_decides_alone_and_then_returns(lite_hub, new_agent):
    hub = lite_hub.start(max_out=0, silent_after="2s")
    (agent,), (probe,) = start_fleet(hub, new_agent, 1)
    hub.process.send_signal(signal.SIGSTOP)
    probe.fail()
    assert agent.client.run().state == "unhealthy"
    hub.process.send_signal(signal.SIGCONT)
    assert agent.becomes("degraded").is_capped
    hub.process.send_signal(signal.SIGSTOP)
    agent.becomes("unhealthy")
    assert agent.events("uncapped")[-1].message == "no longer kept in service: the hub has not answered for 2s"
    hub.process.send_signal(signal.SIGCONT)
    agent.becomes("degraded")
    hub.command("agree", incident=next(each.id for each in hub.status().incidents if each.capped))
    agent.becomes("unhealthy")


def test_a_quiet_nodes_mirror_learns_of_the_cap(lite_hub, agent):
    mirror = agent.options["mirror"] = agent.folder / "gpu017.json"
    lite_hub.start(max_out=0).enrol(agent).tables["fleet"]["heartbeat"] = "1s"
    agent.start()
    until(lambda: mirror.exists() and "patience" in mirror.read_text(), "the mirror")


def test_a_new_check_is_tried_on_a_few_nodes_and_then_enforced(lite_hub, new_agent):
    """The steps of docs/fleet/rollout.md."""
    hub = lite_hub.start(max_out=1)
    agents, _ = start_fleet(hub, new_agent, 2)
    new = '[checks.new]\nkind = "script"\ncommand = ["false"]\nfail_after = 1\n'

    def push(*files):
        for agent in agents:
            (agent.folder / "conf.d").mkdir(exist_ok=True)
            for number, text in enumerate(files, 50):
                (agent.folder / "conf.d" / f"{number}-new.toml").write_text(text)
            assert agent.reload().code == "reloaded"

    def shows(would_drain, *states):
        until(lambda: (hub.status().would_drain, *hub.states().values()) == (would_drain, *states), "the new states")

    push(new + 'mode = "observe"\nhosts = "gpu0"\n')
    shows("gpu0", "degraded", "healthy")
    push(new + 'mode = "observe"\n', '[checks.new]\nhosts = "gpu0"\nmode = "enforce"\n')
    shows("gpu1", "unhealthy", "degraded")
    assert [event.observed for event in agents[0].events("opened", "changed")] == [True, False]
    push(new, "")
    shows("", "unhealthy", "degraded")
    assert agents[1].verdict().is_capped and [event.capped for event in agents[1].events("changed")] == [True]
