"""Stand-in GPUs, and a script in the place of NVIDIA's nvbandwidth."""

from vendor_outputs import nvbandwidth

SPEEDS = [55.2, 55.4, 55.1, 55.3, 55.3, 55.0, 55.4, 55.2]


def _report(node, speeds):
    node.save(node.folder("tools") / "report", nvbandwidth(host_to_device_memcpy_ce=[speeds]))


def one_gpu_copies_slowly(node):
    tools = node.folder("tools")
    node.save(tools / "nvbandwidth", f"#!/bin/sh\nexec cat {tools}/report\n")
    _report(node, [*SPEEDS[:3], 27.6, *SPEEDS[4:]])
    node.gpus.set_all(utilization=0)
    node.agent.check("gpu", "gpu")
    node.agent.checks["nvbandwidth"] = {"kind": "nvbandwidth", "program": tools / "nvbandwidth"}
    node.agent.start().becomes("healthy")


def the_gpu_is_mended(node):
    _report(node, SPEEDS)
