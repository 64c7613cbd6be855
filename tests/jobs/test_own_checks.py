"""A user's `--health-check` and `--config`, with and without the site's agent."""

import json
import os
import subprocess

import pytest
from agents import NODEVET, Switch, nodevet, toml, until
from nvrx_caller import gpu_findings


@pytest.fixture
def mine(agent):
    """A check in the user's own configuration, which is at `mine.config`."""
    mine = Switch(agent.folder, "mine")
    mine.config = agent.folder / "mine.toml"
    configure(mine)
    return mine


def configure(mine, **options):
    check = {"kind": "script", "command": [mine.script], "fail_after": 1, **options}
    own = {"default_checks": False, "state_dir": mine.config.with_suffix(".state")}
    mine.config.write_text(toml({"agent": own, "checks.probe": check}))


@pytest.mark.parametrize("up", [True, False], ids=["agent", "no agent"])
def test_all_of_them_count(agent, mine, up):
    first, second, sites = Switch(agent.folder, "first"), Switch(agent.folder, "second"), agent.switch()
    if up:
        agent.start()
    options = "--config", mine.config, "--health-check", first.script, "--health-check", second.script
    assert agent.cli("run", *options, "true").returncode == 0
    for switch in (mine, first, second):
        switch.fail(f"{switch.script.stem} fails")
        done = agent.cli("run", *options, "echo", "ran")
        assert (done.returncode, done.stdout, f"{switch.script.stem} fails" in done.stderr) == (75, "", True)
        switch.mend()
    if up:
        sites.fail()
        agent.client.run()
        assert agent.cli("run", *options, "true").returncode == 75


def test_two_scripts_may_share_a_program(agent):
    for commands in (("sh -c true", "sh -c false"), ("sh -c false", "sh -c true")):
        assert agent.cli("run", *(f"--health-check={each}" for each in commands), "true").returncode == 75


def test_the_agents_own_configuration_is_not_run_twice(agent):
    probe = agent.switch()
    agent.start()
    runs = probe.runs
    assert (nodevet("run", "--config", agent.config, "true").returncode, probe.runs) == (0, runs)


def test_a_mistake_in_the_users_configuration_is_a_usage_error(agent, mine):
    configure(mine, timeout="soon")
    done = agent.start().cli("run", "--config", mine.config, "echo", "ran")
    assert (done.returncode, done.stdout, "timeout" in done.stderr) == (2, "", True)


@pytest.mark.parametrize("body", ["exit 127", "no-such-program", "exit 126", "kill -ABRT $$", "exit 3", "exit 255"])
def test_anything_but_0_fails(agent, mine, body):
    mine.does(body)
    done = agent.cli("run", "--health-check", mine.script, "echo", "ran")
    assert (done.returncode, done.stdout) == (75, "")


@pytest.mark.parametrize(("end", "status"), [("exit 1", 0), ("exit 127", 75), ("kill -ABRT $$", 75)])
def test_another_gpus_failure_explains_a_status_but_no_crash(agent, mine, end, status):
    mine.does(f"echo '{json.dumps(gpu_findings('pass', 'fail'))}'; {end}")
    assert agent.cli("run", "--gpus=0", "--health-check", mine.script, "true").returncode == status


@pytest.mark.parametrize("text", ["#!/no/such/shell\n", "#!/bin/sh\r\nexit 0\r\n"])
def test_a_script_that_cannot_be_started_is_a_usage_error(agent, mine, text):
    mine.script.write_bytes(text.encode())
    done = agent.cli("run", "--health-check", mine.script, "echo", "ran")
    assert (done.returncode, done.stdout, "--health-check: cannot run" in done.stderr) == (2, "", True), done.stderr


@pytest.mark.parametrize(
    ("options", "env", "status"),
    [
        (["--gpus", "0"], {"CUDA_VISIBLE_DEVICES": "1"}, 9),
        (["--gpus", "1"], {"CUDA_VISIBLE_DEVICES": "0"}, 75),
        ([], {"NVIDIA_VISIBLE_DEVICES": "GPU-0"}, 9),
        ([], {"ROCR_VISIBLE_DEVICES": "1"}, 75),
    ],
)
def test_with_no_agent_only_the_jobs_own_gpus_count(agent, mine, options, env, status):
    flag = agent.folder / "broken"
    good, bad = ({"subject": f"gpu:0000:0{n}:00", "device": {"uuid": f"GPU-{n}", "index": n}} for n in (0, 1))
    lines = [json.dumps({**gpu, "outcome": outcome}) for gpu, outcome in ((good, "pass"), (bad, "fail"))]
    mine.does(f"echo '{lines[0]}'; if [ -e {flag} ]; then echo '{lines[1]}'; fi")
    command = "run", "--config", mine.config, *options, "sh", "-c", f"touch {flag}; exit 9"
    assert [agent.cli(*command, env=os.environ | env).returncode for _ in ("during", "before")] == [status, status]


class TestKillOnFault:
    def start(self, agent, *options):
        command = [*NODEVET, "run", "--endpoint", agent.socket, "--kill-on-fault", "--every=0.1s", *options]
        guard = subprocess.Popen(
            [*command, "sh", "-c", "echo up; read x; exit 9"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert guard.stdout.readline() == b"up\n"
        return guard

    @pytest.mark.parametrize("source", ["script", "config", "config beside an agent"])
    def test_one_failed_poll_ends_nothing_and_a_confirmed_one_does(self, agent, mine, source):
        if "agent" in source:
            agent.start()
        options = ("--health-check", mine.script) if source == "script" else ("--config", mine.config)
        with self.start(agent, *options) as guard:
            mine.does(f"! mkdir {agent.folder}/failed-once")
            runs = mine.runs
            until(lambda: mine.runs > runs + 4 or guard.poll(), "more polls")
            guard.communicate(b"\n")
        assert guard.returncode == 9
        with self.start(agent, *options) as guard:
            mine.fail()
            assert guard.wait(30) == 75

    @pytest.mark.parametrize("own", [True, False], ids=["the user's", "a dead agent's"])
    def test_a_check_gets_all_its_tries(self, agent, mine, own):
        configure(mine, fail_after=10)
        if not own:
            mine = agent.switch(fail_after=10)
            mine.config = agent.config
            agent.start().stop()
        with self.start(agent, "--config", mine.config) as guard:
            mine.does(f"! (mkdir {agent.folder}/1 || mkdir {agent.folder}/2 || mkdir {agent.folder}/3)")
            runs = mine.runs
            until(lambda: mine.runs > runs + 6 or guard.poll(), "more polls")
            guard.communicate(b"\n")
        assert guard.returncode == 9

    @pytest.mark.parametrize("options", [{"fail_for": "1h"}, {"shared": True}])
    def test_nor_does_what_would_not_disrupt_under_an_agent(self, agent, mine, options):
        configure(mine, **options)
        with self.start(agent, "--config", mine.config) as guard:
            mine.fail()
            runs = mine.runs
            until(lambda: mine.runs > runs + 4 or guard.poll(), "more polls")
            assert guard.poll() is None
            guard.communicate(b"\n")
