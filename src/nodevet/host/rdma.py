"""The ports of InfiniBand and RoCE adapters."""

import re
from collections.abc import Sequence

from msgspec import Struct

from nodevet.host.view import Folder, Host

_ADAPTERS = "/sys/class/infiniband"
DOWNED = "link_downed"
# Each counter stops at its ceiling. Those that congestion moves, such as port_xmit_discards, are left out.
CEILINGS = {
    DOWNED: 0xFF,
    "symbol_error": 0xFFFF,
    "port_rcv_errors": 0xFFFF,
    "link_error_recovery": 0xFF,
    "local_link_integrity_errors": 0xF,
    "excessive_buffer_overrun_errors": 0xF,
}


class RdmaPort(Struct, frozen=True):
    device: str
    number: int
    state: str  # such as ACTIVE; empty if it can't be read
    physical_state: str  # such as LinkUp
    rate: float | None  # Gb/s
    counters: dict[str, int]  # those that this adapter keeps

    @property
    def up(self) -> bool:
        return self.state in ("ACTIVE", "ACTIVE_DEFER")

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"


async def ports(host: Host, devices: Sequence[str] = (), *, counters: bool = True) -> list[RdmaPort]:
    """The ports of `devices`, or else of every physical adapter. Reading a counter is a firmware call."""
    names = ("state", "phys_state", "rate", *(f"counters/{counter}" for counter in CEILINGS if counters))
    files = [f"ports/*/{name}" for name in names]
    found = []
    for device in devices or ["*"]:
        for adapter in await host.folders(f"{_ADAPTERS}/{device}", *files, physical=not devices):
            numbers = {int(number) for name in adapter.files if (number := name.split("/")[1]).isdigit()}
            found += [_port(adapter, number) for number in sorted(numbers) or [1]]
    return found


def serves_user_space(host: Host) -> bool:
    """Whether the kernel offers the interface that tools such as `ibstat` need."""
    try:
        return host.read(f"{_ADAPTERS}_mad/abi_version").strip() not in ("", "0")
    except FileNotFoundError:
        return False


def _port(adapter: Folder, number: int) -> RdmaPort:
    def word(name: str) -> str:  # from "4: ACTIVE"
        return adapter.files.get(f"ports/{number}/{name}", "").rpartition(":")[2].strip()

    match = re.match(r"(\d+(?:\.\d+)?) Gb/sec", word("rate"))
    rate = float(match[1]) if match else None
    values = {name: adapter.number(f"ports/{number}/counters/{name}") for name in CEILINGS}
    counters = {name: value for name, value in values.items() if value is not None}
    return RdmaPort(adapter.path.name, number, word("state"), word("phys_state"), rate, counters)
