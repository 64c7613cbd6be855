"""The PCI functions behind network interfaces and RDMA adapters."""

import contextlib
import re
from enum import Enum, auto
from typing import NamedTuple

from nodevet.host.view import Folder, Host
from nodevet.model import PCI_ADDRESS

ID_FILES = ("device/vendor", "device/device")
_FOR_USER_SPACE = ("vfio-pci", "uio_pci_generic", "igb_uio")  # the drivers under a virtual machine or DPDK


class PciFunction(NamedTuple):
    address: str  # empty if it isn't on the PCI bus
    id: str  # vendor and device
    on_hyper_v: bool

    @property
    def card(self) -> str:
        return self.address.partition(".")[0]

    @property
    def number(self) -> str:
        """Which function of its card it is. A card with several ports has one for each."""
        return self.address.partition(".")[2]


class Whereabouts(Enum):
    """What has become of an interface or adapter that sysfs no longer lists."""

    GONE = auto()
    ELSEWHERE = auto()  # in another network namespace, or given to user space
    UNLISTED = auto()  # its function is on the bus and has a driver, with no sign of it


def function_of(host: Host, folder: Folder) -> PciFunction:
    """The function of an entry in /sys/class that was read with `ID_FILES`."""
    address = name if PCI_ADDRESS.fullmatch(name := folder.target.parent.parent.name) else ""
    model = ":".join(folder.files.get(name, "").removeprefix("0x") for name in ID_FILES)
    return PciFunction(address, model, bool(address) and is_on_hyper_v(host, folder))


def is_on_hyper_v(host: Host, folder: Folder) -> bool:
    """Whether Hyper-V passes this device through. Azure takes Ethernet functions away while it services the host."""
    return bool(re.search(r"/(VMBUS|MSFT1000):", str(folder.target))) or host.read_once(_is_microsofts)


def _is_microsofts(host: Host) -> bool:
    with contextlib.suppress(OSError):
        return host.read("/sys/class/dmi/id/sys_vendor").startswith("Microsoft")
    return False


async def is_on_the_bus(host: Host, address: str) -> bool:
    return bool(await host.folders(f"/sys/bus/pci/devices/{address}"))


async def driver(host: Host, address: str) -> str:
    """The name of a function's driver, which is empty if it has none."""
    return "".join(folder.target.name for folder in await host.folders(f"/sys/bus/pci/devices/{address}/driver"))


async def locate(host: Host, address: str, kind: str) -> Whereabouts:
    """Looks for a function's device of the class `net` or `infiniband`."""
    function = f"/sys/bus/pci/devices/{address}"
    if not (bound := address and await driver(host, address)):
        return Whereabouts.GONE
    if bound in _FOR_USER_SPACE:
        return Whereabouts.ELSEWHERE
    if await host.folders(f"{function}/{kind}/*"):  # it has another name now
        return Whereabouts.GONE
    # The kernel removes this folder with its last entry, but hides the entries of other namespaces.
    return Whereabouts.ELSEWHERE if await host.folders(f"{function}/{kind}") else Whereabouts.UNLISTED
