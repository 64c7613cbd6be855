"""The ports of InfiniBand and RoCE adapters."""

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nodevet.host import adapters, allocation
from nodevet.host.adapters import PciFunction, Whereabouts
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


class RdmaPort(NamedTuple):
    device: str
    number: int
    state: str  # such as ACTIVE; empty if it can't be read
    physical_state: str  # such as LinkUp
    rate: float | None  # Gb/s
    counters: dict[str, int]  # those that this adapter keeps
    function: PciFunction
    board: str  # which tells apart the cards that have one chip
    link_layer: str  # InfiniBand or Ethernet
    enabled_interface: bool  # its network interface is switched on

    @property
    def up(self) -> bool:
        return self.state in ("ACTIVE", "ACTIVE_DEFER")

    @property
    def awaits_manager(self) -> bool:
        """Whether its cable works, but no subnet manager has brought it up."""
        return self.state in ("INIT", "ARMED")

    @property
    def switched_off(self) -> bool:
        # A RoCE port also says Disabled when it only has no link.
        return self.physical_state == "Disabled" and not (self.link_layer == "Ethernet" and self.enabled_interface)

    @property
    def comes_and_goes(self) -> bool:
        """Whether it belongs to Azure's accelerated networking, which falls back to a synthetic interface."""
        return self.function.on_hyper_v and self.link_layer == "Ethernet"

    @property
    def for_jobs(self) -> bool:
        return not (self.comes_and_goes or self.device.startswith("smi"))  # the latter only manage the subnet

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"


async def ports(host: Host, devices: Sequence[str] = (), *, counters: bool = True) -> list[RdmaPort]:
    """The ports of `devices`, or else of every physical adapter. Reading a counter is a firmware call."""
    names = ("state", "phys_state", "rate", "link_layer", *(f"counters/{each}" for each in CEILINGS if counters))
    files = [*(f"ports/*/{name}" for name in names), "board_id", "device/net/*/carrier", *adapters.ID_FILES]
    found = []
    for device in devices or ["*"]:
        for adapter in await host.folders(f"{_ADAPTERS}/{device}", *files, physical=not devices):
            numbers = {int(match[1]) for name in adapter.files if (match := re.match(r"ports/(\d+)/", name))}
            found += [_port(host, adapter, number) for number in sorted(numbers) or [1]]
    return found


async def find_without_verbs(host: Host, devices: Collection[str]) -> set[str]:
    """Those of the adapters that lack their uverbs device. None do on a node that offers no verbs at all."""
    if not (verbs := await _read_verbs(host)):
        return set()
    nodes = {folder.path.name for folder in await host.folders("/dev/infiniband/uverbs*")}
    lacking = {device for device in devices if device not in verbs}
    hidden = {device for device in devices if nodes and verbs.get(device) not in nodes} - lacking
    # A job or a container is given only some of the device nodes.
    return lacking if not hidden or allocation.confined() or await allocation.in_container(host) else lacking | hidden


async def lacks_driver(host: Host, address: str) -> bool:
    """Whether a PCI function is on the bus with no driver, and so with no adapter in any namespace."""
    if await adapters.driver(host, address) or await host.folders(f"/sys/bus/pci/devices/{address}/infiniband"):
        return False
    return await adapters.is_on_the_bus(host, address)


async def locate(host: Host, device: str, address: str) -> Whereabouts:
    """Looks for an adapter that sysfs doesn't list, and whose PCI address was `address`, if that is known."""
    if await host.folders(f"{_ADAPTERS}/{device}") or (address and not await adapters.is_on_the_bus(host, address)):
        return Whereabouts.GONE
    if device in await _read_verbs(host):  # which every namespace sees
        return Whereabouts.ELSEWHERE
    where = await adapters.locate(host, address, "infiniband")
    return Whereabouts.GONE if where is Whereabouts.UNLISTED and not await _can_move(host) else where


async def _can_move(host: Host) -> bool:
    """Whether RDMA is loaded, and doesn't show each adapter in every network namespace."""
    with contextlib.suppress(FileNotFoundError):
        return host.read("/sys/module/ib_core/parameters/netns_mode").strip() == "N"
    return bool(await host.folders(_ADAPTERS))


async def _read_verbs(host: Host) -> dict[str, str]:
    """The name of each adapter's uverbs device."""
    folders = await host.folders(f"{_ADAPTERS}_verbs/uverbs*", "ibdev")
    return {folder.files.get("ibdev", ""): folder.path.name for folder in folders}


def serves_user_space(host: Host) -> bool:
    """Whether the kernel offers the interface that tools such as `ibstat` need."""
    try:
        return host.read(f"{_ADAPTERS}_mad/abi_version").strip() not in ("", "0")
    except FileNotFoundError:
        return False


def _port(host: Host, adapter: Folder, number: int) -> RdmaPort:
    def word(name: str) -> str:  # from "4: ACTIVE"
        return adapter.files.get(f"ports/{number}/{name}", "").rpartition(":")[2].strip()

    match = re.match(r"(\d+(?:\.\d+)?) Gb/sec", word("rate"))
    rate = float(match[1]) if match else None
    values = {name: adapter.number(f"ports/{number}/counters/{name}") for name in CEILINGS}
    counters = {name: value for name, value in values.items() if value is not None}
    return RdmaPort(
        device=adapter.path.name,
        number=number,
        state=word("state"),
        physical_state=word("phys_state"),
        rate=rate,
        counters=counters,
        function=adapters.function_of(host, adapter),
        board=adapter.files.get("board_id", ""),
        link_layer=word("link_layer"),
        enabled_interface=any(name.endswith("/carrier") for name in adapter.files),  # else it can't be read
    )
