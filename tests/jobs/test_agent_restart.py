"""The blame for a job that fails while the agent is being restarted."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from agents import PATIENT, Agent, Switch, start_guard, until

from nodevet.api.gate import Reply
from nodevet.jobs.fallback import Fallback
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job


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


def test_no_agent_is_waited_for_where_none_has_run(agent, monkeypatch):
    monkeypatch.setattr("nodevet.jobs.gate.time", Mock(wraps=time, sleep=lambda _: pytest.fail("it waited")))
    gate = Gate([str(agent.socket)], named=True, fallback=Fallback(agent.write()))
    assert "no agent watched the run" in gate.blame(Job()).sentence


def test_an_agent_that_came_back_during_slow_checks_is_asked(agent, monkeypatch):
    class SlowFallback(Fallback):
        def assess(self, *args, **options):
            agent.start()
            clock.monotonic.return_value += 3600
            return super().assess(*args, **options)

    job = Job()
    agent.start().client.report("a blip")
    agent.client.clear(all=True)
    agent.stop(signal.SIGKILL)
    monkeypatch.setattr("nodevet.jobs.gate.time", clock := Mock(wraps=time, monotonic=Mock(return_value=1)))
    assert "a blip" in Gate([str(agent.socket)], named=True, fallback=SlowFallback()).blame(job).sentence


def test_an_agent_that_answers_all_but_the_blame_is_not_waited_for_without_end(monkeypatch):
    def ask_first(paths, words, timeout):
        clock.monotonic.return_value += 0 if words == ["ping"] else timeout
        assert clock.monotonic.return_value < 3600
        return Reply(0, "", answered=words == ["ping"], socket=paths[0])

    monkeypatch.setattr("nodevet.jobs.gate.time", clock := Mock(monotonic=Mock(return_value=1)))
    monkeypatch.setattr("nodevet.jobs.gate.ask_first", ask_first)
    gate = Gate(["agent.sock"], fallback=Mock(assess=Mock(return_value=None)))
    assert gate.blame(Job()).sentence.startswith("cannot tell")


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
