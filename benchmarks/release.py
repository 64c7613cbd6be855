"""The gates, the guards and the idle agent of this tree, as ratios to those of the last release.

The release comes from this repository's history; RELEASE names another commit. Both are installed in the same way, and
each command asks an agent of its own version. They take turns, and swap who goes first in each round.
"""

import contextlib
import os
import subprocess
import sys
import time
from math import sqrt
from statistics import mean, stdev

from guard import wrapper
from harness import CHECKOUT, Figure, Installation, time_command
from idle import SAMPLE_EVERY, cpu_seconds, idle_agent, samples

RELEASE = os.environ.get("RELEASE", "dd43a10")  # 0.1.0
RUNS = 500
WARM_UP = 10
IDLE_PAIRS = 6  # one idle agent's CPU differs from its twin's by as much as a tenth


def install_release(folder):
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        sys.exit(f"cannot take {RELEASE} from git, as in a shallow clone: {archive.stderr.decode().strip()}")
    (source := folder / "source").mkdir(parents=True)
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    return Installation(folder, source)


@contextlib.contextmanager
def job_commands(installation):
    """The commands that start once for every job, by name, and their environment."""
    with installation.agent() as agent:
        agent.wait_until_work_may_start()
        nodevet, endpoint = installation.nodevet, ("--endpoint", agent.socket)
        commands = {
            "gate": [nodevet, "gate", *endpoint],
            "run": [nodevet, "run", *endpoint, "--", "/bin/true"],
            "slurm prolog": [nodevet, "slurm", "prolog", *endpoint],
            "hq guard": [nodevet, "hq", "guard", "--strict", "--", "/bin/true"],
        }
        with wrapper(installation, agent) as (_, env):
            yield commands, env


def time_in_turns(ours, theirs):
    """The timings of two commands, each given with its environment."""
    timings = [], []
    for number in range(WARM_UP + RUNS):
        for side in (0, 1) if number % 2 else (1, 0):
            timings[side].append(time_command(*(ours, theirs)[side]))
    return [side[WARM_UP:] for side in timings]


def compare(name, ours, theirs, unit):
    """The means of two series of paired measurements, their ratio, and how far chance may have moved that."""
    spread = stdev(a - b for a, b in zip(ours, theirs, strict=True))
    yield Figure(f"{name}, {RELEASE}", mean(theirs), unit)
    yield Figure(f"{name}, this tree", mean(ours), unit)
    yield Figure(f"{name}, ratio", mean(ours) / mean(theirs), "times", at_most=1)
    yield Figure(f"{name}, standard error", spread / sqrt(len(ours)) / mean(theirs), "times")


def compare_commands(tree, release):
    with job_commands(tree) as (ours, our_env), job_commands(release) as (theirs, their_env):
        for name in ours:
            sides = time_in_turns((ours[name], our_env), (theirs[name], their_env))
            yield from compare(f"{name}: CPU", *([timing.cpu_ms for timing in side] for side in sides), "ms")
            yield from compare(f"{name}: elapsed", *([timing.elapsed_ms for timing in side] for side in sides), "ms")


def compare_idle_agents(tree, release):
    """All agents run at once, and are measured as in `idle`. Each figure is a mean over the agents of one side."""
    with contextlib.ExitStack() as stack:
        agents = [stack.enter_context(idle_agent(side)) for side in (tree, release) * IDLE_PAIRS]
        began, at_start = time.monotonic(), [*map(cpu_seconds, agents)]
        samplers = [samples(agent, SAMPLE_EVERY / len(agents)) for agent in agents]
        sizes = [[sample[0] for sample in turn] for turn in zip(*samplers, strict=False)]
        seconds = time.monotonic() - began
        cores = [(cpu_seconds(agent) - before) / seconds for agent, before in zip(agents, at_start, strict=True)]
    peaks = [*map(max, zip(*sizes, strict=True))]
    yield from compare("idle agent: peak memory", peaks[::2], peaks[1::2], "MiB")
    yield from compare("idle agent: CPU", cores[::2], cores[1::2], "cores")


def measure(installation):
    release = install_release(installation.folder / "release")
    yield from compare_commands(installation, release)
    yield from compare_idle_agents(installation, release)
