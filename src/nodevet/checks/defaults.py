"""The checks that need no configuration. None of them may call a healthy laptop, VM or container unhealthy."""

from typing import Any

DEFAULTS: dict[str, dict[str, Any]] = {
    "mounts": {"kind": "mount"},
    "disk": {"kind": "disk_space", "path": "/", "severity": "warning"},
}
