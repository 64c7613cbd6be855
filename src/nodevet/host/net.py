"""Network interfaces."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nodevet.host import adapters, file_probes
from nodevet.host.view import Folder, Host

_NET = "/sys/class/net"
_NO_SPEED = (0xFFFF, 0xFFFFFFFF)  # -1, as old drivers spell it


class Interface(NamedTuple):
    name: str
    state: str  # empty if it can't be read
    speed: float | None  # Gb/s
    function: adapters.PciFunction
    lacks_carrier: bool  # it is switched on, and has no link
    failed_in_bond: bool  # its bond's monitor says so

    @property
    def up(self) -> bool:
        return self.state == "up"


async def interfaces(host: Host, names: Sequence[str] = (), *, speed: bool = False) -> list[Interface]:
    """The named interfaces that exist, or else the machine's wired ports. Asking the speed can be a firmware call."""
    files = ("operstate", "carrier", "bonding_slave/mii_status", *adapters.ID_FILES, *["speed"] * speed)
    if names:
        return [_interface(host, each) for name in names for each in await host.folders(f"{_NET}/{name}", *files)]
    kind = ("type", "uevent", "phys_port_name", "device/removable")
    folders = await host.folders(f"{_NET}/*", *files, *kind, physical=True)
    return [_interface(host, folder) for folder in folders if _is_wired_port(folder)]


async def bonds(host: Host, names: Sequence[str] = ()) -> dict[str, list[Interface]]:
    """The members of each of the named interfaces that is a bond, or else of every bond."""
    found = [each for name in names or ["*"] for each in await host.folders(f"{_NET}/{name}/bonding", "slaves")]
    members = {folder.path.parent.name: folder.files.get("slaves", "").split() for folder in found}
    return {bond: await interfaces(host, names, speed=True) for bond, names in members.items() if names}


async def speeds(host: Host, names: Sequence[str]) -> dict[str, float]:
    """The speed in Gb/s of those of the interfaces that tell it."""
    texts = await host.probe("speeds", file_probes.read_all, [host.path(f"{_NET}/{name}/speed") for name in names])
    return {name: speed for name, text in zip(names, texts, strict=True) if (speed := _gigabits(text or ""))}


def _gigabits(text: str) -> float | None:
    megabits = int(text) if text.strip().isdecimal() else 0
    return megabits / 1000 if megabits and megabits not in _NO_SPEED else None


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


def _interface(host: Host, folder: Folder) -> Interface:
    state, carrier = folder.files.get("operstate", ""), folder.files.get("carrier", "")
    if state == "unknown":  # the driver doesn't keep it
        state = {"1": "up", "0": "down"}.get(carrier, "")
    return Interface(
        name=folder.path.name,
        state=state,
        speed=_gigabits(folder.files.get("speed", "")),
        function=adapters.function_of(host, folder),
        lacks_carrier=carrier == "0",  # it can't be read while the interface is switched off
        failed_in_bond=folder.files.get("bonding_slave/mii_status") == "down",
    )
