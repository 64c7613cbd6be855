"""The trial runs the default checks on a made-up node, and the page's own commands start its agent."""

import subprocess

QUICK = (
    "kernel",
    "mounts",
    "disk",
    "drives",
    "memory",
    "edac",
    "load",
    "tasks",
    "ethernet",
    "infiniband",
    "pcie",
    "gpu",
)


def a_good_node(node):
    assert node.gpus
    machine = node.machine
    machine.write("/proc/meminfo", "MemTotal: 2113929216 kB\nMemAvailable: 2013265920 kB\n")
    machine.write("/proc/loadavg", "0.12 0.10 0.09 1/900 4242\n")
    machine.write("/sys/devices/system/cpu/online", "0-111\n")
    machine.write("/var/log/kern.log", "")
    machine.write("/proc/1/stat", "1 (systemd) S " + "0 " * 49)
    machine.path("/tmp").mkdir()
    subprocess.run(["mount", "--bind", "/tmp", machine.path("/tmp")], check=True)
    tables = {f"checks.{name}": {"timeout": "100s"} for name in QUICK}
    tables["checks.kernel"]["path"] = "/var/log/kern.log"
    tables |= {"agent": {"root": machine.root, "volatile_state": False}, "checks.clock": {"enabled": False}}
    node.save("/etc/nodevet/nodevet.toml", tables)
    node.save("conf.d/hidden.toml", tables | {"checks.canary": {"timeout": "100s"}})


def the_node_is_healthy(node):
    node.becomes("healthy")


def the_node_is_unhealthy(node):
    node.becomes("unhealthy")
