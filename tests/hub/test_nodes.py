"""Real agents and a real hub: what it sees, and what outages do to that."""

import json
import shutil
import signal
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from hubs import fault, metric, news, same_history

from nodevet.agent.fleet.link import retry_delay
from nodevet.config.hosts import expand, fold
from nodevet.errors import BadInput
from nodevet.model import CheckResult


def test_a_node_is_pending_then_healthy_then_unhealthy_then_silent_then_back(hub, agent, machine):
    hub.start(silent_after="6s")
    probe = agent.switch()
    machine.reboot(uptime=1)
    agent.options |= {"root": machine.root, "boot_grace": "1h"}
    probe.fail()
    hub.enrol(agent).start(settled=False)
    hub.shows(gpu017="pending")
    probe.mend()
    agent.client.run()
    hub.shows(gpu017="healthy")
    agent.client.report("fan \x1b[31mrattles")
    hub.shows(gpu017="unhealthy")
    shown, (told,) = (
        json.loads(agent.cli("status", "--json").stdout),
        json.loads(hub.cli("status", "--json").stdout)["nodes"],
    )
    assert shown.items() <= (told | {"checks": shown["checks"]}).items()
    assert "gpu017: fan rattles" in hub.cli("status").stdout
    agent.process.send_signal(signal.SIGSTOP)
    hub.shows(gpu017="silent")
    agent.process.send_signal(signal.SIGCONT)
    hub.shows(gpu017="unhealthy")
    assert [event.code for event in hub.events("silent", "heard")] == ["silent", "heard"]

    agent.stop()
    assert hub.cli("forget", "GPU017", "--reason", "scrapped").returncode == 0
    assert hub.states() == {}
    assert "scrapped" in hub.cli("history", "--node", "gpu017", "--since", "1h").stdout
    agent.start()
    same_history(hub, agent)


def test_outages_lose_and_double_nothing_and_silence_nobody(hub, agent):
    hub.start(silent_after="6s")
    hub.enrol(agent).start()
    hub.shows(gpu017="healthy")
    for n in range(70):
        agent.client.report(f"fault {n}")
        agent.client.clear(all=True)
        if n == 10:
            hub.stop(signal.SIGKILL)
    until(lambda: agent.events("hub-trouble"), "the agent to miss the hub")
    assert agent.verdict().state == "healthy"
    hub.start()
    same_history(hub, agent)

    troubles = len(agent.events("hub-trouble"))
    hub.process.send_signal(signal.SIGSTOP)
    agent.client.report("during the pause")
    until(lambda: len(agent.events("hub-trouble")) > troubles, "a pause longer than silent_after")
    hub.process.send_signal(signal.SIGCONT)
    hub.shows(gpu017="unhealthy")
    until(lambda: len(agent.events("hub-reached")) > troubles, "the agent to be back")
    same_history(hub, agent)
    assert not hub.events("silent")


def test_a_node_that_died_while_the_hub_was_down_is_found(hub):
    hub.start().node("gpu001")
    hub.stop(signal.SIGKILL)
    hub.start(silent_after="1s").shows(gpu001="silent")


@pytest.mark.parametrize("meanwhile", [0, 9])
def test_a_store_that_was_put_back_loses_and_doubles_nothing(lite_hub, agent, meanwhile):
    hub = lite_hub
    hub.start()
    hub.enrol(agent).start().stop()
    shutil.copytree(agent.state_dir, agent.folder / "backup")
    agent.start()
    for n in range(5):
        agent.client.report(f"fault {n}")
    same_history(hub, agent)
    agent.stop()
    shutil.rmtree(agent.state_dir)
    shutil.copytree(agent.folder / "backup", agent.state_dir)
    hub.stop()
    agent.start()
    for n in range(meanwhile):
        agent.client.report(f"later {n}")
    hub.start()
    until(lambda: len(hub.events("opened")) >= 5 + meanwhile and len(hub.events("started")) >= 3, "the new events")
    assert (len(hub.events("started")), len(hub.events("opened"))) == (3, 5 + meanwhile)


def test_odd_values_from_a_node_harm_nobody(hub):
    hub.start()
    for n in range(4):
        node = hub.node(f"gpu{n}", checks=[CheckResult("c", "pass", float("nan"))])
        node.tell(fault(subject="mount:\0" + "x" * 6000, ago=2020 * 365 * 86400 * (n < 3)))
    hub.stop()
    assert hub.start().status().incidents[0].count == 4


@pytest.mark.parametrize("hosts", ["g[1-99_999_999]", "g[1-999999]", "a[1-999]b[1-999]", "g[1-", "g[3-1]", "g*"])
def test_a_wrong_host_list_is_refused(hosts):
    with pytest.raises(BadInput, match="host list"):
        expand(hosts)


def test_host_lists_fold_and_expand():
    names = ["gpu009", "gpu010", "gpu1", "ip-10-1-2-3", "ip-10-1-2-4", "login", "r1n2-ib", "r1n3-ib"]
    assert fold(names) == "gpu[1,009-010],ip-10-1-2-[3-4],login,r1n[2-3]-ib"
    assert sorted(expand(f"\ufeff{fold(names).upper()} , login\r\n")) == names


@pytest.mark.parametrize("skew", [-30 * 365 * 86400, 86400])
def test_a_wrong_clock_is_corrected(lite_hub, skew):
    node = lite_hub.start().node("gpu001", skew=skew)
    node.tell(fault(ago=60))
    node.record({"type": "opened"})
    (shown,), (event,), now = lite_hub.status().nodes, lite_hub.events("opened"), datetime.now(UTC)
    assert abs(shown.faults[0].since - (now - timedelta(seconds=60))) < timedelta(seconds=10)
    assert abs(event.time - now) < timedelta(seconds=10)


def test_status_groups_by_cause_and_history_pages(hub):
    hub.start(incident_nodes=99)
    for n in range(1, 7):
        node = hub.node(f"gpu{n:03}")
        node.tell(fault(subject=f"gpu:0000:3{n}:00") if n != 4 else fault("hung", check="home", subject="mount:/home"))
    assert [(each.cause, each.hosts) for each in hub.status().causes] == [
        ("xid-79", "gpu[001-003,005-006]"),
        ("home mount:/home hung", "gpu004"),
    ]
    moment = node.now()
    for _ in range(21):
        node.record(*[{"type": "job", "time": moment, "message": "nul \0"}] * 100)
    assert [event.id for event in hub.events("job", node="gpu006")] == list(range(1, 2101))
    assert not list(hub.client.history("gpu006", until=moment - timedelta(seconds=1)))


def test_agents_do_not_return_in_step():
    pauses = sorted(retry_delay(5, 10, 60) for _ in range(1000))
    assert pauses[100] < 3 < 12 < pauses[900] <= 15


def test_a_node_on_its_last_good_configuration_is_shown(lite_hub):
    hub = lite_hub.start()
    hub.node("gpu1")
    node = hub.node("gpu2", reload_error="line 3: unknown key")
    assert "last good configuration (see reload_error): gpu2\n" in hub.cli("status").stdout
    assert json.loads(hub.cli("status", "--json").stdout)["reload_failed"] == "gpu2"
    assert "last good configuration" in news(hub)["changes"]["panels"]["causes"]
    assert metric(hub, "nodes_reload_failed") == 1
    node.tell()
    assert (hub.status().reload_failed, metric(hub, "nodes_reload_failed")) == ("", 0)
