"""The wall clock is set back under a job."""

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
def test_a_fault_that_ends_before_the_job_seems_to_have_begun_still_counts(agent, during):
    shim, clock, back = (agent.folder / name for name in ("clock.so", "clock", "back"))
    subprocess.run([COMPILER, "-shared", "-fPIC", "-o", shim, SHIM, "-ldl"], check=True)
    clock.write_bytes(bytes(8))
    back.write_bytes(struct.pack("q", -3600))
    agent.env = {"LD_PRELOAD": str(shim), "CAMPAIGN_CLOCK": str(clock)}
    probe = agent.switch()
    agent.start()
    job = f"{NODEVET[0]} report --endpoint {agent.socket} rattles"
    passing = f"cat {back} 1<>{clock}; {NODEVET[0]} clear --endpoint {agent.socket} operator >/dev/null"
    if during == "the job":
        job += f"; {passing}"
    else:
        probe.does(passing)
    done = agent.cli("run", "--", "sh", "-c", f"{job}; exit 1", env=os.environ | agent.env)
    assert done.returncode == 75, done.stderr
    assert not agent.verdict().faults
