"""One table: each situation against every gate. The job has GPU 0."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import NODEVET, Switch, until
from guards import own_process_table
from nvrx_caller import ask_nvrx, gpu_findings
from slurm.standin import Slurm

from nodevet.jobs.fallback import Fallback
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job

GO, STOP, NO_ANSWER = "go", "stop", "no answer"
# Whether the job may start, by what is wrong.
TABLE = {
    "nothing": GO,
    "stored": STOP,  # only the store knows
    "fresh": STOP,  # only a run of the checks would show it
    "shared": STOP,
    "silenced": GO,
    "observed": GO,
    "its GPU": STOP,
    "another GPU": GO,
    "maintenance": STOP,
    "a test": STOP,
}
# Root without these can't enter a folder of mode 0 either.
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def expected(gate, agent, fault):
    if agent != "up" and gate in ("gate", "nvrx"):
        return NO_ANSWER  # `gate` says so with status 3, and NVRx has only the socket
    if (gate, fault) == ("prolog", "another GPU"):
        return STOP  # Slurm drains whole nodes
    return TABLE[fault]


def arrange(agent, state, fault):
    probe = agent.switch(shared=fault == "shared", mode="observe" if fault == "observed" else "enforce")
    if fault in ("shared", "silenced", "observed"):
        probe.fail()
    else:
        probe.finds(*gpu_findings(*("fail" if fault == bad else "pass" for bad in ("its GPU", "another GPU"))))
    if fault == "a test":  # which another GPU's fault must not hide
        probe.finds(*gpu_findings("pass", "fail"))
        own_process_table(agent)
        agent.switch("burn", groups=["deep"], timeout="5m").does("exec sleep 300")
    agent.start()
    if fault == "a test":
        threading.Thread(target=agent.cli, args=("gate", "--group", "deep"), daemon=True).start()
        until(lambda: any(not hold.waiting for hold in agent.verdict().holds), "the test to begin")
    operator = {
        "stored": ["report", "the fan rattles"],
        "silenced": ["silence", "probe", "--for", "1h"],
        "maintenance": ["maintenance", "--for", "1h"],
    }
    if fault in operator:
        assert agent.cli(*operator[fault]).returncode == 0
    if state == "down":
        agent.stop(signal.SIGKILL)
    elif state == "hung":
        agent.process.send_signal(signal.SIGSTOP)
    if fault == "fresh":
        probe.fail()


def ask_every_gate(agent, prefix=()):
    """Starts the gates that run fresh checks first, as `run` takes an agent's verdict as it stands."""
    worker = Switch(agent.folder, "worker")
    worker.does("exit 7")
    where = ["--config", agent.config, "--endpoint", agent.socket]
    slurm = Slurm(agent.folder / "slurm").folder
    env = {"PATH": f"{slurm}:{os.defpath}", "SLURM_CONF": slurm / "slurm.conf", "SLURMD_NODENAME": "gpu017"}
    env["CUDA_VISIBLE_DEVICES"] = "0"

    def ask(statuses, *args):
        done = subprocess.run([*prefix, *NODEVET, *args], env=env, capture_output=True, text=True, timeout=90)
        assert done.returncode in statuses and "Traceback" not in done.stderr, done.stderr
        return statuses[done.returncode]

    def nvrx():
        reply = ask_nvrx(agent.socket, env)
        return NO_ANSWER if reply is None else GO if reply.success else STOP

    guarded = {7: GO, 75: STOP}
    with ThreadPoolExecutor(6) as pool:
        gate = "gate", *where, "--fresh", "--gpus=0", "--timeout=8"
        answers = {"gate": pool.submit(ask, {0: GO, 1: STOP, 3: NO_ANSWER}, *gate), "nvrx": pool.submit(nvrx)}
        answers["prolog"] = pool.submit(ask, {0: GO, 1: STOP}, "slurm", "prolog", *where)
        answers["hq"] = pool.submit(ask, guarded, "hq", "worker", *where, worker.script, "worker", "start")
        ray = "ray", "worker", *where, "--no-rejoin", "--", worker.script, "start", "--address=head:1"
        answers["ray"] = pool.submit(ask, guarded, *ray)
        answers["gate"].result()
        answers["run"] = pool.submit(ask, {0: GO, 75: STOP}, "run", *where, "--", "true")
    return {name: answer.result() for name, answer in answers.items()}


@pytest.mark.parametrize("fault", TABLE)
@pytest.mark.parametrize("state", ["up", "down", "hung"])
def test_every_gate_gives_the_same_answer(agent, state, fault):
    arrange(agent, state, fault)
    answers = ask_every_gate(agent)
    assert answers == {gate: expected(gate, state, fault) for gate in answers}


@pytest.mark.parametrize("fault", TABLE)
def test_so_does_a_user_who_cannot_read_the_store(agent, fault):
    arrange(agent, "down", fault)
    agent.state_dir.chmod(0)
    try:
        assert subprocess.call([*UNPRIVILEGED, "ls", agent.state_dir], stderr=subprocess.DEVNULL)
        answers = ask_every_gate(agent, UNPRIVILEGED)
    finally:
        agent.state_dir.chmod(0o700)
    assert answers == {gate: expected(gate, "down", fault) for gate in answers}


def test_the_last_verdict_is_enough_and_holds_no_secret(agent):
    probe = agent.switch()
    probe.does("echo it is broken; echo hunter2 >&2; exit 1")
    agent.start().cli("maintenance", "--for", "1h", "--reason", "hunter2")
    agent.stop()
    done = agent.cli("run", "--", "true")
    assert done.returncode == 75 and "it is broken (the agent is away" in done.stderr
    left = agent.folder / "agent.sock.verdict"
    assert "hunter2" not in left.read_text() and str(agent.folder) not in left.read_text()
    assert left.stat().st_mode & 0o777 == 0o644


def test_a_silence_or_maintenance_ends_while_the_agent_is_away(agent):
    agent.switch().fail()
    agent.start().cli("silence", "probe", "--for", "1h")
    agent.cli("maintenance", "--for", "1h")
    agent.stop()
    left, statuses = agent.folder / "agent.sock.verdict", []
    last = json.loads(left.read_text())
    for ended in ({}, last["verdict"]["maintenance"], last["verdict"]["silences"][0]):
        ended["until"] = "2020-01-01T00:00:00Z"
        left.write_text(json.dumps(last))
        statuses.append(agent.cli("run", "--", "true").returncode)
    assert statuses == [75, 0, 75]


def test_a_fault_that_was_cleared_holds_nobody_back(agent):
    agent.start().client.report("the fan rattles")
    agent.stop(signal.SIGKILL)
    assert agent.cli("run", "--", "true").returncode == 75
    agent.start().client.clear(all=True)
    agent.stop(signal.SIGKILL)
    assert agent.cli("run", "--", "true").returncode == 0


def test_the_store_is_enough_where_a_reboot_has_taken_the_last_verdict(agent):
    arrange(agent, "down", "stored")
    (agent.folder / "agent.sock.verdict").unlink()
    answers = ask_every_gate(agent)
    assert answers == {gate: expected(gate, "down", "stored") for gate in answers}


def test_without_the_store_no_log_is_judged_again(agent):
    log = agent.switch(groups=["logs"])
    agent.start().stop()
    log.fail()
    run = "run", "--config", agent.config, "--", "true"
    assert agent.cli(*run).returncode == 75
    (agent.state_dir / "state.db").unlink()
    assert agent.cli(*run).returncode == 0


def test_an_agent_gets_time_to_restart_before_its_checks_end_a_job(agent, monkeypatch):
    probe = agent.switch()
    agent.start().stop()
    probe.fail()
    monkeypatch.setattr("nodevet.jobs.fallback.CONFIRM_AFTER", 0)
    gate = Gate([str(agent.socket)], fallback=Fallback(agent.config))
    monkeypatch.setattr("nodevet.jobs.fallback.RESTART", 3600)
    assert gate.find_obstacle(Job()) and not gate.find_obstacle(Job(), confirmed=True)
    monkeypatch.setattr("nodevet.jobs.fallback.RESTART", 0)
    assert gate.find_obstacle(Job(), confirmed=True)


def test_only_the_agent_clears_a_stored_fault(agent):
    probe = agent.switch()
    probe.fail()
    agent.start().stop()
    probe.mend()
    answers = ask_every_gate(agent)
    assert answers == {gate: expected(gate, "down", "stored") for gate in answers}


def test_checks_that_need_the_agents_rights_end_no_other_users_job(agent, monkeypatch):
    probe = agent.switch()
    agent.start().stop()
    probe.fail("Permission denied")
    monkeypatch.setattr("nodevet.api.last_verdict.LastVerdict.has_other_rights", True)
    monkeypatch.setattr("nodevet.jobs.fallback.CONFIRM_AFTER", 0)
    monkeypatch.setattr("nodevet.jobs.fallback.RESTART", 0)
    gate = Gate([str(agent.socket)], fallback=Fallback(agent.config))
    assert "Permission denied" in gate.find_obstacle(Job()).reason  # it was asked for, with --config
    assert not gate.find_obstacle(Job(), confirmed=True)
    monkeypatch.setattr("nodevet.api.last_verdict.DEFAULT_FILE", agent.config)
    runs = probe.runs
    assert not Gate([str(agent.socket)]).find_obstacle(Job()) and probe.runs == runs
