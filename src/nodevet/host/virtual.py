"""Tells whether this machine is a guest or a cloud's, which may come up on other hardware at each start."""

import contextlib
import re
from pathlib import Path

_SIGNS = {
    "proc/cpuinfo": re.compile(r"^flags\s*:.* hypervisor\b", re.MULTILINE),  # only x86 says so
    "sys/class/dmi/id/sys_vendor": re.compile(r"^(Amazon EC2|Google|Microsoft|QEMU|OpenStack|Xen|VMware|Alibaba)"),
}


def is_virtual(root: Path) -> bool:
    for name, sign in _SIGNS.items():
        with contextlib.suppress(OSError), (root / name).open(errors="replace") as file:
            if sign.search(file.read(4096)):  # the first CPU's part
                return True
    return False
