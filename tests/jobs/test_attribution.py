"""What the guard, `blame` and the history say of a failure on one node, with a real agent and with none."""

import json
import signal
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from agents import nodevet

from nodevet.api.client import Client
from nodevet.jobs.answers import Attribution
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.model import Blame, Culprit

HIT, OTHER = "0000:3b:00", "0000:5e:00"
XID_79 = f"NVRM: Xid (PCI:{HIT}): 79, pid=7, name=python, GPU has fallen off the bus."
XID_94 = f"NVRM: Xid (PCI:{HIT}): 94, pid=7, name=python, Contained: SM (0x1). RST: No, D-RST: No"
DATED = "$(date -u +%FT%T.%6N+00:00) gpu017 kernel: "


@pytest.fixture
def log(agent):
    (log := agent.folder / "kern.log").touch()
    agent.check("kernel", "kernel_log", path=log)
    return log


def fail_with(agent, log, line, *options):
    return agent.cli("run", *options, "--", "sh", "-c", f'echo "{line}" >> {log}; exit 9')


def blame(agent, since, *options):
    done = agent.cli("blame", "--since", since.isoformat(), "--json", *options)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("observer", ["agent", "check"])
def test_observe_mode_changes_only_the_guards_status(agent, log, observer):
    (agent.options if observer == "agent" else agent.checks["kernel"])["mode"] = "observe"
    agent.start()
    since = datetime.now(UTC)
    done = fail_with(agent, log, XID_79)
    assert done.returncode == 9 and "the node is at fault: kernel" in done.stderr
    assert [event.culprit for event in agent.events("job")] == ["node"]
    status, said = blame(agent, since)
    assert (status, said["culprit"], said["nodes"], said["suspects"]) == (75, "node", ["gpu017"], [])
    # A guard of 0.1.0 goes by the status alone.
    assert Gate([str(agent.socket)]).ask(["blame", f"since={since.timestamp():.3f}"]).status == 0


def test_so_it_does_with_no_agent(agent):
    agent.options["mode"] = "observe"
    agent.switch().fail()
    done = nodevet("run", "--config", agent.write(), "--", "sh", "-c", "exit 9")
    assert done.returncode == 9 and "the node is at fault: probe: it is broken" in done.stderr


def test_a_fault_in_maintenance_is_the_nodes(agent, log):
    agent.start().cli("maintenance", "--for", "1h")
    since = datetime.now(UTC)
    assert blame(agent, since)[1]["culprit"] == "unknown"
    log.write_text(XID_79 + "\n")
    status, said = blame(agent, since)
    assert (status, said["culprit"], said["faults"][0]["code"]) == (75, "node", "xid-79")


def test_a_contained_memory_error_costs_the_job_nothing_and_the_node_stays_in(agent, log):
    agent.start()
    elsewhere = fail_with(agent, log, XID_94, "--gpus", OTHER)
    hit = fail_with(agent, log, XID_94, "--gpus", HIT)
    later = fail_with(agent, log, "all is well", "--gpus", HIT)
    assert [done.returncode for done in (elsewhere, hit, later)] == [9, 75, 9]
    assert "contained memory error" in hit.stderr and "Xid" not in elsewhere.stderr + later.stderr
    assert [event.culprit for event in agent.events("job")] == ["job", "node", "job"]
    assert agent.verdict().state == "healthy"


@pytest.mark.parametrize(("date", "status"), [(DATED, 75), ("", 9)])
def test_with_no_agent_that_takes_a_line_with_a_date(agent, log, date, status):
    options = "--config", agent.write()
    assert fail_with(agent, log, date + XID_94, *options).returncode == status
    assert fail_with(agent, log, "all is well", *options).returncode == 9


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_time_before_a_reboot_is_not_the_jobs(agent, machine, how):
    agent.options["root"] = machine.root
    agent.start()
    since, until = datetime.now(UTC), datetime.now(UTC)
    assert agent.client.blame(since, until).culprit == "job"
    agent.stop(how)
    machine.write("/proc/sys/kernel/random/boot_id", f"{uuid.uuid4()}\n")
    agent.start()
    assert "rebooted" in agent.client.blame(since, until).reason
    assert "job" not in (agent.client.blame(since, until).culprit, agent.client.blame(since).culprit)
    assert agent.client.blame(datetime.now(UTC)).culprit == "job"


def test_a_start_that_is_still_to_come_clears_nobody(agent):
    status, said = blame(agent.start(), datetime.now(UTC) + timedelta(hours=1))
    assert (status, said["culprit"], "still to come" in said["reason"]) == (0, "unknown", True)


def test_record_blame_runs_no_check(agent):
    probe = agent.switch(shared=True)
    gate, job = Gate([str(agent.start().socket)]), Job("7")
    probe.fail()
    answer, runs = gate.blame(job), probe.runs
    gate.record_blame(job, 3)
    assert (answer.culprit, answer.node_at_fault, answer.reason[:19]) == ("shared", True, "probe: it is broken")
    assert [(event.job, event.status, event.culprit) for event in agent.events("job")] == [("7", 3, "shared")]
    assert probe.runs == runs


@pytest.mark.parametrize(
    ("status", "sentence", "culprit"),
    [
        (75, "the node is at fault: disk: full (since 11:00:00Z)", "node"),
        (75, "the node is at fault: nfs: hangs (since 11:00:00Z, until 11:01:00Z, shared with other nodes)", "shared"),
        (0, "the node is not at fault: no critical fault of gpu017 overlapped it", "job"),
        (0, "cannot tell whether the node is at fault: the node rebooted at 2026-03-02T11:00:00Z", "unknown"),
    ],
)
def test_the_replies_of_the_first_release_are_understood(status, sentence, culprit):
    answer = Attribution.from_reply(status, sentence)
    assert (answer.culprit, answer.node_at_fault, answer.sentence) == (culprit, bool(status), sentence)
    assert answer.reason == sentence.partition(": ")[2]


@pytest.mark.parametrize(("culprit", "nodes"), [(Culprit.NODE, ("gpu017",)), (Culprit.SHARED, ())])
def test_the_client_names_the_node_for_an_agent_that_does_not(monkeypatch, tmp_path, culprit, nodes):
    monkeypatch.setattr(Client, "_call", lambda *_: Blame(node="gpu017", culprit=culprit, reason="it is broken"))
    with Client(tmp_path / "agent.sock") as client:
        assert client.blame(datetime.now(UTC)).nodes == nodes
