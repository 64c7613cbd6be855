"""`nodevet test` on one node, with an agent and without: who runs the tests, how they end, and what is shown."""

import asyncio
import json
import os
import pty
import signal
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from agents import NEVER_STALLED, NODEVET, nodevet, until
from guards import own_process_table
from measuring import SLOW, in_turn, run_alone, run_test, speeds
from msgspec.structs import replace
from processes import gone

from nodevet.agent import settings
from nodevet.agent.once import run_tests_once
from nodevet.agent.testing import session
from nodevet.checks import passed
from nodevet.checks.active.base import ActiveTest
from nodevet.errors import BadInput


@pytest.fixture(autouse=True)
def no_other_jobs(agent):
    own_process_table(agent)


@pytest.mark.parametrize("way", [["test"], ["gate", "--group", "deep"], ["check", "--group", "deep"]])
def test_tests_run_one_at_a_time(agent, way):
    marker = agent.folder / "running"
    for name in "abc":
        agent.switch(name, groups=["deep"]).does(f"mkdir {marker} || exit 1; sleep 0.2; rmdir {marker}")
    agent.start()
    done = nodevet(*way, "--config", agent.config)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("ending", ["timeout", "ctrl-c", "stop"])
def test_a_tests_tool_gets_sigterm_first_even_behind_a_wrapper(agent, ending):
    began, cancelled = agent.folder / "began", agent.folder / "cancelled"
    tool = f"trap 'sleep 0.2; touch {cancelled}; exit' TERM; echo \\$\\$ > {began}; while :; do sleep 0.05; done"
    agent.switch(groups=["deep"], timeout="3s" if ending == "timeout" else "5m").does(f'sh -c "{tool}"; echo never')
    agent.start(prefix=NEVER_STALLED)
    with subprocess.Popen([*NODEVET, "test", "--endpoint", agent.socket], stdout=subprocess.DEVNULL) as command:
        pid = until(lambda: began.exists() and began.read_text().strip())
        if ending == "ctrl-c":
            command.send_signal(signal.SIGINT)
        elif ending == "stop":
            assert agent.stop() == 0
        assert command.wait(30) == {"timeout": 1, "ctrl-c": 130, "stop": 3}[ending]
    until(lambda: gone(pid))
    assert cancelled.exists()
    if ending == "stop":
        agent.start()
    until(lambda: not agent.verdict().holds)
    assert [each.code for each in agent.verdict().faults] == ["script-timeout"] * (ending == "timeout")


def test_a_burn_in_keeps_the_fault_of_any_round(agent, load):
    in_turn(load, [{"outcome": "fail", "subject": SLOW, "code": "wrong-answer"}], speeds(1, 1, 1, 1))
    status, report = run_test(agent.start(), "--for", "3s")
    assert (status, [each["code"] for each in report["problems"]]) == (1, ["wrong-answer"])
    assert load.runs > 1
    assert agent.verdict().state == "unhealthy"


def test_a_fault_that_another_check_sees_under_the_load_counts(agent, load):
    broken = agent.folder / "broken"
    agent.switch().does(f"[ ! -e {broken} ] || {{ echo it fell off the bus; exit 1; }}")
    load.does(f"touch {broken}")
    status, report = run_test(agent.start())
    assert (status, [each["check"] for each in report["problems"]]) == (1, ["probe"])


def test_an_operator_may_test_in_maintenance(agent, load):
    load.finds(*speeds(640, 640, 640, 500))
    agent.start().client.maintenance(datetime.now(UTC) + timedelta(hours=1))
    assert agent.client.test().found_fault
    assert agent.verdict().maintenance


def test_in_a_job_it_tests_by_itself_and_opens_no_fault(agent, load):
    load.finds(*speeds(640, 645, 635, 540))
    agent.start()
    done = run_alone(agent, SLURM_JOB_ID="7")
    assert done.returncode == 1
    assert [line.split() for line in done.stdout.splitlines()[:6]] == [
        ["load", "gemm", "(TFLOP/s)"],
        ["gpu:0000:00:00", "640", "+0%"],
        ["gpu:0000:01:00", "645", "+1%"],
        ["gpu:0000:02:00", "635", "+0%"],
        [SLOW, "540", "-15%", "OUTLIER"],
        ["expected", "637.5", "(siblings)"],
    ]
    assert agent.verdict().state == "healthy"


@pytest.mark.parametrize(("command", "status"), [(["test"], 0), (["gate", "--group", "deep"], 2)])
def test_a_guarded_job_never_waits_for_its_own_end(agent, load, command, status):
    done = agent.start().cli("run", "--", "sh", "-c", '"$@"; exit', "sh", *NODEVET, *command, "--config", agent.config)
    assert (done.returncode, load.runs) == (status, not status), done.stderr
    assert not agent.events("hold")


def test_the_agent_refuses_a_job_that_would_wait_for_itself(agent, load):
    done = agent.start().cli("gate", "--group", "deep", env={**os.environ, "SLURM_JOB_ID": "7"})
    assert (done.returncode, load.runs) == (2, 0) and "would wait for the job" in done.stderr


@pytest.mark.parametrize(
    ("findings", "status"),
    [
        ([{"outcome": "skip", "message": "why"}], 3),
        ([{"outcome": "pass"}, {"outcome": "unknown", "subject": "fan:1", "message": "why"}], 3),
        ([{"outcome": "pass"}, {"outcome": "skip", "subject": SLOW, "message": "why"}], 3),
        ([{"outcome": "warn"}, {"outcome": "skip", "subject": "fan:1", "message": "why"}], 0),
        ([{"outcome": "pass"}, {"outcome": "skip", "subject": "fan:1", "message": "why"}], 0),
    ],
)
def test_what_was_not_tested_is_listed(agent, load, findings, status):
    load.finds(*findings)
    done = run_alone(agent, "--json")
    assert (done.returncode, [each["reason"] for each in json.loads(done.stdout)["untested"]]) == (status, ["why"])


def test_the_bar_and_the_table_on_a_terminal(agent, load):
    load.finds(*speeds(640, 640, 640, 500, name="[bold]gemm"))
    ours, theirs = pty.openpty()
    command = [*NODEVET, "test", "--config", agent.write()]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=ours, capture_output=True, text=True).stdout
        os.close(ours)
    assert process.returncode == 1
    assert "━" in shown and "[bold]gemm (TFLOP/s)" in shown and "OUTLIER" in shown


def test_bad_requests(agent, load):
    agent.switch()
    agent.start()
    for options, message in (
        ({"checks": "probe"}, "quick check"),
        ({"checks": "lod"}, "load"),
        ({"seconds": -1}, "30 days"),
    ):
        with pytest.raises(BadInput, match=message):
            agent.client.test(**options)
    assert agent.cli("test", "--check", " ").returncode == 2
    assert not load.runs


def test_each_round_of_a_burn_in_sustains_its_load(agent, monkeypatch):
    sustained = []

    class Heater(ActiveTest, tag="heater"):
        async def planned_seconds(self, host):
            return 0.01 + host.workload.sustain

        async def run(self, host):
            sustained.append(host.workload.sustain)
            await asyncio.sleep(host.workload.sustain)
            return passed("node")

    for name, seconds in ("LONGEST_SUSTAIN", 0.4), ("HOT", 0.3), ("SHORTEST_ROUND", 0):
        monkeypatch.setattr(session, name, seconds)
    loaded = replace(settings.load(agent.write()), checks={"heater": Heater()})
    assert asyncio.run(run_tests_once(loaded, seconds=1)).passed
    assert sustained[0] == 0.4 and min(sustained) >= 0.3  # the last has less time left, but must compare with the rest
