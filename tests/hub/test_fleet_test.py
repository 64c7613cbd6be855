"""`fleet test` and `fleet clear --verify`, on real agents."""

import json
import signal

import pytest
from agents import until
from guards import Commands, own_process_table
from hubs import metric


def speed(agent, value, first=""):
    """Has the agent's test run the shell command `first`, and then report this speed."""
    measurement = {"name": "speed", "value": value, "unit": "GB/s", "better": "higher"}
    agent.bench.does(f"{first}\necho '{json.dumps([{'outcome': 'pass', 'measurements': [measurement]}])}'")


def blocks(agent):
    """Has the agent's test go on until the file that this returns is removed."""
    flag = agent.folder / "blocked"
    speed(agent, 100, f"touch {flag}; while [ -e {flag} ]; do sleep 0.05; done")
    return flag


def start_fleet(hub, new_agent, *speeds):
    agents = [hub.enrol(new_agent(), f"gpu{n}") for n in range(1, len(speeds) + 1)]
    for agent, value in zip(agents, speeds, strict=True):
        agent.bench = agent.switch("bench", groups=["deep"])
        del agent.checks["bench"]["every"]
        own_process_table(agent)
        speed(agent, value)
        agent.start()
    hub.shows(**{agent.options["node"]: "healthy" for agent in agents})
    return agents


def fleet_test(hub, *args):
    done = hub.cli("test", *args, "--json")
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def comparisons(report):
    return {each["node"]: each["comparison"] for each in report["measurements"]}


@pytest.fixture
def commands(tmp_path):
    with Commands(tmp_path) as made:
        yield made


def test_the_slow_node_is_named_though_it_was_tested_first(lite_hub, new_agent):
    slow, *others = agents = start_fleet(hub := lite_hub.start(), new_agent, 70, 100, 101)
    status, report = fleet_test(hub, "gpu[1-2]")
    assert (status, comparisons(report)) == (0, {"gpu1": "not compared", "gpu2": "not compared"})
    assert report["notes"][0].startswith("not compared with peers: bench on gpu[1-2]")

    busy, clash = hub.folder / "busy", hub.folder / "clash"
    for agent, value in zip(agents, (70, 100, 101), strict=True):
        speed(agent, value, f"mkdir {busy} || touch {clash}; sleep 0.05; rmdir {busy}")
    status, report = fleet_test(hub, "@all", "--at-once", "34%")
    assert (status, comparisons(report)) == (1, {"gpu1": "outlier", "gpu2": "ok", "gpu3": "ok"})
    assert [(each["node"], each["subject"], each["name"]) for each in report["outliers"]] == [("gpu1", "node", "speed")]
    assert (report["outliers"][0]["value"], report["outliers"][0]["expected"], report["untested"]) == (70, 100, [])
    assert [each["node"] for each in report["passed"]] == ["gpu2", "gpu3"]
    assert not clash.exists()
    assert [agent.bench.runs for agent in others] == [2, 1]
    assert [fault.code for fault in slow.verdict().faults] == ["outlier"]
    hub.shows(gpu1="unhealthy", gpu2="healthy", gpu3="healthy")

    speed(slow, 99)
    assert hub.cli("clear", "gpu1", "outlier", "--verify", "--reason", "new fan").stdout == "done: gpu1\n"
    slow.becomes("healthy")
    assert slow.bench.runs == 5  # once in each command, twice to confirm, and once to return


def test_a_run_outlasts_the_hubs_restart_and_ctrl_c_cancels_the_next(lite_hub, new_agent, commands):
    first, second = start_fleet(hub := lite_hub.start(), new_agent, 100, 100)
    flag = blocks(first)
    command = commands.start("fleet", "test", "gpu1", "--endpoint", hub.socket)
    until(flag.exists, "the test to begin")
    until(lambda: hub.status().being_tested == "gpu1", "the hub to show the hold")
    assert [(cause.state, cause.cause) for cause in hub.status().causes] == [("pending", "testing")]
    assert (metric(hub, "nodes_being_tested"), metric(hub, 'nodes_out{state="pending"}')) == (1, 0)
    order = hub.command("silence", hosts="gpu1", words=("bench",), code="unrelated", seconds=3600)
    assert order.done == "gpu1"  # the link goes on
    assert "another `fleet test`" in fleet_test(hub, "gpu1")[1]["untested"][0]["reason"]
    hub.stop()
    hub.start()
    until(lambda: metric(hub, "attached_nodes") == 2, "the agents to come back")
    flag.unlink()
    assert command.status() == 0, command.stdout + command.stderr
    assert ("not compared" in command.stdout, first.bench.runs) == (True, 1)

    command = commands.start("fleet", "test", "gpu[1-2]", "--at-once", "1", "--endpoint", hub.socket)
    until(flag.exists, "the test to begin")
    command.process.send_signal(signal.SIGINT)
    assert command.status() == 130
    until(lambda: not first.verdict().holds, "the hold to end")
    assert (first.verdict().state, second.bench.runs) == ("healthy", 0)


def test_an_agent_that_restarts_does_not_run_the_order_again(lite_hub, new_agent, commands):
    (agent,) = start_fleet(lite_hub.start(), new_agent, 100)
    status, report = fleet_test(lite_hub, "gpu1", "--check", "bnech")
    assert (status, "no check is named 'bnech'" in report["untested"][0]["reason"]) == (3, True)
    flag = blocks(agent)
    command = commands.start("fleet", "test", "gpu1", "--endpoint", lite_hub.socket)
    until(flag.exists, "the test to begin")
    agent.stop(signal.SIGKILL)
    flag.unlink()
    agent.start(settled=False)
    assert command.status() == 3
    assert ("restarted during its tests" in command.stdout, agent.bench.runs) == (True, 1)
