"""The blame for a job that fails while the agent is being restarted."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from agents import PATIENT, Agent, Switch, start_guard, until

from nodevet.api.gate import Reply
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job

NEVER = 1000  # seconds


def test_the_users_script_runs_before_the_agent_is_waited_for(agent):
    script = Switch(agent.folder, "mine")
    with start_guard(
        agent.start(), "echo up; read x; exit 1", "--health-check", script.script, program=PATIENT
    ) as guard:
        agent.stop(signal.SIGKILL)
        script.fail("it was brief")
        print(file=guard.stdin, flush=True)
        until(lambda: script.runs == 2, "the script")
        agent.start().client.report("fan rattles")
        assert guard.wait(30) == 75 and "it was brief" in guard.stderr.read()


@pytest.mark.parametrize("options", [[], ["--health-check", "/bin/true"]])
def test_a_job_that_begins_while_the_agent_is_down_waits_for_its_word(agent, options):
    probe = agent.switch()
    agent.start().stop(signal.SIGKILL)
    probe.fail("fan rattles")
    with start_guard(agent, "echo up; exit 1", *options, program=PATIENT) as guard:
        agent.start()
        assert guard.wait(30) == 75 and "fan rattles" in guard.stderr.read()


def test_also_in_the_moment_when_the_new_agent_has_removed_the_old_socket(agent, monkeypatch):
    probe = agent.switch()
    agent.start().stop(signal.SIGKILL)
    probe.fail("fan rattles")
    agent.socket.unlink()
    monkeypatch.setattr("nodevet.jobs.gate.time", Mock(wraps=time, sleep=lambda _: agent.start()))
    assert "fan rattles" in Gate([str(agent.socket)], named=True).blame(Job()).sentence


class Timeline:
    """An agent that is up during spans of seconds and blames the node, with a clock that only waiting moves."""

    def __init__(self, monkeypatch, folder, up, *, checks_take=0, fresh_run_takes=0, has_run=True, named=False):
        self.now, self._up, self._fresh_run_takes = 0, up, fresh_run_takes
        self._socket = folder / "agent.sock"
        if has_run:
            self._socket.touch()
        monkeypatch.setattr("nodevet.jobs.gate.time", Mock(monotonic=lambda: self.now, sleep=self.advance))
        monkeypatch.setattr("nodevet.jobs.gate.ask_first", self._answer)
        fallback = Mock(assess=lambda *_, **__: self.advance(checks_take))
        self.gate = Gate([str(self._socket)], named=named, fallback=fallback)

    def advance(self, seconds):
        self.now += seconds
        assert self.now < 2 * NEVER, "it waits without end"
        if any(start <= self.now for start, _ in self._up):
            self._socket.touch()

    def _answer(self, paths, words, timeout):
        for start, end in self._up:
            if start <= self.now < end:
                takes = 0 if words == ["ping"] else self._fresh_run_takes
                answered = takes < min(timeout, end - self.now)
                self.advance(min(takes, timeout, end - self.now))
                return Reply(75 if answered else 3, "", answered=answered, socket=paths[0])
        return None


@pytest.mark.parametrize(
    ("up", "options", "at_fault", "ends"),
    [
        pytest.param([(9, NEVER)], {}, True, 9, id="back just in time"),
        pytest.param([(11, NEVER)], {}, False, 10, id="back too late"),
        pytest.param([], {"has_run": False}, False, 0, id="none has run here"),
        pytest.param([(2, NEVER)], {"has_run": False, "checks_take": 3}, True, 3, id="first started during the checks"),
        pytest.param([(20, NEVER)], {"checks_take": 30}, True, 30, id="back during slow checks"),
        pytest.param([(3, 15), (17, NEVER)], {"fresh_run_takes": 20}, True, 37, id="dies again over the blame"),
        pytest.param([(0, NEVER)], {"fresh_run_takes": NEVER}, False, 260, id="answers only pings"),
    ],
)
def test_how_long_the_guard_waits(monkeypatch, tmp_path, up, options, at_fault, ends):
    timeline = Timeline(monkeypatch, tmp_path, up, **options)
    assert timeline.gate.blame(Job()).node_at_fault == at_fault
    assert timeline.now == pytest.approx(ends, abs=0.3)


def test_a_long_job_that_begins_and_ends_in_two_restarts_waits_for_the_second(monkeypatch, tmp_path):
    timeline = Timeline(monkeypatch, tmp_path, [(2, 599), (602, NEVER)])
    assert not timeline.gate.find_obstacle(Job())
    timeline.advance(600)
    assert timeline.gate.blame(Job()).node_at_fault


def test_an_agent_that_has_stayed_away_delays_only_the_first_failed_task(monkeypatch, tmp_path):
    timeline = Timeline(monkeypatch, tmp_path, [])
    for _ in range(100):
        assert not timeline.gate.blame(Job()).node_at_fault
    assert timeline.now == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(("named", "ends"), [(False, 0), (True, 2)])
def test_a_users_own_socket_is_waited_for_only_if_named(monkeypatch, tmp_path, named, ends):
    monkeypatch.setattr("nodevet.jobs.gate.user_folder", lambda: str(tmp_path))
    timeline = Timeline(monkeypatch, tmp_path, [(2, NEVER)], named=named)
    assert timeline.gate.blame(Job()).node_at_fault == named
    assert timeline.now == pytest.approx(ends, abs=0.3)


def test_the_guard_waits_for_the_agent_that_it_met_and_only_then_asks_another(agent, monkeypatch):
    (folder := agent.folder / "system").mkdir()
    with contextlib.closing(Agent(folder).start()) as other, ThreadPoolExecutor() as pool:
        gate, job = Gate([str(agent.start().socket), str(other.socket)]), Job()
        assert not gate.find_obstacle(job)
        monkeypatch.setattr("nodevet.jobs.gate.RESTART", 60)
        agent.client.report("fan rattles")
        agent.client.clear(all=True)
        agent.stop(signal.SIGKILL)
        blame = pool.submit(gate.blame, job)
        agent.start()
        assert "fan rattles" in blame.result().sentence
        agent.stop()
        other.client.report("disk clicks")
        other.client.clear(all=True)
        monkeypatch.setattr("nodevet.jobs.gate.RESTART", 0)
        assert "disk clicks" in gate.blame(job).sentence


def test_an_agent_that_dies_over_the_blame_is_asked_again_once_it_is_back(agent):
    probe = agent.switch(timeout="1m")
    with start_guard(agent.start(), "echo up; read x; exit 1", "--health-check", "/bin/true", program=PATIENT) as guard:
        agent.client.report("a blip")
        agent.client.clear(all=True)
        probe.does("sleep 60")
        print(file=guard.stdin, flush=True)
        until(lambda: probe.runs == 2, "the fresh run")
        agent.stop(signal.SIGKILL)
        probe.mend()
        agent.start()
        assert guard.wait(30) == 75 and "a blip" in guard.stderr.read()


def test_if_it_dies_over_the_blame_and_stays_down_the_guard_checks_for_itself(agent):
    probe, options = agent.switch(timeout="1m"), ("--config", agent.config, "--health-check", "/bin/true")
    with start_guard(agent.start(), "echo up; read x; exit 1", *options) as guard:
        probe.does(f"[ -e {agent.folder}/killed ] || sleep 60; exit 1")
        print(file=guard.stdin, flush=True)
        until(lambda: probe.runs == 2, "the fresh run")
        agent.process.send_signal(signal.SIGSTOP)
        (agent.folder / "killed").touch()
        agent.stop(signal.SIGKILL)
        assert guard.wait(50) == 75 and "at fault: probe" in guard.stderr.read()
