"""From an Xid in the log to `sinfo` showing the drain, on two real releases of Slurm; and the CPU of a hook.

The agent has the default checks and an empty `[slurm]`. The time includes the `sinfo` that sees the drain.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from harness import CHECKOUT, ENV, Agent, Figure, time_command

RELEASES = {"22.05": (), "24.11": ("-r", CHECKOUT / ".peers/slurm-24.11")}  # the sandbox's options
FAULTS = 20
HOOKS = 100
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n"


def measure(installation):
    if os.geteuid() or not shutil.which("slurmctld", path=f"{ENV['PATH']}:/usr/sbin"):
        print("  not measured: it needs root, and the Slurm that tests/peers/install installs")
        return
    for release, options in RELEASES.items():
        if options and not options[-1].is_dir():
            print(f"  Slurm {release} not measured: run tests/peers/install")
            continue
        inner = sys.executable, __file__, installation.python, tempfile.mkdtemp(dir=installation.folder)
        command = [CHECKOUT / "tests/peers/slurm-sandbox", "-n", "1", *options, *inner]
        drains, bare, hook = json.loads(subprocess.run(command, env=ENV, stdout=subprocess.PIPE, check=True).stdout)
        yield Figure(f"Slurm {release}: fault to drained, median of {FAULTS}", median(drains), "s", at_most=0.5)
        yield Figure("fault to drained, slowest", max(drains), "s", at_most=1)
        yield Figure(f"slurm prolog, mean CPU of {HOOKS}", mean(hook), "ms")
        yield Figure("against python -c pass", mean(hook) / mean(bare), "times", at_most=1.3)


def wait_for_reason(start):
    deadline, command = time.monotonic() + 30, ["sinfo", "-h", "-N", "-n", "n1", "-O", "Reason:"]
    while not subprocess.check_output(command, text=True).startswith(start):
        if time.monotonic() > deadline:
            sys.exit(f"the node's reason never became {start!r}")
        time.sleep(0.005)


def inside(python, folder):
    """Runs in the cluster's namespaces, all of whose processes end with it."""
    nodevet, log = str(Path(python).with_name("nodevet")), folder / "kern.log"
    log.touch()
    agent = Agent(nodevet, folder, f'node = "n1"\n[slurm]\n[checks.kernel]\nkind = "kernel_log"\npath = "{log}"\n')
    agent.wait_until_work_may_start()
    commands = [python, "-c", "pass"], [nodevet, "slurm", "prolog", "--endpoint", agent.socket]
    bare, hook = zip(*([time_command(command).cpu_ms for command in commands] for _ in range(HOOKS)), strict=True)
    drains = []
    for _ in range(FAULTS):
        wait_for_reason("none")
        began = time.monotonic()
        with log.open("a") as file:
            file.write(XID)
        wait_for_reason("nodevet: kernel:")
        drains.append(time.monotonic() - began)
        subprocess.run([nodevet, "clear", "--all", "--endpoint", agent.socket], check=True, capture_output=True)
    print(json.dumps([drains, bare, hook]))


if __name__ == "__main__":
    inside(sys.argv[1], Path(sys.argv[2]))
