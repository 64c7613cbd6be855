"""Which checks a fresh gate takes for overdue."""

import socket

from agents import patched, until
from kernel_logs import KernelLog


def test_a_check_that_has_answered_is_not_overdue_for_running_again_while_a_slower_one_ends(agent):
    quick, slow = agent.switch("quick", timeout="5m"), agent.switch("slow", timeout="5m")
    agent.start()
    release, runs = agent.folder / "release", quick.runs
    slow.does(f"until [ -e {release} ]; do sleep 0.05; done; sleep 3")
    with socket.socket(socket.AF_UNIX) as gate, socket.socket(socket.AF_UNIX) as other:
        gate.connect(str(agent.socket))
        gate.sendall(b"NODEVET/1 gate fresh within=60\n")
        until(lambda: quick.runs > runs)
        agent.client.run(["quick"])  # so the gate's run of it is over
        quick.does(f"touch {release}; sleep 600")
        other.connect(str(agent.socket))
        other.sendall(b"NODEVET/1 gate fresh within=60\n")
        gate.settimeout(60)
        assert gate.recv(999).startswith(b"0 ")


SLOW_LOG = """
import asyncio, pathlib
from nodevet.checks.kernel_log import KernelLog
async def run(self, host, real=KernelLog.run):
    pathlib.Path("{began}").touch()
    await asyncio.sleep(2)
    return await real(self, host)
KernelLog.run = run
from nodevet.agent import runner; runner.CATCH_UP = 0  # which would hide it, for a log
"""


def test_a_gate_waits_for_the_new_check_if_a_reload_cuts_its_run_short(agent, machine):
    KernelLog(agent, machine)
    agent.start(prefix=patched(SLOW_LOG.format(began=(began := agent.folder / "began"))))
    agent.client.run()
    began.unlink()
    with socket.socket(socket.AF_UNIX) as gate:
        gate.connect(str(agent.socket))
        gate.sendall(b"NODEVET/1 gate fresh within=60\n")
        until(began.exists)
        agent.checks["kernel"]["every"] = "2h"
        agent.reload()
        gate.settimeout(60)
        assert gate.recv(999).startswith(b"0 ")
