"""What the agent, with the default checks and eight simulated GPUs, takes from a busy loop on the very same core.

The kernel's count of the time that the loop waited for its core, for a minute without the agent and a minute with it.
"""

import os
import runpy
import time
from pathlib import Path

from harness import CHECKOUT, Figure

SECONDS = 60


def spin():
    """The share of the time lost, in percent, and the longest pause in milliseconds."""

    def waited():
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9

    before, longest = waited(), 0.0
    began = last = time.monotonic()
    while (now := time.monotonic()) < began + SECONDS:
        longest, last = max(longest, now - last), now
    return (waited() - before) / SECONDS * 100, longest * 1000


def measure(installation):
    runpy.run_path(str(CHECKOUT / "tests/gpu/standin.py"))["StandIn"](installation.folder / "beside/usr/lib")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # the agent and its children inherit this
    try:
        alone = spin()
        with installation.agent(f'driver_root = "{installation.folder}/beside"\n') as agent:
            agent.wait_until_work_may_start()
            beside = spin()
    finally:
        os.sched_setaffinity(0, cores)
    for name, (lost, longest) in (("alone", alone), ("beside the agent", beside)):
        yield Figure(f"time lost, {name}", lost, "%")
        yield Figure("  the longest pause", longest, "ms")
