import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest
from agents import NODEVET, nodevet

from nodevet.cli.app import COMMANDS


def on_a_terminal(*args, watcher):
    """`watcher` is given all that was shown so far."""
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with (
        subprocess.Popen([*NODEVET, *map(str, args)], stdout=theirs, stderr=theirs, env=env),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the program has gone
            while True:
                watcher(shown := shown + screen.read(9999))
    return shown.decode()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert nodevet(command, "--help").stdout.startswith(f"Usage: nodevet {command}")


def test_this_machine_is_not_unhealthy_and_passes_its_own_description(tmp_path):
    (tmp_path / "n.toml").write_text(  # other tests start and end programs with daemons' names
        nodevet("init").stdout.replace('kind = "process"', 'kind = "process"\nenabled = false')
    )
    bare, described = nodevet("check", "--json"), nodevet("check", "--json", "--config", tmp_path / "n.toml")
    assert (bare.returncode, described.returncode) == (0, 0), described
    assert len(json.loads(described.stdout)["checks"]) > len(json.loads(bare.stdout)["checks"]) > 5


def test_check_and_status_give_the_documented_json(agent):
    agent.switch(fail_for="0s").fail("no licence")
    for done in (nodevet("check", "--json", "--config", agent.write()), agent.start().cli("status", "--json")):
        verdict = json.loads(done.stdout)
        assert done.returncode == 1
        assert verdict.items() >= {"schema": 1, "node": "gpu017", "state": "unhealthy", "remedy": "investigate"}.items()
        expected = {"check": "probe", "subject": "node", "code": "script-failed", "severity": "critical"}
        expected |= {"scope": "node", "remedy": "investigate", "message": "no licence", "clears_on": "passes"}
        assert verdict["faults"][0].items() >= expected.items() and verdict["faults"][0]["since"].endswith("Z")
        assert verdict["checks"][0].keys() >= {"name", "outcome", "duration_ms"}


def test_check_stores_nothing_waits_nothing_out_and_takes_a_group(agent, machine):
    machine.reboot(uptime=1)
    agent.options["boot_grace"] = "5m"
    agent.switch("bad", fail_for="3m").fail()
    agent.switch("good", groups=["storage"])
    args = "check", "--config", agent.write(), "--root", machine.root
    assert nodevet(*args).stdout.endswith("gpu017 is unhealthy: work may not start\n")
    assert nodevet(*args, "--group", "storage").returncode == 0
    assert nodevet(*args, "--group", "storag").returncode == 2
    assert not agent.state_dir.exists()


def test_status_says_why_since_when_and_what_brings_it_back(agent):
    agent.switch(recover_after=3).fail("no licence")
    shown = agent.start().cli("status").stdout
    assert "no licence" in shown and " ago)" in shown and "3 passes of probe in a row" in shown
    assert "\x1b" not in shown


def test_a_terminal_gets_a_table_and_progress_and_foreign_text_stays_text(agent):
    seen, progress = agent.folder / "seen", "1 of 2 done; waiting for slow"
    foreign = r"printf '[bold]x[/red] \033]0;title\007\033[2Jend'"
    agent.switch("slow", timeout="30s").does(f"until [ -e {seen} ]; do sleep 0.02; done; {foreign}; exit 1")
    agent.switch("quick")
    shown = on_a_terminal(
        "check", "--config", agent.write(), watcher=lambda text: progress.encode() in text and seen.touch()
    )
    assert "OUTCOME" in shown and progress in shown and "[bold]x[/red] end" in shown
    assert "\x1b]0;" not in shown and "\x1b[2J" not in shown


def test_an_operator_reports_silences_and_clears(agent):
    agent.switch().fail()
    agent.start()
    assert agent.cli("silence", "probe", "--for", "2h", "--reason", "vendor is on it").returncode == 0
    assert agent.cli("gate").returncode == 0
    assert agent.cli("report", "fan rattles", "--subject", "GPU:0000:3B:00.0", "--remedy", "replace").returncode == 0
    assert agent.cli("gate").returncode == 1
    advice = agent.verdict().faults[0].recovery.partition("nodevet ")[2]
    assert agent.cli(*shlex.split(advice)).returncode == 0
    assert agent.cli("gate").returncode == 0
    assert json.loads(agent.cli("silence", "probe", "--end", "--json").stdout)["verdict"]["state"] == "unhealthy"
    for args in ("clear", "clear nothing", "silence prob --for 1h", "silence probe", "history --since soon"):
        assert agent.cli(*args.split()).returncode == 2
    assert "vendor is on it" in agent.cli("history", "--since", "2h").stdout
    assert json.loads(agent.cli("history", "--until", "2h", "--json").stdout)["events"] == []


def test_watch_prints_a_verdict_a_line(agent):
    command = [*NODEVET, "watch", "--json", "--endpoint", f"unix://{agent.start().socket}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["state"] == "healthy"
        agent.client.report("broken")
        assert json.loads(watch.stdout.readline())["state"] == "unhealthy"
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(20), watch.stderr.read()) == (130, b"")


@pytest.mark.parametrize("way", [[], ["--timeout", "20s"]], ids=["fast", "full"])
def test_both_ways_through_the_gate_agree(agent, way):
    def gate(*args):
        return agent.cli("gate", *way, *args)

    switch = agent.switch()
    assert gate().returncode == 3
    agent.start()
    gpus = [{"subject": f"gpu:0000:0{n}:00", "device": {"uuid": f"GPU-{n}", "index": n}} for n in (0, 1)]
    switch.finds({**gpus[0], "outcome": "fail", "message": "too hot"}, {**gpus[1], "outcome": "pass"})
    assert (gate().returncode, gate("--group", "storage").returncode) == (0, 0)
    assert gate("--fresh").stderr == "nodevet: gpu017 is unhealthy: probe: too hot\n"
    assert [gate("--gpus", gpus).returncode for gpus in ("1", "GPU-1", "", "0, 1", "5")] == [0, 0, 0, 1, 1]
    assert (gate("--group", "nonsense").returncode, gate("--frsh").returncode) == (2, 2)


def test_the_gate_imports_next_to_nothing(agent):
    program = (
        "import sys, atexit; before = set(sys.modules); atexit.register(lambda: print(*set(sys.modules) - before))"
    )
    command = [sys.executable, "-c", f"{program}; import nodevet.cli; nodevet.cli.main()", "gate", "--endpoint"]
    done = subprocess.run([*command, agent.start().socket], capture_output=True, text=True, check=True)
    assert {name for name in done.stdout.split() if not name.startswith("nodevet")} - {"gc"} == {"_socket"}


def test_clients_find_the_endpoint_in_the_configuration(agent):
    agent.options["endpoint"] = "agent.sock"  # beside the file
    agent.start()
    assert nodevet("gate", "--config", agent.config).returncode == 0


def test_in_observe_mode_every_gate_passes(agent):
    agent.options["mode"] = "observe"
    agent.switch().fail()
    assert agent.start().cli("gate", "--fresh").returncode == nodevet("check", "--config", agent.config).returncode == 0
    assert "it would be unhealthy" in agent.cli("status").stdout


def test_doctor_needs_no_agent_and_runs_no_check(agent):
    switch = agent.switch(timeout="2m")
    agent.check("session", "mount", path="/run/user/1000")
    done = nodevet("doctor", "--config", agent.write())
    assert done.returncode == 0 and switch.runs == 0
    assert all(words in done.stdout for words in ("no agent listens", "NVRx", "login session"))
    switch.script.unlink()
    done = nodevet("doctor", "--config", agent.config, "--json")
    assert done.returncode == 2 and "no such program" in done.stdout and not json.loads(done.stdout)["ok"]
