"""On a real Kubernetes: from an Xid in the log to the taint, and the idle agent with everything on.

The agent has the default checks, eight simulated GPUs, the device plugin, labels, eviction and repair. The time
includes the request that sees the taint. Memory is measured as `idle` does.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import CHECKOUT, Agent, Figure
from idle import cpu_seconds, samples

from nodevet.api.client import Client

FAULTS = 20
XID = "NVRM: Xid (PCI:0000:3a:00): 79, pid=1, GPU has fallen off the bus.\n"


def measure(installation):
    if os.geteuid() or not (CHECKOUT / ".peers/kubernetes.done").exists():
        print("  not measured: it needs root, and the Kubernetes that tests/peers/install installs")
        return
    sys.path.append(str(CHECKOUT / "tests"))
    from agents import until
    from gpu.standin import StandIn
    from peers.kube import Kube

    folder = Path(tempfile.mkdtemp(dir=installation.folder))
    StandIn(folder / "driver/usr/lib")
    (log := folder / "kern.log").touch()
    with Kube() as kube:
        config = f'''node = "{kube.node_name}"
            driver_root = "{folder}/driver"
            [kubernetes]
            kubeconfig = "{kube.agent_env["KUBECONFIG"]}"
            device_plugin = true
            evict = true
            [repair]
            [checks.kernel]
            kind = "kernel_log"
            path = "{log}"
            '''
        (inside := folder / "nodevet").write_text(
            f'#!/bin/sh\nexec {" ".join(kube.prefix)} {installation.nodevet} "$@"'
        )
        inside.chmod(0o755)
        agent = Agent(str(inside), folder, config)
        try:
            until(lambda: kube.node()["status"]["allocatable"].get("nvidia.com/gpu") == "8", "eight GPUs")
            agent.wait_until_work_may_start()
            until(lambda: not kube.taints(), "the pending taint to go")
            began, at_start, asked = time.monotonic(), cpu_seconds(agent), len(kube.writes())
            alone = max(sample[0] for sample in samples(agent))
            cores, writes = (cpu_seconds(agent) - at_start) / (time.monotonic() - began), len(kube.writes()) - asked
            delays = [fault_to_taint(kube, agent, log) for _ in range(FAULTS)]
        finally:
            agent.process.terminate()
            agent.process.wait(15)
    yield Figure("peak PSS, if nothing else shared its pages", alone, "MiB", at_most=80)
    yield Figure("CPU", cores, "cores")
    yield Figure("writes to the API server while idle", writes)
    yield Figure(f"fault to taint, median of {FAULTS}", median(delays), "s", at_most=0.25)
    yield Figure("fault to taint, slowest", max(delays), "s")


def fault_to_taint(kube, agent, log):
    time.sleep(4)  # a flapping node's writes are paced, which is not what is measured here
    assert not kube.taints()
    began = time.monotonic()
    with log.open("a") as file:
        file.write(XID)
    while not kube.taints():
        if time.monotonic() > began + 30:
            sys.exit("the node was never tainted")
        time.sleep(0.002)
    delay = time.monotonic() - began
    Client(agent.socket).clear(all=True)
    return delay
