"""The sizes in /proc/meminfo."""

import re

from nodevet.config import Size
from nodevet.host.view import Host, Unreadable


async def size(host: Host, name: str) -> Size:
    """The size with this name, such as `MemTotal`."""
    match = re.search(rf"^{name}:\s+(\d+) kB", host.read_once(_read), re.MULTILINE)
    if not match or (name == "MemTotal" and not int(match[1])):
        raise Unreadable(f"{host.path('/proc/meminfo')} gives no {name}")
    return Size(int(match[1]) * 1024)


def _read(host: Host) -> str:
    return host.read("/proc/meminfo")
