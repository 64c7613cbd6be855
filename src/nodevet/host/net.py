"""Network interfaces."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from nodevet.host.view import Folder, Host

_NET = "/sys/class/net"
_NO_SPEED = (0xFFFF, 0xFFFFFFFF)  # -1, as old drivers spell it


class Interface(Struct, frozen=True):
    name: str
    state: str  # empty if it can't be read
    speed: float | None  # Gb/s

    @property
    def up(self) -> bool:
        return self.state == "up"


async def interfaces(host: Host, names: Sequence[str] = (), *, speed: bool = False) -> list[Interface]:
    """The named interfaces that exist, or else the machine's wired ports. Asking the speed can be a firmware call."""
    files = ("operstate", "carrier", "speed") if speed else ("operstate", "carrier")
    if names:
        return [_interface(folder) for name in names for folder in await host.folders(f"{_NET}/{name}", *files)]
    kind = ("type", "uevent", "phys_port_name", "device/removable")
    folders = await host.folders(f"{_NET}/*", *files, *kind, physical=True)
    return [_interface(folder) for folder in folders if _is_wired_port(folder)]


async def every_name(host: Host) -> list[str]:
    """The names of all interfaces, up or down, from one read."""
    return host.read_once(_read_names)


def _read_names(host: Host) -> list[str]:
    # In a container that is given the host's /proc, /proc/net is still the container's.
    try:
        text = host.read("/proc/net/dev" if host.root == Path("/") else "/proc/1/net/dev")
    except OSError:
        text = host.read("/proc/net/dev")
    return [line.rpartition(":")[0].strip() for line in text.split("\n") if ":" in line]


def _is_wired_port(folder: Folder) -> bool:
    radio = re.search(r"^DEVTYPE=(wlan|wwan|bluetooth)", folder.files.get("uevent", ""), re.MULTILINE)
    representor = re.search(r"pf\d+[vs]f\d", folder.files.get("phys_port_name", ""))
    plugged = re.search(r"/usb\d+/", str(folder.target)) or folder.files.get("device/removable") == "removable"
    return folder.number("type") == 1 and not (radio or representor or plugged)


def _interface(folder: Folder) -> Interface:
    state, megabits = folder.files.get("operstate", ""), folder.number("speed") or 0
    if state == "unknown":  # the driver doesn't keep it
        state = {"1": "up", "0": "down"}.get(folder.files.get("carrier", ""), "")
    return Interface(folder.path.name, state, megabits / 1000 if megabits > 0 and megabits not in _NO_SPEED else None)
