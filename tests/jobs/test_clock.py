"""The wall clock is set under a job."""

import os
import struct
import subprocess
from pathlib import Path

import pytest
from agents import NODEVET
from gpu.standin import COMPILER

SHIM = Path(__file__).parents[2] / "campaign/clock.c"


@pytest.mark.skipif(not COMPILER, reason="needs a C compiler")
@pytest.mark.parametrize("during", ["the job", "the checks after it"])
@pytest.mark.parametrize("skews", [[-3600], [3600], [3600, 0]])
def test_a_fault_that_has_ended_still_counts(agent, during, skews):
    shim, clock = agent.folder / "clock.so", agent.folder / "clock"
    subprocess.run([COMPILER, "-shared", "-fPIC", "-o", shim, SHIM, "-ldl"], check=True)
    clock.write_bytes(bytes(8))
    agent.env = {"LD_PRELOAD": str(shim), "CAMPAIGN_CLOCK": str(clock)}
    probe = agent.switch()
    agent.start()
    job = f"{NODEVET[0]} report --endpoint {agent.socket} rattles"
    steps = []
    for skew in skews:
        (setting := agent.folder / f"skew{skew}").write_bytes(struct.pack("q", skew))
        steps += f"cat {setting} 1<>{clock}", f"{NODEVET[0]} clear --endpoint {agent.socket} --all >/dev/null"
    passing = "; ".join(steps)
    if during == "the job":
        job += f"; {passing}"
    else:
        probe.does(passing)
    done = agent.cli("run", "--", "sh", "-c", f"{job}; exit 1", env=os.environ | agent.env)
    assert done.returncode == 75, done.stderr
    assert not agent.verdict().faults
