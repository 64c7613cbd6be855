"""The agent resets a made-up GPU, with scripts in the place of nvidia-smi and systemctl."""

from pathlib import Path

from agents import until
from gpu_clients import GpuHost

XID = "NVRM: Xid (PCI:0000:3b:00): 95, Uncontained: FBHUB. RST: Yes, D-RST: No"


def _break(node):
    with node.machine.path("/var/log/kern.log").open("a") as log:
        log.write(f"[{86400 + len(node.agent.events())}.000000] {XID}\n")


def _repair_says(node, words):
    until(lambda: words in node.agent.verdict().repair, f"repair to say {words!r}")


def a_gpu_needs_a_reset_under_a_job(node):
    node.host = GpuHost(node.agent, node.machine)
    node.host.program("nodevet", ":")
    node.save("job", "")
    node.save("/etc/nodevet/no-jobs.sh", "#!/bin/sh\ntest -e /srv/job || exit 0\necho a job still runs; exit 1\n")
    node.machine.write("/var/log/kern.log", "")
    node.agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    node.agent.tables["repair"] = {"every": "0.2s"}
    node.agent.start().becomes("healthy")
    _break(node)
    _repair_says(node, "a job still runs")


def the_job_ends(node):
    Path("/srv/job").unlink()
    until(lambda: node.agent.events("hold-end"), "the repair to end")
    node.agent.becomes("healthy")


def a_process_keeps_the_gpu_open(node):
    node.agent.tables["repair"]["every"] = "1h"  # or `status` could meet the next try
    node.agent.reload()
    node.host.process(48211, "python3")
    _break(node)
    _repair_says(node, "python3")
