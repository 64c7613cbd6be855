"""`maintenance` and its count of jobs, on a node that has no scheduler."""

import json
import os
import signal

import pytest
from agents import Switch, until
from guards import Commands, own_process_table

from nodevet.api.privacy import public_verdict
from nodevet.host.guard_probes import find_jobs

FOR_AN_HOUR = "--for", "1h"


@pytest.fixture
def commands(agent, tmp_path):
    own_process_table(agent)
    with Commands(tmp_path) as commands:
        yield commands


def wait(commands, agent, *args):
    return commands.start("maintenance", "--wait", "--endpoint", agent.socket, *(args or FOR_AN_HOUR))


def test_it_counts_guarded_jobs_and_waits_for_the_last_across_a_restart(agent, commands):
    agent.start()
    first, second = commands.job(agent), commands.job(agent, guard=("hq", "guard"))
    assert agent.verdict().jobs is None
    counted = "2 jobs still run (counting jobs under `nodevet run` or `hq guard`)"
    assert counted in agent.cli("maintenance", *FOR_AN_HOUR).stdout
    assert counted in agent.cli("status").stdout
    waiting = wait(commands, agent, *FOR_AN_HOUR, "--json")
    waiting.says("2 jobs still run")
    agent.stop()
    waiting.says("unknown")
    first.end()
    agent.start()
    waiting.says("1 job still runs")
    second.end()
    assert waiting.status() == 0
    assert json.loads(waiting.stdout)["verdict"]["jobs"].items() >= {"state": "idle", "count": 0}.items()
    assert json.loads(agent.cli("maintenance", "--end", "--json").stdout)["verdict"]["jobs"] is None


def test_an_earlier_maintenance_leaves_no_count_behind(agent, commands):
    same_end = "--until", "2999-01-01 00:00"
    agent.start()
    assert agent.cli("maintenance", "--wait", *same_end).returncode == 0
    agent.client.maintenance(None)
    agent.becomes("healthy")
    commands.job(agent)
    wait(commands, agent, *same_end).says("1 job still runs")


def test_an_interrupt_leaves_the_maintenance_on_and_its_end_is_no_success(agent, commands):
    commands.job(agent.start())
    waiting = wait(commands, agent)
    waiting.says("1 job")
    waiting.process.send_signal(signal.SIGINT)
    assert (waiting.status(), bool(agent.verdict().maintenance)) == (130, True)
    assert "the maintenance goes on" in waiting.stderr

    waiting = wait(commands, agent)
    waiting.says("1 job")
    agent.client.maintenance(None)
    assert waiting.status() == 1
    ran_out = agent.cli("maintenance", "--wait", "--for", "1s")
    assert (ran_out.returncode, "the maintenance ended" in ran_out.stderr) == (1, True)


def test_an_agent_that_stays_away_is_no_success(agent, commands):
    job = commands.job(agent.start())
    waiting = wait(commands, agent, *FOR_AN_HOUR, "--timeout", "3s")
    waiting.says("1 job")
    agent.stop()
    job.end()
    assert waiting.status() == 3
    assert "the number of jobs is unknown" in waiting.stdout


def test_observe_mode_has_no_last_job(agent, commands):
    agent.options["mode"] = "observe"
    done = agent.start().cli("maintenance", "--wait", *FOR_AN_HOUR)
    assert (done.returncode, agent.verdict().jobs.count) == (1, None)
    assert "observe mode keeps no job out" in done.stdout


def test_the_idle_command_must_agree(agent, commands):
    idle = Switch(agent.folder, "idle")
    idle.fail("job 7 of alice")
    agent.tables["repair"] = {"idle_command": [idle.script], "every": "0.1s"}
    waiting = wait(commands, agent.start())
    waiting.says("jobs still run (repair.idle_command says")
    assert "alice" not in waiting.stderr
    idle.does("exec /no/such/program")
    waiting.says("unknown (repair.idle_command: ")
    assert "idle" not in public_verdict(agent.verdict()).jobs.reason
    idle.mend()
    assert waiting.status() == 0


def test_a_hidden_process_table_is_unknown(agent, commands):
    agent.machine.path("/proc/1").rename(agent.machine.path("/proc/77"))
    agent.machine.write("/proc/self/mountinfo", "2 1 0:4 / /proc rw - proc proc rw,hidepid=invisible\n")
    agent.start().cli("maintenance", *FOR_AN_HOUR)
    assert until(lambda: agent.verdict().jobs).state == "unknown"


def test_there_is_nothing_to_wait_for_at_the_end(agent):
    done = agent.start().cli("maintenance", "--end", "--wait")
    assert (done.returncode, "can't go with --end" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("count", "lines"),
    [
        (1, ["/opt/venv/bin/python3.11 /usr/bin/nodevet run -- train"]),
        (1, ["python3 -I -X utf8 -m nodevet hq guard task"]),
        (1, ["nodevet run -- sh", "sh job.sh", "nodevet run -- step"]),
        (1, ["nodevet run --endpoint unix://{ours} train"]),
        (1, ["nodevet run --endpoint /seen/only/in/its/container train"]),
        (1, ["nodevet run --kill-on-fault train --endpoint {theirs}"]),
        (0, ["nodevet run --gpus 0 --endpoint={theirs} train"]),
        (0, ["nodevet hq worker", "python3 train.py nodevet run", "grep nodevet run", "nodevet", "python3"]),
    ],
)
def test_which_processes_are_jobs(machine, tmp_path, count, lines):
    sockets = {name: tmp_path / name for name in ("ours", "theirs")}
    for path in sockets.values():
        path.touch()
    for pid, line in enumerate(lines, 10):  # each is the child of the one before
        words = line.format(**sockets).split()
        machine.write(f"/proc/{pid}/stat", f"{pid} ({os.path.basename(words[0])}) S {pid - 1}" + " 0" * 30)
        machine.write(f"/proc/{pid}/cmdline", "\0".join([*words, ""]))
        machine.path(f"/proc/{pid}/root").symlink_to("/")
    assert find_jobs(str(machine.path("/proc")), [str(sockets["ours"])], True) == (count, [])


def test_a_slurm_job_counts_once_whatever_its_steps_and_guards(machine):
    titles = "/usr/sbin/slurmstepd infinity", "slurmstepd: [7.extern]", "slurmstepd: [7.0]", "slurmstepd: [8.batch]"
    for pid, title in enumerate(titles, 10):
        machine.write(f"/proc/{pid}/stat", f"{pid} (slurmstepd) S 1" + " 0" * 30)
        machine.write(f"/proc/{pid}/cmdline", f"{title}\0")
    machine.write("/proc/14/stat", "14 (slurmstepd) S 1" + " 0" * 30)
    machine.write("/proc/14/cmdline", "slurmstepd: [9.0]\0")
    machine.path("/proc/14/ns").mkdir()
    machine.path("/proc/14/ns/net").symlink_to("net:[1]")  # a container's
    machine.write("/proc/20/stat", "20 (nodevet) S 13" + " 0" * 30)
    machine.write("/proc/20/cmdline", "nodevet\0run\0train\0")
    assert find_jobs(str(machine.path("/proc")), [], True) == (0, ["7", "8"])
    assert find_jobs(str(machine.path("/proc")), [], False) == (1, [])
