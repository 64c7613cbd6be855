"""The tests that the agent starts by itself, with a real agent and scripts for tests."""

import json
import shutil
import signal
from datetime import UTC, datetime, timedelta

import pytest
from agents import start_guard, until

from nodevet.agent import settings
from nodevet.errors import BadInput

GPU = "gpu:0000:3b:00"


@pytest.fixture
def diag(agent, machine):
    agent.options["root"] = machine.root
    machine.write("/proc/1/stat", f"1 (init) S 0 {'0 ' * 20}\n")  # else other tests' guards count as its jobs
    agent.probe = agent.switch()
    return agent.switch("diag", groups=["deep"])


def codes(agent):
    return [fault.code for fault in agent.verdict().faults]


def lists(agent, uuid):
    agent.probe.finds({"outcome": "pass", "subject": GPU, "device": {"uuid": uuid, "serial": uuid[4:]}})


def is_held(agent):
    return any(hold.kind == "test" for hold in agent.verdict().holds)


def test_verify_waits_for_maintenance_outlasts_a_restart_and_tries_an_unknown_again(agent, diag):
    agent.tables["tests"] = {"retry_after": "0.05s"}
    agent.start()
    agent.client.report("a fan rattles")
    both = agent.cli("clear", "--all", "--verify", "--forget")
    assert both.returncode == 2 and "nodevet test" in both.stderr
    diag.does("exec sleep 600")
    assert agent.cli("clear", "reported", "--verify", "--reason", "new fan").returncode == 0
    until(lambda: diag.runs == 1, "the test to begin")
    agent.client.maintenance(datetime.now(UTC) + timedelta(hours=1))
    until(lambda: not is_held(agent), "the test to make way")
    agent.stop()
    diag.finds({"outcome": "unknown", "message": "the GPU is busy"})
    agent.start()
    assert (diag.runs, codes(agent)) == (1, ["reported"])
    agent.client.maintenance(None)
    until(lambda: diag.runs == 5 and not is_held(agent), "a run and three more")
    assert agent.verdict().faults[0].recovery.endswith("the GPU is busy); to try again: nodevet test")
    diag.mend()
    assert not agent.client.test().found_fault
    assert (agent.verdict().state, diag.runs) == ("healthy", 6)


def test_a_replaced_part_waits_for_the_job_and_a_clear_calls_the_test_off(agent, diag, machine):
    lists(agent, "GPU-1651")
    agent.start()
    with start_guard(agent, "echo ready; read line; exit 3") as guard:
        machine.path(f"/proc/{guard.pid}").symlink_to(f"/proc/{guard.pid}")
        lists(agent, "GPU-1652")
        agent.client.run()
        until(lambda: is_held(agent), "the hold")
        (event,) = agent.events("replaced")
        assert "serial number 1651" in event.message and "serial number 1652" in event.message
        agent.client.clear("part-replaced")
        agent.becomes("healthy")
        lists(agent, "GPU-1653")
        assert (agent.client.run().state, diag.runs) == ("unhealthy", 0)
        guard.communicate("\n")
    assert guard.returncode == 3  # its own failure, for which the new part is not blamed
    agent.becomes("healthy")
    assert diag.runs == 1


def test_a_new_node_is_tested_once_also_if_it_is_diskless_and_its_mirror_comes_late(agent, diag, machine):
    (shared := agent.folder / "shared").mkdir()
    agent.options["mirror"] = shared / "{node}.json"
    agent.tables["tests"] = {"new_nodes": True}
    agent.start().becomes("healthy")
    assert diag.runs == 1 and [event.type for event in agent.events("new-node")] == ["opened", "cleared"]
    mirror = shared / "gpu017.json"
    for late in (False, True):
        until(lambda: mirror.exists() and '"holds":[]' in (text := mirror.read_text()) and '"findings"' not in text)
        agent.stop(signal.SIGKILL)
        shutil.rmtree(agent.state_dir)
        machine.reboot(uptime=1000)
        away = shared.rename(agent.folder / "away") if late else shared
        agent.start()
        away.rename(shared)
        agent.client.report("wakes the mirror", severity="warning")
        until(lambda: agent.events("restored"), "the mirror to be read")
        agent.client.clear("operator")
        agent.becomes("healthy")
        assert diag.runs == 1


@pytest.mark.parametrize("late", [False, True])
def test_a_diskless_node_knows_its_old_parts_from_the_mirror(agent, diag, machine, late):
    (shared := agent.folder / "shared").mkdir()
    mirror = agent.options["mirror"] = shared / "mirror.json"
    lists(agent, "GPU-1651")
    agent.start()
    until(lambda: mirror.exists() and "GPU-1651" in mirror.read_text())
    agent.stop(signal.SIGKILL)
    shutil.rmtree(agent.state_dir)
    machine.reboot(uptime=1000)
    lists(agent, "GPU-1652")
    away = shared.rename(agent.folder / "away") if late else shared
    agent.start()
    away.rename(shared)
    agent.client.report("wakes the mirror", severity="warning")
    until(lambda: diag.runs, "the test")
    (event,) = agent.events("replaced")
    assert "serial number 1651" in event.message


def test_an_idle_node_is_tested_gives_way_and_drains_for_what_the_test_finds(agent, diag):
    agent.tables["tests"] = {"every": "2s", "idle_for": "0.1s"}
    diag.does(f"touch {agent.folder}/began; exec sleep 600")
    agent.start()
    until((agent.folder / "began").exists, "the test to begin")
    diag.fail("bandwidth is low")
    assert agent.cli("run", "--", "true").returncode == 0
    assert agent.becomes("unhealthy").reason == "bandwidth is low"


def test_with_a_hub_an_idle_node_is_tested_on_its_permit(agent, diag, lite_hub):
    lite_hub.enrol(agent)
    agent.tables["tests"] = {"every": "7d", "idle_for": "0.1s"}
    agent.start()
    until(lambda: agent.events("hub-trouble"))
    assert not diag.runs
    lite_hub.start()
    until(lambda: diag.runs == 1 and not is_held(agent), "the periodic test")
    assert agent.verdict().state == "healthy"


@pytest.mark.parametrize("diskless", [False, True])
def test_a_known_node_is_not_new_and_its_last_run_is_remembered(agent, diag, diskless):
    mirror = agent.options["mirror"] = agent.folder / "mirror.json"

    def mirrored():
        return json.loads(mirror.read_text())["record"] if mirror.exists() else {}

    agent.start().client.test()
    last_tested = until(lambda: mirrored().get("last_tested"))
    agent.stop()
    if diskless:
        shutil.rmtree(agent.state_dir)
    agent.tables["tests"] = {"every": "7d", "idle_for": "0.05s", "new_nodes": True}
    assert (agent.start().client.run().state, diag.runs) == ("healthy", 1)
    agent.client.report("is written to the mirror")
    until(lambda: mirrored()["faults"])
    assert mirrored()["last_tested"] == last_tested


def test_a_run_on_some_gpus_clears_no_fault_of_the_node(agent, diag):
    lists(agent, "GPU-1651")
    diag.fail("the all-reduce is wrong")
    agent.checks["diag"]["severity"] = "warning"
    agent.start().client.test()
    diag.mend()
    lists(agent, "GPU-1652")
    agent.client.run()
    until(lambda: diag.runs == 2 and not is_held(agent), "the new GPU's test")
    assert [fault.message for fault in agent.verdict().faults] == ["the all-reduce is wrong"]
    agent.client.test()
    assert not codes(agent)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"every": "0s"}, "tests.every"), ({"evrey": "7d"}, "every"), ({"retry_after": "0s"}, "tests.retry_after")],
)
def test_a_mistake_in_the_table_is_named(agent, options, error):
    agent.tables["tests"] = options
    with pytest.raises(BadInput, match=error):
        settings.load(agent.write())
