"""CPU that `nodevet hq guard` and `nodevet run` cost a task on a cached verdict, against `python -c pass`.

The task is /bin/true, and its own CPU is counted in the guards' figures. What the wrapper or the agent spends on its
answers is not, and is shown apart. All take turns, so that whatever else the machine does falls on each alike.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

from harness import ENV, Figure, time_command

RUNS = 500
WARM_UP = 10
HQ = """#!/bin/sh
case "$*" in
*start*) mkfifo "$0.stop"; echo '[{"id": 1}]'; echo "$NODEVET_HQ_SOCKET" >&2; read -r _ < "$0.stop" ;;
*stop*) echo > "$0.stop" ;;
esac
"""


def spent_ms(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def wrapper(installation, agent):
    """The real wrapper around a worker that does nothing, and the environment that it gives its tasks."""
    hq = installation.folder / "hq"
    hq.write_text(HQ)
    hq.chmod(0o755)
    command = [installation.nodevet, "hq", "worker", "--endpoint", agent.socket, hq, "worker", "start"]
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE, text=True) as process:
        try:
            socket = next((line.strip() for line in process.stderr if line.startswith("/")), None)
            yield process, {**ENV, "NODEVET_HQ_SOCKET": socket or sys.exit("the worker did not start")}
        finally:
            process.terminate()
            process.communicate()


def measure(installation):
    with installation.agent() as agent:
        agent.wait_until_work_may_start()
        commands = {
            "python -c pass": [installation.python, "-c", "pass"],
            "/bin/true": ["/bin/true"],
            "hq guard": [installation.nodevet, "hq", "guard", "--strict", "--", "/bin/true"],
            "run": [installation.nodevet, "run", "--endpoint", agent.socket, "--", "/bin/true"],
        }
        with wrapper(installation, agent) as (process, env):
            before = spent_ms(process), spent_ms(agent.process)
            rounds = [
                [time_command(command, env).cpu_ms for command in commands.values()] for _ in range(WARM_UP + RUNS)
            ]
            wrappers, agents = spent_ms(process) - before[0], spent_ms(agent.process) - before[1]
    means = dict(zip(commands, map(mean, zip(*rounds[WARM_UP:], strict=True)), strict=True))
    for name, value in means.items():
        yield Figure(f"{name}, mean of {RUNS}", value, "ms")
    for name in ("hq guard", "run"):
        yield Figure(f"{name} and /bin/true, ratio of the means", means[name] / means["python -c pass"], "times", 1.5)
    yield Figure("the wrapper, for each task", wrappers / len(rounds), "ms")
    yield Figure("the agent, for each task", agents / len(rounds) / 2, "ms")
