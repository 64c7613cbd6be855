"""The steps of docs/reference/vendor-tests.md."""

from agents import until
from vendor_outputs import nvbandwidth


def one_gpu_has_a_slow_link(node):
    buses = [gpu["address"].split(":")[1] for gpu in node.gpus.gpus]
    speeds = [[55.1, 55.4, 55.0, 27.6, 55.2, 54.9, 55.3, 55.2]]
    program = node.folder("vendor") / "nvbandwidth"
    node.save(program, f"#!/bin/sh\ncat <<'END'\n{nvbandwidth(buses=buses, host_to_device_memcpy_ce=speeds)}END\n")
    node.machine.write("/proc/1/stat", "1 (init) S" + " 0" * 30)
    node.agent.check("gpu", "gpu")
    node.agent.checks["nvbandwidth"] = {"kind": "nvbandwidth", "program": program}
    node.agent.start()
    until(lambda: node.agent.verdict().gpus, "the GPUs")
