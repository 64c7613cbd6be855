"""`nodevet run` and `nodevet blame`."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from agents import NODEVET, Switch, nodevet, start_guard, until
from processes import gone

from nodevet.jobs.fallback import Fallback
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job

SLOW = ["--every", "0.1s"]  # any option that needs the full command line


@pytest.fixture(params=[[], SLOW], ids=["fast", "full"])
def way(request):
    return request.param


def run(agent, script, *options, env=(), **others):
    return agent.cli("run", *options, "--", "sh", "-c", script, env={**os.environ, **dict(env)}, **others)


def test_streams_and_status_pass_through_and_outcomes_are_recorded(agent, way):
    agent.start()
    done = run(agent, "cat; echo err >&2", *way, input="in", env={"SLURM_JOB_ID": "41"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "in", "err\n")
    done = run(agent, "exit 9", *way, env={"SLURM_JOB_ID": "42"})
    assert done.returncode == 9 and done.stderr.count("\n") == 1 and "the node is not at fault" in done.stderr
    assert [(e.job, e.status, e.culprit) for e in agent.events("job")] == [("41", 0, None), ("42", 9, "job")]
    assert [run(agent, script, *way).returncode for script in ("exit 75", "kill -SEGV $$")] == [76, 139]
    assert agent.cli("run", *way, "--", "no-such-program").returncode == 127
    assert agent.verdict().state == "healthy"


def test_the_job_sees_nothing_of_python(agent):
    show = (
        "env | sort; grep -E 'SigBlk|SigIgn' /proc/self/status | cut -c 1-7,18-; ls /proc/self/fd"  # glibc's own aside
    )
    bare = subprocess.run(["sh", "-c", show], env={"PATH": os.defpath}, capture_output=True, text=True)
    guarded = agent.start().cli("run", "--", "sh", "-c", show, env={"PATH": os.defpath})
    assert guarded.stdout == bare.stdout


def test_it_does_not_start_on_a_bad_node(agent, way):
    agent.start().client.report("fan rattles")
    done = run(agent, "echo started", *way)
    assert (done.returncode, done.stdout) == (75, "") and "fan rattles" in done.stderr


@pytest.mark.parametrize(("requeues", "status"), [("2", 75), ("3", 9)])
def test_a_job_that_breaks_its_node_is_requeued_only_so_often(agent, way, requeues, status):
    flag = agent.folder / "broken"
    agent.switch().does(f"! ls {flag}")
    done = run(agent.start(), f"touch {flag}; exit 9", *way, env={"SLURM_RESTART_COUNT": requeues})
    assert done.returncode == status and "the node is at fault: probe" in done.stderr


def test_a_fault_that_has_cleared_still_counts_but_only_for_the_job_that_it_overlapped(agent):
    agent.start()
    before = time.time()
    with start_guard(agent, "echo up; read x; exit 1") as guard:
        agent.client.report("a blip")
        agent.client.clear(all=True)
        _, said = guard.communicate("\n")
    after = time.time()
    assert guard.returncode == 75 and "a blip" in said
    assert run(agent, "exit 1").returncode == 1
    agent.stop(signal.SIGKILL)
    blamed = agent.start().cli("blame", "--since", before, "--until", after, "--json")
    assert blamed.returncode == 75 and json.loads(blamed.stdout)["faults"][0]["message"] == "a blip"
    assert agent.cli("blame", "--since", after).stdout.startswith("the node is not at fault")
    assert agent.cli("blame", "--since", "2d", "--until", before).stdout.startswith("cannot tell")


@pytest.mark.parametrize(
    ("env", "status"),
    [
        ({}, 75),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 75),
        ({"CUDA_VISIBLE_DEVICES": "GPU-0"}, 1),
        ({"CUDA_VISIBLE_DEVICES": ""}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-0"}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-1", "CUDA_VISIBLE_DEVICES": "0"}, 75),
        ({"ROCR_VISIBLE_DEVICES": "0"}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "1"}, 1 if os.geteuid() else 75),  # a cgroup renumbers them
    ],
)
def test_only_the_jobs_own_gpus_count(agent, env, status):
    switch, flag = agent.switch(), agent.folder / "broken"
    good, bad = ({"subject": f"gpu:0000:0{n}:00", "device": {"uuid": f"GPU-{n}", "index": n}} for n in (0, 1))
    lines = [json.dumps({**gpu, "outcome": outcome}) for gpu, outcome in ((good, "pass"), (bad, "fail"))]
    switch.does(f"echo '{lines[0]}'; if [ -e {flag} ]; then echo '{lines[1]}'; fi")
    assert run(agent.start(), f"touch {flag}; exit 1", env=env).returncode == status


@pytest.mark.parametrize(
    ("options", "body", "said"),
    [
        ({"mode": "observe"}, "exit 1", "the node is at fault"),
        ({"severity": "warning"}, "exit 1", "the node is not at fault"),
        ({"convention": "nagios"}, "exit 3", "cannot tell"),
        ({"fail_for": "1h"}, "exit 1", "cannot tell"),
    ],
)
def test_what_is_no_critical_fault_leaves_the_jobs_status(agent, options, body, said):
    switch = agent.switch(**options)
    agent.start()
    switch.does(body)
    done = run(agent, "exit 9")
    assert done.returncode == 9 and said in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT])
def test_signals_are_passed_on_and_a_cancelled_job_is_not_requeued(agent, way, number):
    switch = agent.switch()
    with start_guard(agent.start(), f"trap 'kill $!; exit 7' {int(number)}; sleep 60 & echo up; wait", *way) as guard:
        switch.fail()
        guard.send_signal(number)
        assert guard.wait(30) == (75 if number == signal.SIGUSR1 else 7)


def test_the_terminal_is_the_jobs_and_ctrl_c_comes_once(agent):
    job = "import os, signal; signal.pthread_sigmask(0, [2]); print(os.tcgetpgrp(0) == os.getpgrp(), flush=True); "
    job += (
        "print('sent by', signal.sigwaitinfo([2]).si_pid, flush=True); input(); print(len(signal.sigpending()), 'more')"
    )
    command = [*NODEVET, "run", "--endpoint", agent.start().socket, "--", sys.executable, "-c", job]
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen(["setsid", "--ctty", *command], stdin=theirs, stdout=theirs) as guard,
        open(ours, "r+b", 0) as terminal,
    ):
        assert terminal.readline() == b"True\r\n"
        terminal.write(b"\x03")
        assert terminal.readline().endswith(b"sent by 0\r\n")
        terminal.write(b"\n")
        assert [terminal.readline(), terminal.readline()][1] == b"0 more\r\n"
        assert guard.wait(30) == 0
    os.close(theirs)


def test_kill_on_fault_ends_the_whole_job_but_not_for_a_shared_fault(agent):
    nfs = agent.switch("nfs", shared=True)
    stubborn = "(trap '' TERM; sleep 60 & echo $!); trap 'exit 0' TERM; while read x; do echo alive; done"
    with start_guard(agent.start(), stubborn, "--kill-on-fault", "--grace", "0.2s") as guard:
        nfs.fail()
        assert agent.client.run().state == "unhealthy"
        agent.stop()  # it must find the agent again
        agent.start()
        print(file=guard.stdin, flush=True)
        assert guard.stdout.readline() == "alive\n"
        agent.client.report("GPU on fire")
        assert guard.wait(30) == 75 and "GPU on fire" in guard.stderr.read()
    until(lambda: gone(guard.first_line), "the killed process to end")


def test_kill_on_fault_lets_a_job_finish_before_drain_and_reset_but_not_before_a_reset(agent):
    def driver_asks(action):
        with log.open("a") as file:
            print(f"NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 to 0x{action}", file=file)

    (log := agent.folder / "kern.log").touch()
    agent.check("kernel", "kernel_log", path=log)
    with start_guard(agent.start(), "echo; while read x; do echo alive; done", "--kill-on-fault") as guard:
        driver_asks(4)
        until(lambda: agent.verdict().state == "unhealthy", "the fault")
        assert agent.cli("gate").returncode == 1
        print(file=guard.stdin, flush=True)
        assert guard.stdout.readline() == "alive\n"
        driver_asks(1)
        assert guard.wait(60) == 75 and "a reset" in guard.stderr.read()


def test_a_users_script_serves_with_no_agent(agent):
    script, flag = Switch(agent.folder, "mine"), agent.folder / "broken"
    script.does(f"! ls {flag}")
    mine = "--health-check", script.script
    done = run(agent, "exit 9", *mine)
    assert done.returncode == 9 and "mine.sh passes" in done.stderr
    assert run(agent, f"touch {flag}; exit 9", *mine).returncode == 75
    assert run(agent, "echo started", *mine).stdout == ""
    flag.unlink()
    assert run(agent, f"touch {flag}; sleep 60", *mine, "--kill-on-fault", *SLOW).returncode == 75
    assert run(agent, "true", "--health-check", agent.folder / "absent").returncode == 2


def test_with_no_agent_it_checks_for_itself_and_says_what_it_cannot_tell(agent):
    switch = agent.switch()
    args = "run", "--config", agent.write(), "--", "false"
    done = nodevet(*args)
    assert done.returncode == 1 and "cannot tell" in done.stderr
    switch.fail()
    assert nodevet(*args).returncode == 75


def test_a_killed_agents_stored_fault_still_counts(agent):
    agent.start().client.report("fan rattles")
    agent.stop(signal.SIGKILL)
    done = nodevet("run", "--config", agent.config, "--", "false")
    assert done.returncode == 75 and "fan rattles" in done.stderr


def test_a_killed_agents_stored_silence_still_holds(agent):
    agent.switch().fail()
    assert agent.start().cli("silence", "probe", "--for", "1h").returncode == 0
    agent.stop(signal.SIGKILL)
    assert nodevet("run", "--config", agent.config, "--", "false").returncode == 1


def test_a_stored_maintenance_hides_no_failing_check(agent):
    probe = agent.switch()
    with start_guard(agent.start(), "echo up; read x; exit 1", "--config", agent.config) as guard:
        assert agent.cli("maintenance", "--for", "1h").returncode == 0
        agent.stop(signal.SIGKILL)
        probe.fail()
        assert "at fault: probe" in guard.communicate("\n")[1] and guard.returncode == 75


def test_but_a_silenced_one_is_still_not_blamed(agent, monkeypatch):
    probe = agent.switch()
    assert agent.start().cli("silence", "probe", "--for", "1h").returncode == 0
    assert agent.cli("maintenance", "--for", "1h").returncode == 0
    agent.stop(signal.SIGKILL)
    probe.fail()
    monkeypatch.setattr("nodevet.jobs.gate.RESTART", 0)
    assert not Gate([str(agent.socket)], fallback=Fallback(agent.config)).blame(Job()).node_at_fault


def test_the_job_does_not_outlive_a_killed_guard(agent):
    # Once a signal has come back through the guard, it has finished starting the job.
    job = "trap 'echo $$; exec sleep 60' USR1; kill -USR1 $PPID; while :; do sleep 0.05; done"
    with start_guard(agent.start(), job) as guard:
        guard.kill()
    until(lambda: gone(guard.first_line))


def test_the_guard_imports_next_to_nothing(agent):
    program = (
        "import sys, atexit; before = set(sys.modules); atexit.register(lambda: print(*set(sys.modules) - before))"
    )
    command = [sys.executable, "-c", f"{program}; import nodevet.cli; nodevet.cli.main()", "run", "--endpoint"]
    loaded = subprocess.check_output([*command, agent.start().socket, "--", "true"], text=True).split()
    assert {name for name in loaded if not name.startswith("nodevet")} <= {"_socket", "fcntl", "gc"}


def test_a_script_beside_the_job_gets_its_signals_and_orphans_are_reaped(agent):
    script, masks = Switch(agent.folder, "mine"), agent.folder / "masks"
    script.does(f"exec grep SigBlk /proc/self/status >> {masks}")
    options = "--health-check", script.script, "--kill-on-fault", *SLOW
    with start_guard(agent, "(true & echo $!); read x", *options) as guard:
        until(lambda: script.runs > 2 and not Path(f"/proc/{guard.first_line}").exists())
        guard.communicate("\n")
    assert guard.returncode == 0 and set(masks.read_text().split()) == {"SigBlk:", "0" * 16}


def test_under_nohup_a_hang_up_does_not_turn_the_blame_off(agent):
    switch = agent.switch()
    command = [
        "nohup",
        *NODEVET,
        "run",
        "--endpoint",
        agent.start().socket,
        "--",
        "sh",
        "-c",
        "kill -HUP $PPID; echo; read x",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as guard:
        guard.stdout.readline()
        switch.fail()
    assert guard.returncode == 75


def test_a_named_agent_that_is_absent_is_worth_a_word(agent, way):
    done = run(agent, "true", *way)
    assert done.returncode == 0 and "no agent listens" in done.stderr
