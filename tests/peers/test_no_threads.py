"""An agent at its limit of processes, which can start no thread."""

import os
import resource
import signal
import subprocess

import pytest
from agents import until

# The limit doesn't bind root. This user has no other processes, and may still read the installation.
UID = 2_000_000 + os.getpid()
AS_USER = ("setpriv", f"--reuid={UID}", "--inh-caps=+dac_override", "--ambient-caps=+dac_override")


def set_limit(agent, processes):
    subprocess.run([*AS_USER, "prlimit", f"--pid={agent.process.pid}", f"--nproc={processes}:"], check=True)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_fault_is_published_stored_and_logged(agent, from_the_start):
    agent.start(prefix=(*AS_USER, "prlimit", "--nproc=1:") if from_the_start else AS_USER)
    set_limit(agent, 1)
    agent.client.report("it is broken", code="broken")
    assert agent.cli("gate").returncode == 1
    assert [fault.code for fault in agent.verdict().faults] == ["broken"]
    assert [event.code for event in agent.events("opened")] == ["broken"]
    until(lambda: "it is broken" in agent.log, "the log")
    agent.stop(signal.SIGKILL)
    assert [fault.code for fault in agent.start().verdict().faults] == ["broken"]


def test_a_reload_uses_the_spare_thread(agent):
    agent.start(prefix=AS_USER)
    set_limit(agent, 1)
    assert [agent.reload().code for _ in range(3)] == ["reloaded"] * 3
    assert agent.stop() == 0


def test_work_waits_until_a_thread_can_be_started(agent):
    agent.options["nfd_file"] = labels = agent.folder / "labels"
    agent.start(prefix=(*AS_USER, "prlimit", "--nproc=1:"))
    assert not labels.exists()
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    set_limit(agent, "unlimited" if hard == resource.RLIM_INFINITY else hard)
    until(labels.exists, "the file")
