"""The checks that need no configuration. None of them may call a healthy laptop, VM or container unhealthy."""

from typing import Any

DEFAULTS: dict[str, dict[str, Any]] = {
    "kernel": {"kind": "kernel_log"},
    "mounts": {"kind": "mount"},
    "disk": {"kind": "disk_space", "path": "/", "severity": "warning"},
    "drives": {"kind": "drive"},
    "memory": {"kind": "memory_available"},
    "edac": {"kind": "edac"},
    "load": {"kind": "load"},
    "tasks": {"kind": "stuck_tasks"},
    "ethernet": {"kind": "ethernet", "severity": "warning"},
    "infiniband": {"kind": "infiniband"},
    "pcie": {"kind": "pcie", "every": "5m"},  # it reads every device
    "gpu": {"kind": "gpu"},
    "pytorch": {"kind": "pytorch"},
    # A time service needs some minutes after a boot or a resume.
    "clock": {"kind": "clock", "required": False, "severity": "warning", "fail_for": "10m"},
    "perftest": {"kind": "perftest"},
    "memory-speed": {"kind": "memory_speed"},
    "cpu-speed": {"kind": "cpu_speed"},
    "drive-speed": {"kind": "drive_speed"},
    "dcgmi": {"kind": "dcgmi"},
    "nccl": {"kind": "nccl_tests"},
    "nvbandwidth": {"kind": "nvbandwidth"},
}
