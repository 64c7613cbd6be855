import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from agents import PATIENT, nodevet, until


def is_held(task):
    return "waiting for the worker to stop" in task.stderr.readline() and task.poll() is None


@pytest.mark.parametrize("status", [0, 3, 75])
def test_on_a_good_node_the_status_is_the_tasks_own(node, status):
    assert node.start().guard(f"exit {status}").wait(30) == status
    assert (node.stops, node.wrapper.poll()) == (0, None)


def test_only_a_failure_goes_past_the_cache(node):
    node.start("--cache=1h")
    assert (node.guard("true").wait(30), node.health.runs) == (0, 1)
    assert (node.guard("false").wait(30), node.health.runs) == (1, 2)


def test_with_no_wrapper_it_warns_or_refuses():
    done = nodevet("hq", "guard", "echo", "ran")
    assert (done.returncode, done.stdout, "unguarded" in done.stderr) == (0, "ran\n", True)
    done = nodevet("hq", "guard", "--strict", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("requeues", ["0", "9"])
def test_on_a_bad_node_it_starts_nothing_and_outlasts_the_worker(node, requeues):
    node.flag("deaf")
    node.start("--cache=0s").health.fail()
    task = node.guard("touch ran", HQ_INSTANCE_ID=requeues)
    assert is_held(task)
    until(lambda: node.stops, "the request")
    assert task.poll() is None
    node.flag("stopped")
    assert (task.wait(30), node.wrapper.wait(30), node.has("ran")) == (75, 75, False)


def test_a_task_that_comes_before_the_id_waits_for_it(node):
    node.flag("nameless")
    node.start("--cache=0s", "--every=0.05s", wait=False)
    until(lambda: node.has("env"), "the worker")
    task, runs = node.guard("test ! -e nameless"), node.health.runs
    until(lambda: node.health.runs > runs + 10, "the wrapper to go on working")
    (node.folder / "nameless").unlink()
    assert task.wait(30) == 0


def test_a_fault_that_has_cleared_still_counts(node, agent):
    share = agent.switch(shared=True)
    task = node.start(agent=agent.start(), script=False).running("a", "exit 1")
    for change in (share.fail, share.mend):
        change()
        agent.client.run()
    agent.cli("clear", "--all")
    node.flag("deaf", "a")
    assert is_held(task)
    until(lambda: node.stops, "the request")


def test_an_agent_that_dies_over_the_blame_is_asked_again_once_it_is_back(node, agent):
    share = agent.switch(shared=True, timeout="1m")
    node.program = PATIENT
    task = node.start(agent=agent.start()).running("a", "exit 1")
    for change in (share.fail, share.mend):
        change()
        agent.client.run()
    agent.cli("clear", "--all")
    runs = share.runs
    share.does("sleep 60")
    node.flag("deaf", "a")
    until(lambda: share.runs > runs, "the fresh run")
    agent.stop(signal.SIGKILL)
    share.mend()
    agent.start()
    assert is_held(task)


def test_outcomes_go_into_the_agents_history(node, agent):
    node.start(agent=agent.start())
    assert node.guard("true", HQ_TASK_ID="true").wait(30) == 0
    until(lambda: agent.events("job"), "the success, which no guard waits for")
    assert node.guard("false", HQ_TASK_ID="false").wait(30) == 1
    assert [(event.job, event.status) for event in agent.events("job")] == [("1.true", 0), ("1.false", 1)]
    assert "  : " not in agent.cli("history").stdout  # such an event names no check


class TestSharedFault:
    @pytest.fixture
    def share(self, agent):
        share = agent.switch(shared=True)
        agent.start()
        return share

    def hold_one(self, node, agent, share, *options):
        first = node.start("--cache=0s", *options, agent=agent, script=False).running("a")
        share.fail()
        agent.client.run()
        second = node.guard("touch ran")
        sockets = Path(f"/proc/{second.pid}/fd")
        until(lambda: second.poll() or len(os.listdir(sockets)) > 3, "the guard to connect")
        assert node.guard("true", NODEVET_HQ_SOCKET="").wait(30) == 0  # as long as it takes to have run
        assert (node.has("ran"), node.stops) == (False, 0)
        return first, second

    def test_lets_running_tasks_finish(self, node, agent, share):
        first, second = self.hold_one(node, agent, share)
        node.flag("a")
        assert (first.wait(30), node.wrapper.wait(30), second.wait(30), node.has("ran")) == (0, 75, 75, False)

    def test_that_clears_costs_no_stop(self, node, agent, share):
        _, second = self.hold_one(node, agent, share)
        agent.cli("clear", "--all")
        assert (second.wait(30), node.stops) == (0, 0)

    def test_holds_a_task_only_so_long(self, node, agent, share):
        first, _ = self.hold_one(node, agent, share, "--grace=3s")
        assert (node.wrapper.wait(30), first.poll()) == (75, None)


class TestLastChance:
    def test_before_it_the_task_is_requeued(self, node):
        task = node.start().running("a", "exit 3", HQ_INSTANCE_ID="2")
        node.health.fail()
        node.flag("deaf", "a")
        assert is_held(task)

    @pytest.mark.parametrize("status", [0, 3])
    def test_the_periodic_check_waits_for_the_tasks_own_status(self, node, status):
        task = node.start("--every=0.05s").running("a", f"exit {status}", "--max-requeues=1", HQ_INSTANCE_ID="1")
        node.health.fail()
        runs = node.health.runs
        until(lambda: node.health.runs > runs + 5, "more checks")
        assert node.stops == 0
        node.flag("a")
        assert (task.wait(30), node.wrapper.wait(30)) == (status, 75)

    def test_a_task_that_hangs_is_killed(self, node):
        task = node.start("--every=0.05s", "--grace=0.2s").running("a", HQ_INSTANCE_ID="3")
        node.health.fail()
        assert (task.wait(30), node.wrapper.wait(30)) == (-signal.SIGKILL, 75)


def test_a_cancelled_task_blames_nobody(node):
    task = node.start().running("a")
    node.health.fail()
    task.terminate()
    assert (task.wait(30), node.stops) == (128 + signal.SIGTERM, 0)


def test_when_the_wrapper_is_killed_its_guards_wait_and_the_worker_is_stopped(node):
    before = node.start().running("a", "exit 1")
    node.flag("deaf")
    node.wrapper.kill()
    node.wrapper.wait()
    node.flag("a")
    assert is_held(before)
    assert is_held(node.guard("true"))
    until(lambda: node.stops, "the watchdog's request")
    node.flag("stopped")
    until(lambda: not Path(node.env["NODEVET_HQ_SOCKET"]).parent.exists(), "its folder to go")
    assert not node.has("crashed")


def test_the_guard_loads_next_to_nothing(node):
    code = (
        "import sys; before = set(sys.modules); from nodevet.cli.fast_hq import fast;"
        "assert fast(['guard', 'true']) == 0;"
        "print(*(name for name in set(sys.modules) - before if not name.startswith('nodevet')))"
    )
    done = subprocess.run([sys.executable, "-c", code], env=node.start().env, capture_output=True, text=True)
    assert (done.returncode, set(done.stdout.split()) - {"_socket", "fcntl", "gc"}, done.stderr) == (0, set(), "")


def test_in_observe_mode_it_names_the_node_and_leaves_the_status(node, agent):
    probe = agent.switch(mode="observe")
    task = node.start(agent=agent.start(), script=False).running("a", "exit 3")
    probe.fail()
    node.flag("a")
    assert (task.wait(30), node.stops) == (3, 0) and "the node is at fault: probe" in task.stderr.read()
