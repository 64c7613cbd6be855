import os
import signal
from pathlib import Path

import pytest
from agents import NEVER_STALLED, NODEVET, toml, until


def test_no_worker_starts_on_a_bad_node(node):
    node.health.fail("no licence")
    assert node.start(wait=False).wrapper.wait(30) == 75
    assert "was not started: health.sh: no licence" in node.log
    assert not node.has("env")


def test_a_script_that_hangs_is_a_failure(node):
    node.health.does("sleep 600")
    node.program = *NEVER_STALLED, *NODEVET
    assert node.start("--health-timeout=2s", wait=False).wrapper.wait(30) == 75


def test_so_is_one_that_lacks_a_program(node):
    node.health.does("no-such-program")
    assert node.start(wait=False).wrapper.wait(30) == 75


def test_with_no_agent_and_no_script_it_runs_the_checks_itself(node):
    config = node.folder / "nodevet.toml"
    probe = {"kind": "script", "command": [node.health.script], "fail_after": 1}
    config.write_text(toml({"agent": {"default_checks": False}, "checks.probe": probe}))
    node.start("--config", config, "--every=0.1s", script=False).health.fail()
    assert node.wrapper.wait(30) == 75
    assert "probe: it is broken" in node.log


def test_the_periodic_check_stops_it_by_request_and_tries_again(node):
    node.flag("stop-fails-once")
    node.start("--every=0.1s").health.fail()
    assert (node.wrapper.wait(30), node.stops, node.has("crashed")) == (75, 2, False)


def test_the_agents_fault_stops_it_at_once(node, agent):
    node.start(agent=agent.start(), script=False)
    agent.cli("report", "smoke")
    assert (node.wrapper.wait(30), node.has("crashed")) == (75, False)


def test_it_rejoins(node):
    node.start("--every=0.05s", "--rejoin").health.fail()
    node.says("waiting for the node")
    runs = node.health.runs
    until(lambda: node.health.runs > runs + 4, "more failures")
    assert node.log.count("has joined") == 1
    node.health.mend()
    node.says("has joined", 2)
    assert node.guard("true").wait(30) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_to_its_group_becomes_a_stop_request(node, number):
    folder = Path(node.start("--rejoin").env["NODEVET_HQ_SOCKET"]).parent
    assert folder.stat().st_mode & 0o77 == 0
    assert "HQ_OUTPUT_MODE" not in node.env
    os.killpg(node.wrapper.pid, number)
    assert (node.wrapper.wait(30), node.stops, node.has("crashed"), folder.exists()) == (0, 1, False, False)


def test_a_signal_does_not_cut_a_stop_short(node):
    node.flag("deaf")
    node.start("--every=0.1s", "--stop-timeout=4s").health.fail()
    until(lambda: node.stops, "the request")
    node.wrapper.terminate()
    (node.folder / "deaf").unlink()
    node.wrapper.wait(30)
    assert (node.has("stopped"), node.has("crashed")) == (True, False)


def test_signals_are_the_last_resort(node):
    node.flag("deaf", "stubborn")
    node.start("--every=0.1s", "--stop-timeout=0.5s").health.fail()
    assert (node.wrapper.wait(30), node.has("crashed")) == (75, True)
    assert "SIGKILL, which may cost its tasks a crash" in node.log


def test_the_workers_own_status_and_error_pass_through(node):
    node.flag("no-server")
    assert node.start("--rejoin", wait=False).wrapper.wait(30) == 1
    assert "hq: No online server found" in node.log
