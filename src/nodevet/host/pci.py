"""PCI devices, their error counts and their links."""

import re
from collections.abc import Sequence

from msgspec import Struct

from nodevet.host import file_probes
from nodevet.host.view import Folder, Host

_DEVICES = "/sys/bus/pci/devices"
_ERRORS = {"fatal": "aer_dev_fatal", "non-fatal": "aer_dev_nonfatal", "corrected": "aer_dev_correctable"}
_TOTAL = re.compile(r"TOTAL_ERR_\w+ (\d+)")
_FILES = ("vendor", "device", "class", "removable", "power/runtime_status", *_ERRORS.values())
_ROLES = {  # by class and vendor, so that a management controller's VGA is no GPU
    "GPU": r"0300..:(10de|1002|8086)|03(02|80)",
    "NIC": r"020[07]|0c06",
    "NVMe": r"010802",
    "accelerator": r"12|0b40|0680..:10de",
}
_ALL_ONES = 63  # the width that a device gives when it has fallen off the bus


class PciDevice(Struct, frozen=True):
    address: str
    id: str  # vendor:device; empty if it can't be read
    role: str  # empty for what jobs don't use
    removable: bool
    asleep: bool
    errors: dict[str, int]
    folder: Folder

    @property
    def built_in(self) -> bool:
        """Whether it is something that jobs use, and that nobody unplugs."""
        return bool(self.role) and not self.removable

    def __str__(self) -> str:
        return f"{self.role or 'device'} {self.address}"


class PciLink(Struct, frozen=True):
    """The lanes of a link. They are None where there is no link, or it can't be read."""

    width: int | None = None
    possible: int | None = None  # what both ends could do
    dead: bool = False


async def physical(host: Host) -> list[PciDevice]:
    return await host.once(_read, True)


async def every(host: Host) -> list[PciDevice]:
    """All devices, including virtual functions."""
    return await host.once(_read, False)


async def links(host: Host, devices: Sequence[PciDevice]) -> dict[str, PciLink]:
    """The devices' links, by address. Asking would wake a device that sleeps, so those are left out."""
    awake = [device for device in devices if not device.asleep]
    names = ("current_link_width", "max_link_width", "../max_link_width")
    paths = [f"{device.folder.target}/{name}" for device in awake for name in names]
    texts = await host.probe("PCIe links", file_probes.read_all, paths)
    numbers = [int(text) if text and text.strip().isdigit() else 0 for text in texts]
    return {device.address: _link(*numbers[3 * at : 3 * at + 3]) for at, device in enumerate(awake)}


def _link(width: int, own: int, upstream: int) -> PciLink:
    if not 0 < width <= 32:
        return PciLink(dead=width == _ALL_ONES)
    return PciLink(width, min(own, upstream) if 0 < own <= 32 and 0 < upstream <= 32 else None)


async def _read(host: Host, physical: bool) -> list[PciDevice]:
    return [_device(folder) for folder in await host.folders(f"{_DEVICES}/*", *_FILES, physical=physical)]


def _device(folder: Folder) -> PciDevice:
    vendor, model, kind = (folder.files.get(name, "").removeprefix("0x") for name in ("vendor", "device", "class"))
    totals = {name: _TOTAL.search(folder.files.get(file, "")) for name, file in _ERRORS.items()}
    return PciDevice(
        address=folder.path.name,
        id=f"{vendor}:{model}" if vendor and model else "",
        role=next((role for role, pattern in _ROLES.items() if re.match(pattern, f"{kind}:{vendor}")), ""),
        removable=folder.files.get("removable") == "removable",
        asleep=folder.files.get("power/runtime_status") in ("suspended", "suspending", "resuming"),
        errors={name: int(total[1]) for name, total in totals.items() if total},
        folder=folder,
    )
