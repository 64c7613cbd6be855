"""The time that `nodevet run -- srun` takes to ask 3 nodes and 30, on a real Slurm.

Each node has an agent with one check, which takes a second, so asking them in turn would take a second a node. All the
nodes share this machine's cores, so what each spends on starting Python adds up here, as it would not on a cluster.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import CHECKOUT, ENV, Agent, Figure

SIZES = 3, 30
RUNS = 5
CHECK = 'default_checks = false\n[checks.slow]\nkind = "script"\ncommand = ["sleep", "1"]\nevery = "1h"\n'


def measure(installation):
    if os.geteuid() or not shutil.which("slurmctld", path=f"{ENV['PATH']}:/usr/sbin"):
        print("  not measured: it needs root, and the Slurm that tests/peers/install installs")
        return
    inner = sys.executable, __file__, installation.python, tempfile.mkdtemp(dir=installation.folder)
    command = [CHECKOUT / "tests/peers/slurm-sandbox", "-n", str(max(SIZES)), *inner]
    results = json.loads(subprocess.run(command, env=ENV, stdout=subprocess.PIPE, check=True).stdout)
    for size, result in zip(SIZES, results, strict=True):
        yield Figure(f"{size} nodes: steps of the guard's own", result["steps"], at_most=1)
        yield Figure(f"until the command starts, median of {RUNS}", result["before"], "s")
        yield Figure("from its failure to the guard's end", result["after"], "s")
        yield Figure("from a fault to the guard's end", result["killed"], "s")
    yield Figure(
        f"after a failure, {SIZES[1]} nodes against {SIZES[0]}", results[1]["after"] / results[0]["after"], "times"
    )


def start(nodevet, folder, size, script, *options):
    guard = nodevet, "run", "--endpoint", f"{folder}/%n/agent.sock", *options
    command = "salloc", "-Q", f"--nodelist=n[1-{size}]", f"-N{size}", *guard, "--", "sh", "-c", script
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(guard, status, words):
    output, errors = guard.communicate()
    if guard.returncode != status or words not in errors:
        sys.exit(f"status {guard.returncode}: {errors}")
    return output


def time_failure(nodevet, folder, size):
    began = time.time()
    guard = start(nodevet, folder, size, "date +%s.%N; srun printenv SLURM_STEP_ID | uniq; date +%s.%N; exit 1")
    started, step, failed = map(float, finish(guard, 1, "no node is at fault").split())
    return step, started - began, time.time() - failed


def time_fault(nodevet, folder, size):
    last = "--endpoint", f"{folder}/n{size}/agent.sock"
    guard = start(nodevet, folder, size, "exec srun sh -c 'echo; exec sleep 600'", "--kill-on-fault")
    for _ in range(size):
        guard.stdout.readline()
    began = time.time()
    subprocess.run([nodevet, "report", "it is broken", *last], check=True, capture_output=True)
    finish(guard, 75, f"n{size} is at fault")
    took = time.time() - began
    subprocess.run([nodevet, "clear", "--all", *last], check=True, capture_output=True)
    return took


def inside(python, folder):
    """Runs in the cluster's namespaces, all of whose processes end with it."""
    nodevet, agents, results = str(Path(python).with_name("nodevet")), [], []
    for number in range(1, max(SIZES) + 1):
        (own := folder / f"n{number}").mkdir()
        agents.append(Agent(nodevet, own, f'node = "n{number}"\n{CHECK}'))
    for agent in agents:
        agent.wait_until_work_may_start()
    for size in SIZES:
        steps, before, after = zip(*(time_failure(nodevet, folder, size) for _ in range(RUNS)), strict=True)
        killed = median(time_fault(nodevet, folder, size) for _ in range(RUNS))
        results.append({"steps": max(steps), "before": median(before), "after": median(after), "killed": killed})
    print(json.dumps(results))


if __name__ == "__main__":
    inside(sys.argv[1], Path(sys.argv[2]))
