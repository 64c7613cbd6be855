"""The idle agent and its children over five minutes, with the default checks and eight simulated GPUs.

It measures as `idle` does. The GPUs are the tests' stand-in, so what NVIDIA's own library costs is not in the figures.
"""

import runpy
import sys
import time

from harness import CHECKOUT, Figure
from idle import cpu_seconds, samples


def measure(installation):
    nvml = runpy.run_path(str(CHECKOUT / "tests/gpu/standin.py"))["StandIn"](installation.folder / "driver/usr/lib")
    with installation.agent(f'driver_root = "{installation.folder}/driver"\n') as agent:
        agent.wait_until_work_may_start()
        began, at_start = time.monotonic(), cpu_seconds(agent)
        alone, pss, rss, processes = map(max, zip(*samples(agent), strict=True))
        cores = (cpu_seconds(agent) - at_start) / (time.monotonic() - began)
        states = [gpu["state"] for gpu in agent.verdict()["gpus"]]
        if states != ["healthy"] * 8 or not nvml.attached:
            sys.exit(f"the agent must be attached to eight healthy GPUs, and has {states}")
    yield Figure("GPUs", len(states))
    yield Figure("most processes of the agent", processes)
    yield Figure("peak RSS, summed", rss, "MiB")
    yield Figure("peak PSS, as the kernel shares it out now", pss, "MiB")
    yield Figure("peak PSS, if nothing else shared its pages", alone, "MiB", at_most=65)
    yield Figure("CPU", cores, "cores", at_most=0.002)
