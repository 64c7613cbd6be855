"""From an Xid to the ListAndWatch message that marks its GPU, by way of the kernel's log and of NVML's events.

Each Xid opens a new fault, so the time includes its commit to disk. NVML and the kubelet are the tests' stand-ins.
"""

import random
import runpy
import statistics
import time

from harness import CHECKOUT, Figure

from nodevet.api.client import Client

FAULTS = 200
XID = 95  # it takes out one GPU, until a reset


def measure(installation):
    folder = installation.folder / "plugin"
    nvml = runpy.run_path(str(CHECKOUT / "tests/gpu/standin.py"))["StandIn"](folder / "driver/usr/lib")
    kubelet = runpy.run_path(str(CHECKOUT / "tests/gpu/kubelet.py"))["Kubelet"](folder)
    (path := folder / "kern.log").touch()
    config = f"""driver_root = "{folder}/driver"
        [checks.kernel]
        kind = "kernel_log"
        path = "{path}"
        [kubernetes]
        device_plugin = true
        kubelet_dir = "{folder}"
        kubeconfig = "{kubelet.table["kubeconfig"]}"
        """
    with kubelet, installation.agent(config) as agent, Client(agent.socket) as client:
        agent.wait_until_work_may_start()
        plugin, chance = kubelet.plugin(), random.Random(1)

        def log_line(index):
            with path.open("a") as log:
                text = f"NVRM: Xid (PCI:{nvml.gpus[index]['address']}): {XID}, pid=1, name=train, an error"
                log.write(f"{time.strftime('%b %d %H:%M:%S')} gpu017 kernel: {text}\n")

        def took(cause, index):
            client.run(["gpu"])  # the NVML child let go for the reset, and now attaches again
            plugin.lacks()
            time.sleep(chance.uniform(0.2, 0.25))  # the polls that events cause are spaced
            began = time.perf_counter()
            cause(index)
            plugin.lacks(nvml.gpus[index]["uuid"])
            seconds = plugin.arrived - began
            client.run(["gpu"])
            client.clear(f"xid-{XID}")
            return seconds * 1000

        for name, cause in (("log line", log_line), ("NVML event", lambda index: nvml.xid(index, XID))):
            times = [took(cause, n % 8) for n in range(FAULTS)]
            yield Figure(f"{name} to message, median of {FAULTS}", statistics.median(times), "ms")
            yield Figure(f"{name} to message, p99", statistics.quantiles(times, n=100)[98], "ms", at_most=50)
